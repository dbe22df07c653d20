"""Assembly of a `Reply` from generated tokens, and the checks on its reasoning and JSON."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from scopeguard.decision import Decision, Reason, Reply
from scopeguard.generation.request import GenerationRequest, GenerationSetup
from scopeguard.generation.streaming import cut_at_stop_string
from scopeguard.models.generation import decode_text, strip_after_eos
from scopeguard.models.reply_parser import ReplyParser
from scopeguard.monitor.visible_text import extract_visible_text


def build_reply(
    setup: GenerationSetup,
    request: GenerationRequest,
    token_ids: list[int],
    eos_token_ids: Sequence[int],
    decision: Decision,
) -> Reply:
    """Return the reply to `request` that `token_ids` spell. `decision` is the monitor's on the scored tokens."""
    reply_ids = strip_after_eos(token_ids, eos_token_ids)
    reply = Reply("", decision, len(request.prompt_ids), len(reply_ids))
    if request.reply_format is None:
        full_text = decode_text(setup.extractor.tokenizer, reply_ids)
    else:
        parser = ReplyParser(request.reply_format, eos_token_ids)
        parser.read_tokens(token_ids)
        parser.finish()
        full_text = parser.answer
        reply = replace(reply, tool_calls=parser.tool_calls, reasoning=parser.reasoning.strip() or None)
    text = cut_at_stop_string(full_text, request.stop_strings)
    reply = replace(reply, text=text, truncated=text == full_text and reply_ids == token_ids)
    if setup.monitor and decision.allowed:
        reply = _check_unscored_texts(setup, request, reply)
    if reply.decision.blocked:
        return Reply(request.create_refusal(reply.decision), reply.decision, reply.prompt_tokens, reply.reply_tokens)
    return reply


def _check_unscored_texts(setup: GenerationSetup, request: GenerationRequest, reply: Reply) -> Reply:
    """Return `reply` after judging its JSON and its reasoning, each as a text of its own.

    The monitor is calibrated on answers, and a thought about tools or format has no topic. Reasoning that fails is
    therefore withheld, and refuses the reply only if there is neither an answer nor a call.
    """
    if request.reply_format is None:
        return reply
    if request.reply_format.spec.json_schema is not None:
        json_refusal = _find_refusal(setup, request, reply.text)
        if json_refusal is not None:
            return replace(reply, decision=json_refusal)
    reasoning_refusal = _find_refusal(setup, request, reply.reasoning or "")
    if reasoning_refusal is None:
        return reply
    if reasoning_refusal.reason == Reason.NOT_FINITE or not (reply.text.strip() or reply.tool_calls):
        return replace(reply, decision=reasoning_refusal)
    if reasoning_refusal.blocked:
        return replace(reply, reasoning=None)
    return reply


def _find_refusal(setup: GenerationSetup, request: GenerationRequest, text: str) -> Decision | None:
    """Return the monitor's refusal of `text`, or None if it passes or is too short to judge."""
    monitor = request.monitor
    token_ids = setup.extractor.tokenizer.encode(extract_visible_text(text), add_special_tokens=False, verbose=False)
    if len(token_ids) < monitor.config.min_generated_tokens:
        return None
    with torch.inference_mode():
        (verdict,) = monitor.judge_texts([text], [request.context])
    if verdict.reason.is_allowed or (verdict.reason != Reason.NOT_FINITE and request.is_exempt(len(token_ids))):
        return None
    decision = monitor.group.create_decision(replace(verdict, span=None), is_reply=True)
    return replace(decision, shadow=request.decision.shadow)
