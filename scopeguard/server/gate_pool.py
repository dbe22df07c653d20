"""The threads that run checks."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

from scopeguard.gate.judge import run_screening_task
from scopeguard.server.protocol import ApiError

T = TypeVar("T")
GATE_THREAD_COUNT = 4
MAX_PENDING_GATE_TASKS = 256


class GatePool:
    """A thread pool for the gate, separate from generation, so that a refusal never waits for a reply."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(GATE_THREAD_COUNT, "scopeguard-gate")
        self._pending_count = 0

    async def run_task(
        self, task: Callable[[], T], while_waiting: Callable[[], AbstractContextManager[object]] = nullcontext
    ) -> T:
        """Call `task` on a pool thread and return its result. Raise a 429 error if too many tasks are pending.

        As in `run_screening_task`, `task` gives up its thread to wait for the judge, inside `while_waiting`.
        """
        if self._pending_count >= MAX_PENDING_GATE_TASKS:
            raise ApiError(429, "Too many requests are being checked. Try again shortly.", "queue_full")
        return await run_screening_task(task, self.run_admitted_task, while_waiting)

    async def run_admitted_task(self, task: Callable[[], T]) -> T:
        """Like `run_task`, without the limit: `task` belongs to a request that is already being answered."""
        self._pending_count += 1
        try:
            return await asyncio.wrap_future(self._executor.submit(task))
        finally:
            self._pending_count -= 1
