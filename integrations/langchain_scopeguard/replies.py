"""Extraction and checking of the text in a reply."""

from collections.abc import Callable, Iterator, Sequence

from langchain_core.messages import BaseMessage
from pydantic_core import to_json

from scopeguard import Decision, GuardedRequest, extract_visible_text

# Keys under which providers put generated text, in content blocks and in `additional_kwargs`.
TEXT_KEYS = frozenset({"text", "reasoning", "reasoning_content", "thinking", "summary", "refusal", "transcript"})
# Keys of tool call arguments, which are input for the application and not part of the reply.
TOOL_ARGUMENT_KEYS = frozenset({"args", "arguments", "input"})


def extract_reply_texts(message: BaseMessage) -> list[str]:
    """Return two texts: the answer in `message`, and its reasoning and other generated text."""
    other_blocks = []
    if isinstance(message.content, list):
        other_blocks = [block for block in message.content if isinstance(block, dict) and block.get("type") != "text"]
    other_texts = _iterate_generated_text([other_blocks, message.additional_kwargs])
    return [str(message.text), "\n".join(other_texts)]


def extract_structured_text(value: object) -> str:
    """Return the strings in the structured response `value`, one on each line."""
    return extract_visible_text(to_json([value], fallback=str).decode())


def finish_request(
    request: GuardedRequest, reply_texts: Sequence[str], check_reply: Callable[[str], Decision] | None = None
) -> Decision:
    """Record and return the final decision for `request`, which is a refusal if any of `reply_texts` fails.

    Each text is checked separately, so that a long in-scope answer cannot outweigh off-topic reasoning.
    `check_reply` replaces `request.check_reply`.
    """
    decisions = map(check_reply or request.check_reply, filter(None, reply_texts))
    return request.finish(decision=next((decision for decision in decisions if not decision.allowed), None))


def _iterate_generated_text(value: object, is_text: bool = False) -> Iterator[str]:
    if isinstance(value, str) and is_text:
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _iterate_generated_text(item, is_text)
    elif isinstance(value, dict):
        for key, item in value.items():
            if key not in TOOL_ARGUMENT_KEYS:
                yield from _iterate_generated_text(item, key in TEXT_KEYS)
