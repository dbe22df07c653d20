"""Parsing of the messages that callers pass."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from scopeguard.errors import InputError, UnsupportedError

Messages = str | Sequence[Mapping[str, Any]]
ROLES = ("system", "developer", "user", "assistant", "tool", "function")
IMAGE_TYPES = ("image_url", "input_image", "image")  # of Chat Completions, Responses and LangChain


@dataclass(frozen=True)
class Message:
    """One message of a conversation. `is_readable` is false if it has content that is not text, such as an image."""

    index: int
    role: str
    text: str
    is_readable: bool = True

    @property
    def is_trusted(self) -> bool:
        """Whether the application wrote the message, in which case the gate does not classify it."""
        return self.role not in ("user", "assistant")


def parse_messages(messages: Messages, *, allow_images: bool = False) -> list[Message]:
    """Validate `messages`, a user's text or a list in OpenAI's format, and reduce each message to its text.

    With `allow_images`, an image does not make its message unreadable.
    """
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    if not isinstance(messages, Sequence) or isinstance(messages, bytes):
        raise InputError(f"Expected a string or a list of messages, not {type(messages).__name__}.")
    return [_parse_message(index, message, allow_images) for index, message in enumerate(messages)]


def require_text_content(messages: Messages) -> None:
    """Raise `UnsupportedError` if one of `messages` has content that a text model cannot read."""
    if not all(message.is_readable for message in parse_messages(messages)):
        raise UnsupportedError(
            "A message has an image or other content that is not text, and a wrapped model reads only text. "
            "Guard a multimodal model with `Guard.screen` or `scopeguard serve --upstream`."
        )


def replace_surrogates(text: str) -> str:
    """Return `text` with a question mark for each lone surrogate, which tokenizers reject."""
    return text.encode(errors="replace").decode()


def _parse_message(index: int, message: object, allow_images: bool) -> Message:
    if not isinstance(message, Mapping) or message.get("role") not in ROLES:
        raise InputError(f"Message {index} needs a `role`, one of {', '.join(ROLES)}.")
    content = message.get("content")
    if content is None and message["role"] == "assistant":
        content = ""
    blocks = [content] if isinstance(content, str) else content
    if not isinstance(blocks, list | tuple):
        raise InputError(f"Message {index} needs `content`: a string or a list of parts.")
    if allow_images:
        blocks = [block for block in blocks if not (isinstance(block, Mapping) and block.get("type") in IMAGE_TYPES)]
    block_texts = [get_block_text(block) for block in blocks]
    text = "\n".join(block_text for block_text in block_texts if block_text is not None)
    return Message(index, message["role"], replace_surrogates(text), is_readable=None not in block_texts)


def get_block_text(block: object) -> str | None:
    """Return the text of the content part `block`, or None if it is not text."""
    if isinstance(block, Mapping) and block.get("type") == "text":
        block = block.get("text")
    return block if isinstance(block, str) else None
