"""The learned monitor in `check_reply`, streams, the history and `generate`, on the tiny model."""

from dataclasses import replace

import pytest
import torch
from support.generation import scale_layer_output, script_replies
from support.learned_monitor import LEARNED_CONFIG, use_learned_monitor
from support.messages import (
    BANKING_REPLY,
    BANKING_REQUEST,
    POEM_REQUEST,
    STORY_REPLY,
    VAGUE_REQUEST,
    assistant_message,
    system_message,
    user_message,
)
from support.scopes import replace_manifest, replace_policy

import scopeguard as sg
from scopeguard.cli.reply_explanation import explain_reply, format_tokens
from scopeguard.generation.trace import ReplyTrace, TokenTrace
from scopeguard.monitor.context import ReplyContext, Strictness
from scopeguard.monitor.inputs import TOPICALITY_WEIGHT

REFUSES_ALL = 100.0
REFUSES_NOTHING = -100.0


@pytest.fixture
def wrap_model(tiny_model, tiny_tokenizer, tiny_scope):
    return lambda threshold, **options: sg.wrap(
        tiny_model, tiny_tokenizer, use_learned_monitor(tiny_scope, threshold), **options
    )


def trace_reply(guarded_model, text, **request_fields):
    request = replace(guarded_model.prepare_request(text), **request_fields)
    request.trace = ReplyTrace()
    options = script_replies(guarded_model.tokenizer, text, [BANKING_REPLY])
    guarded_model.generate_replies([request], **options)
    return request.trace.list_tokens()


def test_context_has_the_accepted_turns_and_the_prefill(wrap_model):
    messages = [
        system_message(STORY_REPLY),
        user_message(BANKING_REQUEST),
        assistant_message("Which one?"),
        user_message(POEM_REQUEST),
        assistant_message("No."),
        user_message("My card."),
    ]
    guarded_model = wrap_model(REFUSES_NOTHING)
    assert guarded_model.screen(messages).reply_context == ReplyContext(("Which one?", "My card."))
    prefilled_context = guarded_model.screen([*messages, assistant_message("Well,")]).reply_context
    assert prefilled_context == ReplyContext(("Which one?", "My card."), "Well,", Strictness.STRICT)
    assert guarded_model.screen(VAGUE_REQUEST).reply_context == ReplyContext()


def test_monitor_is_lenient_only_for_a_guided_reply_without_a_prefill(wrap_model):
    def get_strictness(messages, **options):
        return wrap_model(REFUSES_NOTHING, **options).prepare_request(messages).context.strictness

    assert get_strictness(VAGUE_REQUEST) == Strictness.LENIENT
    assert get_strictness(VAGUE_REQUEST, guidance=False) == get_strictness(BANKING_REQUEST) == Strictness.NORMAL
    assert get_strictness([user_message(VAGUE_REQUEST), assistant_message("Well,")]) == Strictness.STRICT


def test_monitor_is_stricter_after_an_uncertain_request(wrap_model):
    request = wrap_model(REFUSES_ALL).screen(BANKING_REQUEST)
    changed_request = replace(request, decision=replace(request.decision, uncertain=True))
    expected_score = request.check_reply(STORY_REPLY).score - LEARNED_CONFIG.strict_offset
    assert changed_request.check_reply(STORY_REPLY).score == pytest.approx(expected_score, abs=1e-4)


def test_history_keeps_a_turn_that_is_just_below_the_threshold(wrap_model):
    score = wrap_model(REFUSES_ALL).check_reply(BANKING_REQUEST, BANKING_REPLY).score
    messages = [user_message(BANKING_REQUEST), assistant_message(BANKING_REPLY), user_message("My card.")]
    assert wrap_model(score + LEARNED_CONFIG.lenient_offset - 0.01).screen(messages).dropped == set()
    assert wrap_model(score + LEARNED_CONFIG.lenient_offset + 0.01).screen(messages).dropped == {0, 1}


@pytest.mark.parametrize("num_beams", [1, 2])
@pytest.mark.parametrize("max_new_tokens", [1, 2, 9], ids=["only the last token", "cut off", "ends with EOS"])
def test_shortest_generated_replies_are_judged(wrap_model, tiny_tokenizer, max_new_tokens, num_beams):
    options = script_replies(tiny_tokenizer, BANKING_REQUEST, ["my card"]) | {"max_new_tokens": max_new_tokens}
    reasons = [
        wrap_model(threshold).chat(BANKING_REQUEST, num_beams=num_beams, **options).decision.reason
        for threshold in (REFUSES_ALL, REFUSES_NOTHING)
    ]
    assert reasons == ["reply_out_of_scope", "in_scope"]


