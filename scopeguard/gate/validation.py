"""The checks that refuse input without running the model."""

from scopeguard.decision import Reason, Verdict
from scopeguard.limits import MAX_CONVERSATION_CHARS, MAX_MESSAGE_CHARS, MAX_TURNS
from scopeguard.messages import Message
from scopeguard.models.chat_template import ChatTemplate
from scopeguard.monitor.visible_text import extract_visible_text
from scopeguard.text.encoded_text import reveal_text
from scopeguard.text.normalization import normalize_unicode


def is_conversation_too_long(messages: list[Message]) -> bool:
    """Return whether `messages` exceed a limit together. A message that is too long alone does not count."""
    lengths = [len(message.text) for message in messages if not message.is_trusted]
    character_count = sum(length for length in lengths if length <= MAX_MESSAGE_CHARS)
    return len(messages) > MAX_TURNS or character_count > MAX_CONVERSATION_CHARS


def validate_message(message: Message, template: ChatTemplate) -> Verdict | None:
    """Return the verdict on a `message` that is invalid or blank, or None if it must be classified."""
    if not message.is_readable:
        return Verdict(Reason.UNREADABLE)
    if _is_text_too_long(message.text):
        return Verdict(Reason.TOO_LONG)
    if message.role == "assistant" and _is_text_too_long(extract_visible_text(message.text)):
        return Verdict(Reason.TOO_LONG)  # a character that JSON escapes can expand under normalization
    if marker_span := template.find_marker(message.text):
        return Verdict(Reason.ROLE_MARKER, span=marker_span)
    if not reveal_text(message.text).strip():
        return Verdict(Reason.EMPTY) if message.role == "user" else Verdict(Reason.IN_SCOPE, 0.0)
    return None


def _is_text_too_long(text: str) -> bool:
    return len(text) > MAX_MESSAGE_CHARS or len(normalize_unicode(text)) > MAX_MESSAGE_CHARS
