"""Emission of checked text to the caller's streams, as a chat model run named "ScopeGuard"."""

from typing import Any
from uuid import uuid4

from langchain_core.callbacks import CallbackManager
from langchain_core.language_models._compat_bridge import chunks_to_events
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, LLMResult

from langchain_scopeguard.streams import create_stream_manager

Content = str | list[str | dict[Any, Any]]


class ReplyEmitter:
    """Emits one message with the id `message_id` to the stream consumers of `manager`."""

    def __init__(self, manager: CallbackManager, message_id: str | None) -> None:
        self.text = ""  # emitted so far
        self._message_id = message_id or str(uuid4())
        (self._run_manager,) = manager.on_chat_model_start({}, [[]], name="ScopeGuard")

    def emit_text(self, text: str) -> None:
        """Emit `text` as a chunk."""
        chunk = self._emit_chunk(AIMessageChunk(content=text, id=self._message_id))
        # `stream_events(version="v3")` reads these events in place of chunks.
        *start_events, delta_event, _, _ = chunks_to_events(iter([chunk]))
        for event in [delta_event] if self.text else [*start_events, delta_event]:
            self._run_manager.on_stream_event(event)
        self.text += text

    def finish(self, message: AIMessage, remaining_content: Content) -> AIMessage:
        """End the run with `message`, whose last chunk has `remaining_content` and all its other fields.

        Returns the message with the `id` that was streamed, by which LangGraph deduplicates it.
        """
        message = message.model_copy(update={"id": self._message_id})
        fields = {name: value for name, value in message if name in AIMessage.model_fields and name != "type"}
        fields |= {"content": remaining_content, "chunk_position": "last"}
        last_chunk = self._emit_chunk(AIMessageChunk(**fields))
        if self.text:
            emitted_chunk = ChatGenerationChunk(message=AIMessageChunk(content=self.text, id=self._message_id))
            # The start of the message, the start of its text block and the delta have been emitted.
            _, _, _, *remaining_events = chunks_to_events(iter([emitted_chunk, last_chunk]))
            for event in remaining_events:
                self._run_manager.on_stream_event(event)
        self._run_manager.on_llm_end(LLMResult(generations=[[ChatGeneration(message=message)]]))
        return message

    def _emit_chunk(self, message: AIMessageChunk) -> ChatGenerationChunk:
        chunk = ChatGenerationChunk(message=message)
        self._run_manager.on_llm_new_token(chunk.text, chunk=chunk)
        return chunk


def emit_reply(message: AIMessage) -> AIMessage:
    """Emit the checked `message` to the current run's streams as one chunk, and return it with the streamed `id`."""
    return ReplyEmitter(create_stream_manager(), message.id).finish(message, message.content)


def remove_text_prefix(content: Content, length: int) -> Content:
    """Return `content` without the first `length` characters of its text."""
    if isinstance(content, str):
        return content[length:]
    blocks: list[str | dict[Any, Any]] = []
    for block in content:
        if isinstance(block, str):
            blocks.append(block[length:])
            length = max(0, length - len(block))
        elif block.get("type") == "text":
            blocks.append(block | {"text": block["text"][length:]})
            length = max(0, length - len(block["text"]))
        else:
            blocks.append(block)
    return blocks
