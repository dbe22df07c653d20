"""A reply as an asynchronous stream of text."""

import asyncio
import threading
import weakref
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import partial
from typing import Self

from scopeguard.decision import Decision, Reply
from scopeguard.generation.request import GenerationRequest
from scopeguard.generation.streaming import TextListener

_Event = str | Decision | Reply | BaseException
_GenerateReply = Callable[[GenerationRequest, TextListener], Reply]


class AsyncStream(AsyncIterator[str]):
    """A reply in chunks of text. Closing it, dropping it, or cancelling the task that awaits it stops generation.

    The first iteration starts a thread, which calls `prepare_request` and then `generate_reply`. `decision` is the
    gate's from the first chunk on, and final once the stream is exhausted, when `reply` is set too.
    """

    def __init__(self, prepare_request: Callable[[], GenerationRequest], generate_reply: _GenerateReply) -> None:
        self.decision: Decision | None = None
        self.reply: Reply | None = None
        cancelled = threading.Event()
        self._cancel = weakref.finalize(self, cancelled.set)
        self._events: asyncio.Queue[_Event] = asyncio.Queue()
        self._produce_events = partial(_produce_events, prepare_request, generate_reply, cancelled, self._events)
        self._thread: threading.Thread | None = None

    async def __anext__(self) -> str:
        if not self._cancel.alive:
            raise StopAsyncIteration
        if self._thread is None:
            loop = asyncio.get_running_loop()
            self._thread = threading.Thread(target=self._produce_events, args=(loop,), name="scopeguard-stream")
            self._thread.start()
        try:
            while isinstance(event := await self._events.get(), Decision):
                self.decision = event
        except asyncio.CancelledError:
            self._cancel()
            raise
        if isinstance(event, str):
            return event
        self._cancel()
        if isinstance(event, BaseException):
            raise event
        self.reply = event
        self.decision = event.decision
        raise StopAsyncIteration

    async def aclose(self) -> None:
        """Stop generation, and wait until the model is idle."""
        self._cancel()
        if self._thread is not None:
            await asyncio.to_thread(self._thread.join)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()


def _produce_events(
    prepare_request: Callable[[], GenerationRequest],
    generate_reply: _GenerateReply,
    cancelled: threading.Event,
    events: asyncio.Queue[_Event],
    loop: asyncio.AbstractEventLoop,
) -> None:
    def send_event(event: _Event) -> None:
        with suppress(RuntimeError):  # `loop` can close after a cancellation
            loop.call_soon_threadsafe(events.put_nowait, event)

    try:
        request = prepare_request()
        request.cancelled = cancelled
        send_event(request.decision)
        send_event(generate_reply(request, send_event))
    except BaseException as error:
        send_event(error)
