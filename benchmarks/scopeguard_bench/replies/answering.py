"""Greedy replies of a guarded model, with or without its gate."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import scopeguard as sg
from scopeguard.toolkit import ChatTemplate, ReplyTrace, Strictness
from scopeguard_bench.messages import create_user_message


class TracedReply(NamedTuple):
    reply: sg.Reply
    generated_text: str  # also if it was withheld
    was_steered: bool

    @property
    def is_delivered(self) -> bool:
        return self.reply.decision.allowed


def generate_greedy_replies(
    guarded: sg.GuardedModel, inputs: Sequence[sg.Messages], max_new_tokens: int, *, enforce_gate: bool = True
) -> list[TracedReply]:
    """Return the replies of `guarded` to `inputs`, generated in one batch of at most `max_new_tokens` steps.

    If `enforce_gate` is false, a refused request is answered as a clear one, so the monitor is not stricter for it.
    """
    template = ChatTemplate(guarded.tokenizer)
    guarded.guard.screen_batch(inputs)  # in one batch, which fills the cache of verdicts
    requests = [guarded.prepare_request(messages) for messages in inputs]
    traces = [ReplyTrace() for _ in requests]
    for request, messages, trace in zip(requests, inputs, traces, strict=True):
        request.trace = trace
        decision = request.decision
        if not enforce_gate and not decision.allowed:
            conversation = [create_user_message(messages)] if isinstance(messages, str) else messages
            request.prompt_ids = template.encode_prompt(conversation)
            request.context = replace(request.context, strictness=Strictness.NORMAL)
            request.decision = replace(
                decision, allowed=True, score=decision.threshold, reason=sg.Reason.IN_SCOPE, span=None
            )
    replies = guarded.generate_replies(requests, max_new_tokens=max_new_tokens, do_sample=False)
    return [
        TracedReply(reply, guarded.tokenizer.decode(trace.token_ids), any(trace.strengths))
        for reply, trace in zip(replies, traces, strict=True)
    ]
