"""`GuardedModel.chat` and `generate_replies`."""

import pytest
from support.generation import record_forward_passes, scale_layer_output, script_replies
from support.messages import BANKING_REPLY, BANKING_REQUEST

import scopeguard as sg


def test_reply_ends_before_a_stop_string(tiny_guarded_model, tiny_tokenizer):
    options = script_replies(tiny_tokenizer, BANKING_REQUEST, [BANKING_REPLY])
    stop_string = "ings account, lo"
    expected_text = BANKING_REPLY.partition(stop_string)[0]
    assert tiny_guarded_model.chat(BANKING_REQUEST, stop=stop_string, **options).text == expected_text
    assert "".join(tiny_guarded_model.stream(BANKING_REQUEST, stop=[stop_string], **options)) == expected_text


def test_pad_token_that_is_an_ordinary_token_stays_in_the_reply(tiny_guarded_model, tiny_tokenizer):
    options = script_replies(tiny_tokenizer, BANKING_REQUEST, [BANKING_REPLY]) | {"max_new_tokens": 12}
    expected_reply = tiny_guarded_model.chat(BANKING_REQUEST, **options)
    reply_ids = tiny_tokenizer.encode(BANKING_REPLY)
    for pad_token_id in (reply_ids[3], reply_ids[11]):
        assert tiny_guarded_model.chat(BANKING_REQUEST, pad_token_id=pad_token_id, **options) == expected_reply


def test_short_reply_is_delivered_before_its_batch_ends(tiny_guarded_model, tiny_model, tiny_scope):
    requests = [tiny_guarded_model.prepare_request(BANKING_REQUEST) for _ in range(2)]
    requests[0].max_new_tokens = 3
    step_counts = {}
    with record_forward_passes(tiny_model) as forward_passes:
        replies = tiny_guarded_model.generate_replies(
            requests, on_reply=lambda index, reply: step_counts.update({index: len(forward_passes)}), max_new_tokens=20
        )
    assert step_counts[0] <= 2 * tiny_scope.manifest.monitor.stride < step_counts[1]
    assert [reply.reply_tokens for reply in replies] == [3, 20]


@pytest.mark.parametrize("options", [{}, {"do_sample": True}, {"num_beams": 2}], ids=str)
@pytest.mark.parametrize("monitor", [True, False])
def test_non_finite_logits_refuse_the_reply(tiny_model, tiny_tokenizer, tiny_scope, options, monitor):
    guarded_model = sg.wrap(tiny_model, tiny_tokenizer, tiny_scope, monitor=monitor, guidance=monitor)
    with scale_layer_output(tiny_model.model.layers[-1], float("nan"), skipped_call_count=2):
        reply = guarded_model.chat(BANKING_REQUEST, max_new_tokens=7, min_new_tokens=7, **options)
    assert (reply.text, reply.decision.reason) == (tiny_scope.policy.refusal, "not_finite")
