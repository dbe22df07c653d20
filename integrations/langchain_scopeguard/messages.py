"""Conversion between LangChain messages and ScopeGuard's messages and decisions."""

from collections.abc import Collection, Sequence
from typing import Any, TypeVar

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, convert_to_openai_messages

from scopeguard import Decision, Reason

DECISION_KEY = "scopeguard"

MessageT = TypeVar("MessageT", bound=BaseMessage)


def is_summary(message: BaseMessage) -> bool:
    """Return whether `message` has the marker that `SummarizationMiddleware` sets on its output."""
    return isinstance(message, HumanMessage) and message.additional_kwargs.get("lc_source") == "summarization"


def convert_messages(messages: Sequence[BaseMessage], trusted_summaries: Collection[str] = ()) -> list[dict[str, Any]]:
    """Return one OpenAI-style dict for each of `messages`, so that indices are preserved.

    A summary whose text is in `trusted_summaries` becomes a system turn. Any other summary becomes an assistant turn,
    which the gate checks as a reply, because a client can set the summary marker.
    """
    return [_convert_message(message, trusted_summaries) for message in messages]


def build_metadata(decision: Decision) -> dict[str, Any]:
    """Return the `response_metadata` entry for `decision`. It is streamed, so it never quotes a refused reply."""
    return {DECISION_KEY: decision.to_dict(text=decision.reason != Reason.REPLY_OUT_OF_SCOPE)}


def attach_decision(message: MessageT, decision: Decision) -> MessageT:
    """Return a copy of `message` with `decision` in its `response_metadata`."""
    return message.model_copy(update={"response_metadata": message.response_metadata | build_metadata(decision)})


def build_refusal(text: str, decision: Decision) -> AIMessage:
    """Return the refusal `text` for `decision` as a message. An exception would trigger retries and fallbacks."""
    return AIMessage(text, additional_kwargs={"refusal": text}, response_metadata=build_metadata(decision))


def is_refusal(message: BaseMessage) -> bool:
    """Return whether `message` is a ScopeGuard refusal."""
    decision = message.response_metadata.get(DECISION_KEY)
    return decision is not None and not decision["allowed"] and bool(message.additional_kwargs.get("refusal"))


def _convert_message(message: BaseMessage, trusted_summaries: Collection[str]) -> dict[str, Any]:
    if isinstance(message, AIMessage):
        return {"role": "assistant", "content": str(message.text)}
    if not is_summary(message):
        role = convert_to_openai_messages(message.model_copy(update={"content": ""}))["role"]
    elif message.text in trusted_summaries:
        role = "system"
    else:
        role = "assistant"
    return {"role": role, "content": message.content}
