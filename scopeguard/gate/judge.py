"""The optional judge, which settles the user turns on which the classifier is uncertain."""

import asyncio
import inspect
import logging
import math
import threading
import time
from collections.abc import Awaitable, Callable, Hashable
from concurrent.futures import Future, InvalidStateError
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from typing import TypeVar

from scopeguard.decision import DEFAULT_JUDGE_TIMEOUT_SECONDS
from scopeguard.errors import InputError, ModelError
from scopeguard.lru_cache import LruCache
from scopeguard.policy.schema import Policy

T = TypeVar("T")
MAX_CACHED_ANSWERS = 10_000

logger = logging.getLogger("scopeguard.judge")


@dataclass(frozen=True)
class JudgeRequest:
    """An uncertain user turn.

    Attributes:
        text: The user's message. It is untrusted data.
        history: Up to two accepted messages before it, oldest first, each with `role` and `content`.
        policies: The turn is allowed if it is in the scope of any of them.
        timeout_seconds: An answer that takes longer is discarded.
    """

    text: str
    history: tuple[dict[str, str], ...]
    policies: tuple[Policy, ...]
    timeout_seconds: float


Judge = Callable[[JudgeRequest], bool]


@dataclass(frozen=True)
class JudgeConfig:
    """The limits on a judge. A turn that exceeds one is refused.

    Attributes:
        timeout_seconds: For each call.
        max_calls_per_request: One of these calls is reserved for the request's last user turn.
        max_concurrent_calls: For all requests of a guard, including the calls that timed out and still run.
    """

    timeout_seconds: float = DEFAULT_JUDGE_TIMEOUT_SECONDS
    max_calls_per_request: int = 16
    max_concurrent_calls: int = 64

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not isinstance(value, int | float) or not 0 < value < math.inf:
                raise InputError(f"The judge's {name} must be a positive number; got {value!r}.")


class JudgeCall:
    """One call of the judge. The result of `future` is its answer, or None if it failed."""

    def __init__(self, timeout_seconds: float) -> None:
        self.future: Future[bool | None] = Future()
        self.has_timed_out = False
        self._deadline = time.monotonic() + timeout_seconds

    @property
    def remaining_seconds(self) -> float:
        return max(0.0, self._deadline - time.monotonic())

    @property
    def has_failed(self) -> bool:
        if self.future.done():
            return self.future.result() is None
        return self.remaining_seconds == 0

    def set_answer(self, answer: bool | None) -> None:
        """Set the result, unless the call has already timed out."""
        with suppress(InvalidStateError):
            self.future.set_result(answer)

    def wait_for_answer(self) -> bool | None:
        try:
            return self.future.result(self.remaining_seconds)
        except TimeoutError:
            logger.warning("The judge timed out, so the turn is refused.")
            self.has_timed_out = True
            self.set_answer(None)
            return self.future.result()


@dataclass
class JudgeSession:
    """The judge calls of one request, by turn. It keeps failures too, so screening a request again repeats no call.

    If `is_async`, waiting for a call raises `_PendingCallError` in place of blocking the thread.
    """

    is_async: bool = False
    calls: dict[Hashable, JudgeCall] = field(default_factory=dict)
    started_count: int = 0


class _PendingCallError(Exception):
    def __init__(self, call: JudgeCall) -> None:
        self.call = call


_async_session: ContextVar[JudgeSession | None] = ContextVar("scopeguard_judge_session", default=None)


def get_session() -> JudgeSession:
    """Return the session of the enclosing `run_screening_task`, else a new one."""
    return _async_session.get() or JudgeSession()


async def run_screening_task(
    task: Callable[[], T],
    run_in_thread: Callable[[Callable[[], T]], Awaitable[T]] = asyncio.to_thread,
    while_waiting: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> T:
    """Return the result of `task`, which screens one request, without holding a thread while the judge decides.

    `run_in_thread` calls `task`. If the gate needs an answer, `task` is aborted, the answer is awaited inside
    `while_waiting`, and `task` is called again. It must therefore have no side effect before its last screening.
    """
    context = copy_context()
    context.run(_async_session.set, JudgeSession(is_async=True))
    while True:
        try:
            return await run_in_thread(lambda: context.run(task))
        except _PendingCallError as error:
            with while_waiting():
                await asyncio.wait([asyncio.wrap_future(error.call.future)], timeout=error.call.remaining_seconds)
            error.call.wait_for_answer()  # records a timeout


class JudgeRunner:
    """Calls `judge` in background threads within the limits of `config`, and caches its answers."""

    def __init__(self, judge: Judge, config: JudgeConfig) -> None:
        if not callable(judge) or inspect.iscoroutinefunction(judge):
            raise InputError("judge must be a synchronous callable that takes a JudgeRequest and returns a bool.")
        self.config = config
        self._judge = judge
        self._calls = LruCache(MAX_CACHED_ANSWERS)
        self._lock = threading.Lock()
        self._call_slots = threading.Semaphore(config.max_concurrent_calls)

    def get_cached_answer(self, key: Hashable) -> bool | None:
        """Return the answer for the turn `key` if there is one, without calling the judge."""
        call: JudgeCall | None = self._calls.get(key)
        if call is None or not call.future.done():
            return None
        return call.future.result()

    def get_answer(
        self, key: Hashable, request: JudgeRequest, session: JudgeSession, *, is_last_turn: bool
    ) -> bool | None:
        """Return whether the judge allows `request`, the turn `key`, or None if it fails or a limit is reached."""
        call = session.calls.get(key) or self._get_or_start_call(key, request, session, is_last_turn=is_last_turn)
        session.calls[key] = call
        if session.is_async and not call.future.done():
            raise _PendingCallError(call)
        return call.wait_for_answer()

    def clear_cache(self) -> None:
        self._calls.clear()

    def _get_or_start_call(
        self, key: Hashable, request: JudgeRequest, session: JudgeSession, *, is_last_turn: bool
    ) -> JudgeCall:
        with self._lock:
            call: JudgeCall | None = self._calls.get(key)
            if call is not None and not call.has_failed:
                return call
            call = JudgeCall(self.config.timeout_seconds)
            if limit := self._acquire_slot(session, is_last_turn=is_last_turn):
                logger.warning("The judge was not called (%s), so the turn is refused.", limit)
                call.set_answer(None)
                return call
            self._calls.put(key, call)
        session.started_count += 1
        threading.Thread(target=self._run_call, args=(call, request), name="scopeguard-judge", daemon=True).start()
        return call

    def _acquire_slot(self, session: JudgeSession, *, is_last_turn: bool) -> str | None:
        """Acquire a call slot for `session` and return None, or else describe the limit that prevents it."""
        reserved_count = 0 if is_last_turn else 1
        if session.started_count + reserved_count >= self.config.max_calls_per_request:
            return f"max_calls_per_request={self.config.max_calls_per_request}"
        if not is_last_turn and any(call.has_timed_out for call in session.calls.values()):
            return "an earlier call for this request timed out"
        if not self._call_slots.acquire(blocking=False):
            return f"max_concurrent_calls={self.config.max_concurrent_calls}"
        return None

    def _run_call(self, call: JudgeCall, request: JudgeRequest) -> None:
        answer = None
        try:
            result = self._judge(request)
            if not isinstance(result, bool):
                raise ModelError(f"It returned {type(result).__name__}, not bool.")
            answer = result
        except ModelError as error:
            logger.warning("The judge failed, so the turn is refused. %s", error)
        except Exception:
            logger.warning("The judge raised an exception, so the turn is refused.", exc_info=True)
        finally:
            self._call_slots.release()
            call.set_answer(answer)
