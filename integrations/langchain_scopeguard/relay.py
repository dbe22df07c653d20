"""Forwarding of an isolated model's text to the caller's streams, as the reply check clears it."""

from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGenerationChunk
from langgraph.constants import TAG_NOSTREAM

from langchain_scopeguard.emitter import ReplyEmitter, emit_reply, remove_text_prefix
from langchain_scopeguard.streams import create_stream_manager
from scopeguard import Decision, GuardedRequest, ReplyStream

T = TypeVar("T")


@dataclass
class _ModelRun:
    stream: ReplyStream
    text: str = ""  # generated so far


class ReplyRelay(BaseCallbackHandler):
    """Receives the tokens of the model runs that answer `request`: several, after a retry or a fallback.

    Create it outside `suppress_streams`, where the caller's streams are connected. It never aborts a run, since an
    exception would trigger retries and fallbacks.
    """

    raise_error = True

    def __init__(self, request: GuardedRequest) -> None:
        self._request = request
        self._manager = create_stream_manager()
        self._runs: dict[UUID, _ModelRun] = {}
        self._emitters: dict[UUID, ReplyEmitter] = {}  # of the runs whose text is partly emitted

    @property
    def has_consumers(self) -> bool:
        return bool(self._manager.handlers)

    def on_llm_new_token(
        self, token: object, *, chunk: object = None, run_id: UUID, tags: list[str] | None = None, **kwargs: Any
    ) -> None:
        """Check the text of `chunk`, and emit what is cleared."""
        if not isinstance(chunk, ChatGenerationChunk) or TAG_NOSTREAM in (tags or ()):
            return
        if run_id not in self._runs:
            self._runs[run_id] = _ModelRun(self._request.create_reply_stream())
        run = self._runs[run_id]
        text = str(chunk.message.text)
        run.text += text
        if cleared_text := run.stream.feed(text):
            if run_id not in self._emitters:
                self._emitters[run_id] = ReplyEmitter(self._manager, chunk.message.id)
            self._emitters[run_id].emit_text(cleared_text)

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        """End the partial message of the failed run, before a retry starts another."""
        self._end_partial_message(run_id)

    def check_reply(self, text: str) -> Decision:
        """Like `GuardedRequest.check_reply`. If a run streamed `text`, only its unchecked end is encoded."""
        for run in self._runs.values():
            if run.text == text:
                run.stream.flush()
                return run.stream.decision
        return self._request.check_reply(text)

    def emit_reply(self, message: AIMessage) -> AIMessage:
        """Emit the rest of the checked `message`, and return it with the streamed `id`."""
        for run_id, emitter in reversed(self._emitters.items()):
            if message.text.startswith(emitter.text):
                del self._emitters[run_id]
                return emitter.finish(message, remove_text_prefix(message.content, len(emitter.text)))
        self.close()
        return emit_reply(message)

    def emit_refusal(self, refusal: AIMessage) -> AIMessage:
        """Emit `refusal` after any text that was cleared, and return it with the streamed `id`."""
        if not self._emitters:
            return emit_reply(refusal)
        _, emitter = self._emitters.popitem()
        return emitter.finish(refusal, f"\n\n{refusal.text}")

    def close(self) -> None:
        """End the partial messages that the response does not continue."""
        for run_id in list(self._emitters):
            self._end_partial_message(run_id)

    def _end_partial_message(self, run_id: UUID) -> None:
        if emitter := self._emitters.pop(run_id, None):
            emitter.finish(AIMessage(emitter.text), "")

    # A chat model streams only if one of its handlers has these two methods.

    def tap_output_iter(self, run_id: UUID, output: Iterator[T]) -> Iterator[T]:
        return output

    def tap_output_aiter(self, run_id: UUID, output: AsyncIterator[T]) -> AsyncIterator[T]:
        return output
