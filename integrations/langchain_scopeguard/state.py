"""Agent state that hides refused history from other middleware for the duration of a run.

`SummarizationMiddleware` and other `before_model` hooks read `state["messages"]` directly, so refused exchanges are
removed from it when a run starts. They are restored when it ends, so that the thread keeps its full transcript.
"""

from collections.abc import Sequence, Set
from typing import Annotated, Any, NotRequired

from langchain.agents.middleware.types import AgentState, PrivateStateAttr
from langchain_core.messages import AnyMessage, BaseMessage, RemoveMessage
from langgraph.graph.message import REMOVE_ALL_MESSAGES

from langchain_scopeguard.messages import is_summary


class ScopeGuardState(AgentState[Any]):
    """Private state of `ScopeGuardMiddleware`. A caller cannot set these keys."""

    # The transcript at the start of the current run, and the ids of its refused messages.
    scopeguard_transcript: NotRequired[Annotated[list[AnyMessage], PrivateStateAttr]]
    scopeguard_refused_ids: NotRequired[Annotated[list[str], PrivateStateAttr]]
    # The text of each summary that a previous run generated or checked.
    scopeguard_summaries: NotRequired[Annotated[list[str], PrivateStateAttr]]


def build_start_update(
    state: ScopeGuardState, transcript: Sequence[BaseMessage], refused_indices: Set[int]
) -> dict[str, Any]:
    """Return the update of `state` that saves `transcript` and hides its messages at `refused_indices`."""
    kept_messages = [message for index, message in enumerate(transcript) if index not in refused_indices]
    return {
        **_build_messages_update(state, kept_messages),
        "scopeguard_transcript": list(transcript),
        "scopeguard_refused_ids": [transcript[index].id for index in sorted(refused_indices)],
    }


def build_refusal_update(
    state: ScopeGuardState, transcript: Sequence[BaseMessage], refusal: BaseMessage
) -> dict[str, Any]:
    """Return the update of `state` that appends `refusal` to `transcript` and ends the run."""
    # `transcript` differs from the state's messages only if the previous run failed while history was hidden.
    restored_messages = _build_messages_update(state, list(transcript)).get("messages", [])
    return {
        "messages": [*restored_messages, refusal],
        "structured_response": None,
        "scopeguard_transcript": [],
        "scopeguard_refused_ids": [],
        "jump_to": "end",
    }


def build_end_update(state: ScopeGuardState) -> dict[str, Any] | None:
    """Return the update of `state` that restores the hidden messages, or None if the run was refused at its start."""
    if not state.get("scopeguard_transcript"):
        return None
    return {
        **_build_messages_update(state, restore_transcript(state)),
        "scopeguard_transcript": [],
        "scopeguard_refused_ids": [],
        "scopeguard_summaries": extract_summary_texts(state["messages"]),
    }


def restore_transcript(state: ScopeGuardState) -> list[BaseMessage]:
    """Return the messages of `state` with each hidden message before the allowed message that followed it.

    Hidden messages are omitted if that message has been summarized.
    """
    refused_ids = set(state.get("scopeguard_refused_ids", []))
    current_ids = {message.id for message in state["messages"]}
    hidden_by_next_id: dict[str | None, list[BaseMessage]] = {}
    hidden_messages: list[BaseMessage] = []
    for message in state.get("scopeguard_transcript", []):
        if message.id not in refused_ids:
            hidden_by_next_id[message.id] = hidden_messages
            hidden_messages = []
        elif message.id not in current_ids:
            hidden_messages.append(message)
    transcript: list[BaseMessage] = []
    for message in state["messages"]:
        transcript += [*hidden_by_next_id.get(message.id, []), message]
    return transcript


def find_summarized_messages(state: ScopeGuardState, messages: Sequence[BaseMessage]) -> list[BaseMessage]:
    """Return the allowed messages from the start of the run in `state` that a summary in `messages` has replaced."""
    if not any(is_summary(message) for message in messages):
        return []
    excluded_ids = {message.id for message in messages} | set(state.get("scopeguard_refused_ids", []))
    return [message for message in state.get("scopeguard_transcript", []) if message.id not in excluded_ids]


def extract_summary_texts(messages: Sequence[BaseMessage]) -> list[str]:
    """Return the text of each summary in `messages`."""
    return [str(message.text) for message in messages if is_summary(message)]


def _build_messages_update(state: ScopeGuardState, messages: list[BaseMessage]) -> dict[str, Any]:
    if messages == state["messages"]:
        return {}
    return {"messages": [RemoveMessage(id=REMOVE_ALL_MESSAGES), *messages]}
