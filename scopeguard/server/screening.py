"""The checks on a request: the gate, and the rule that system and tool content is trusted, passes, or is an error."""

import asyncio
import time
from dataclasses import dataclass, field, replace
from typing import Any

from scopeguard.decision import Decision
from scopeguard.gate.refusal import RefusalWriter
from scopeguard.gate.request import GuardedRequest
from scopeguard.guard import Guard
from scopeguard.limits import MAX_MESSAGE_CHARS
from scopeguard.messages import parse_messages
from scopeguard.server.conversation import ModelInput
from scopeguard.server.protocol import ApiError
from scopeguard.server.reply_text import check_texts
from scopeguard.tokens.claims import Claims

TRUST_HINT = (
    "If your own back end sends it, issue its token with `scopeguard token issue --trust-system`, "
    "or start the server with `--trust-system`."
)


@dataclass(frozen=True)
class Caller:
    """The holder of a verified `token`. If `is_trusted`, its system and tool content is not checked."""

    token: str = field(repr=False)
    claims: Claims
    is_trusted: bool
    request_id: str
    start_time: float = field(default_factory=time.perf_counter)


@dataclass(frozen=True)
class ScreenedRequest:
    """The gate's result on `messages`. In shadow mode, `would_reject` is the error that enforcing would return."""

    caller: Caller
    messages: list[dict[str, Any]]
    guarded: GuardedRequest
    would_reject: str | None = None

    def describe_changes(self) -> dict[str, Any]:
        """Return the fields that the response and the log have beside those of the decision."""
        changes: dict[str, Any] = {"dropped_messages": sorted(self.guarded.dropped)}
        if self.guarded.decision.shadow:
            changes |= {"would_drop": sorted(self.guarded.would_drop), "would_reject": self.would_reject}
        return changes

    def build_decision_field(self, decision: Decision) -> dict[str, Any]:
        """Return the `scopeguard` field of a response whose decision is `decision`."""
        return decision.to_dict() | self.describe_changes() | {"request_id": self.caller.request_id}


async def create_refusal(writer: RefusalWriter, decision: Decision) -> str:
    """Return the refusal for `decision`. The callback of `writer` blocks neither the event loop nor the gate."""
    if writer.callback is None or not decision.blocked:
        return writer.create_text(decision)
    return await asyncio.to_thread(writer.create_text, decision)


def screen_request(guard: Guard, caller: Caller, model_input: ModelInput) -> ScreenedRequest:
    """Run the gate on `model_input`. Raise a 400 error if it is allowed, and has content that `caller` may not send."""
    guarded = guard.screen(model_input.messages, token=caller.token)
    guarded.refusal_writer.request_id = caller.request_id
    problem = None
    if guarded.decision.allowed and not caller.is_trusted:
        problem = _find_untrusted_content(guard, caller, model_input, guarded)
    if problem and not guard.shadow:
        raise ApiError(400, f"{problem} {TRUST_HINT}", "untrusted_content")
    return ScreenedRequest(caller, model_input.messages, guarded, problem)


def _find_untrusted_content(
    guard: Guard, caller: Caller, model_input: ModelInput, guarded: GuardedRequest
) -> str | None:
    """Describe the first content of `model_input` that only a trusted caller may send."""
    if model_input.hosted_sources:
        return f"{model_input.hosted_sources[0]} gives the model content that cannot be checked."
    texts_by_name = dict(model_input.system_texts)
    for message in parse_messages(model_input.messages):
        if message.is_trusted and message.index not in guarded.would_drop:
            texts_by_name[f"The {message.role} message at index {message.index}"] = message.text
    texts_by_name = {name: text for name, text in texts_by_name.items() if text.strip()}
    model_texts = {index: texts for index, texts in model_input.model_texts.items() if index not in guarded.would_drop}

    character_count = sum(map(len, texts_by_name.values()))
    character_count += sum(len(text) for texts in model_texts.values() for _, text in texts)
    if character_count > MAX_MESSAGE_CHARS:
        return f"System, tool and reasoning content over {MAX_MESSAGE_CHARS:,} characters in total cannot be checked."
    if texts_by_name:
        results = guard.screen_batch(list(texts_by_name.values()), token=caller.token)
        for name, result in zip(texts_by_name, results, strict=True):
            if not result.decision.allowed:
                return f"{name} does not pass the gate ({result.decision.reason})."
    strict_request = replace(guarded, is_priority=False)  # the exemption covers only the reply that is to come
    for index, texts in model_texts.items():
        if not check_texts(strict_request, texts).allowed:
            return f"The reasoning or refusal at index {index} does not pass the reply check."
    return None