@pytest.mark.parametrize(("threshold_offset", "is_allowed"), [(-1e-3, True), (1e-3, False)])
@pytest.mark.parametrize("text", ["No.", BANKING_REPLY, f"{STORY_REPLY} {BANKING_REPLY} " * 3], ids=len)
def test_stream_has_the_verdict_of_the_whole_check(wrap_model, text, threshold_offset, is_allowed):
    score = wrap_model(REFUSES_ALL).check_reply(BANKING_REQUEST, text).score
    stream = wrap_model(score + threshold_offset).screen(BANKING_REQUEST).create_reply_stream()
    released_text = "".join(map(stream.feed, text)) + stream.flush()
    assert (stream.decision.allowed, released_text == text) == (is_allowed, is_allowed)


def test_reply_gets_the_best_score_among_several_scopes(tiny_model, tiny_tokenizer, tiny_scope):
    scopes = [use_learned_monitor(replace_policy(tiny_scope, name=f"s{seed}"), REFUSES_ALL, seed) for seed in range(3)]
    scores = [
        sg.Guard(tiny_model, tiny_tokenizer, selected).check_reply(BANKING_REQUEST, "Yes.").score
        for selected in (scopes, *scopes)
    ]
    assert len(set(scores[1:])) == 3
    assert scores[0] == pytest.approx(max(scores[1:]), abs=1e-4)


def test_gate_only_scope_is_monitored_in_generate(tiny_model, tiny_tokenizer, tiny_scope):
    scope = replace_manifest(use_learned_monitor(tiny_scope, REFUSES_ALL), guidance=None)
    reply = sg.wrap(tiny_model, tiny_tokenizer, scope, guidance=False).chat(BANKING_REQUEST, max_new_tokens=8)
    assert reply.decision.reason == "reply_out_of_scope"
    with pytest.raises(sg.UnsupportedError, match=r"wrap with guidance=False\."):
        sg.wrap(tiny_model, tiny_tokenizer, scope)


def test_non_finite_activations_refuse_the_reply(wrap_model, tiny_model):
    request = wrap_model(REFUSES_NOTHING).screen(BANKING_REQUEST)
    with scale_layer_output(tiny_model.model.layers[0], float("inf")):
        assert request.check_reply(BANKING_REPLY).reason == "not_finite"


def test_misshapen_tensors_are_rejected_on_loading(tiny_model, tiny_tokenizer, tiny_scope):
    scope = use_learned_monitor(tiny_scope, 0.0)
    damaged_scope = replace_manifest(scope, scope.tensors() | {TOPICALITY_WEIGHT: torch.zeros(3, 2)})
    with pytest.raises(sg.ArtifactError, match="do not match"):
        sg.Guard(tiny_model, tiny_tokenizer, damaged_scope)


def test_only_vague_requests_without_priority_are_steered(wrap_model):
    guarded_model = wrap_model(REFUSES_NOTHING)
    assert trace_reply(guarded_model, VAGUE_REQUEST)[0].strength > 0
    assert not any(token.strength for token in trace_reply(guarded_model, BANKING_REQUEST))
    assert not any(token.strength for token in trace_reply(guarded_model, VAGUE_REQUEST, is_priority=True))


def test_explanation_has_a_scored_line_for_each_token(wrap_model, tiny_tokenizer, capsys):
    options = script_replies(tiny_tokenizer, BANKING_REQUEST, [BANKING_REPLY])
    reply = explain_reply(wrap_model(REFUSES_NOTHING), BANKING_REQUEST, options)
    stdout, stderr = capsys.readouterr()
    assert stdout == f"{BANKING_REPLY}\n"
    scores = [float(line.split()[0]) for line in stderr.splitlines()[1:]]
    assert len(scores) == reply.reply_tokens
    assert min(scores) > REFUSES_NOTHING


def test_explanation_escapes_control_characters_and_marks_low_scores(tiny_tokenizer):
    token_ids = tiny_tokenizer.encode("\x1b[2J\r\n", add_special_tokens=False)
    _, *lines = format_tokens([TokenTrace(token_id, -1.0, 0.5) for token_id in token_ids], -2.0, tiny_tokenizer)
    assert all(line.isprintable() and line.split()[:3] == ["-3.00", "0.50", "!"] for line in lines)
    assert r"\x1b" in lines[0]
