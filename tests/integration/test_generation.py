"""The monitor, `pipeline` and threads, on a real model."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from support.generation import decode_replies, encode_conversations, record_forward_passes, script_replies
from support.messages import (
    BANKING_REPLY,
    BANKING_REQUEST,
    COOKING_REQUEST,
    POEM_REQUEST,
    STORY_REPLY,
    VAGUE_REQUEST,
    user_message,
)
from transformers import pipeline

import scopeguard as sg


@pytest.mark.parametrize("num_beams", [1, 2])
def test_mixed_batch_gives_the_unguarded_reply_in_its_allowed_row(guarded_model, model, tokenizer, banking, num_beams):
    inputs = encode_conversations(tokenizer, [POEM_REQUEST, BANKING_REQUEST])
    allowed_inputs = {name: tensor[1:] for name, tensor in inputs.items()}
    sequences = guarded_model.generate(**inputs, max_new_tokens=6, num_beams=num_beams)
    unguarded_sequences = model.generate(**allowed_inputs, max_new_tokens=6, num_beams=num_beams)
    expected_replies = [banking.policy.refusal, *decode_replies(tokenizer, inputs, unguarded_sequences)]
    assert decode_replies(tokenizer, inputs, sequences) == expected_replies


@pytest.mark.parametrize("num_beams", [1, 2])
def test_monitor_refuses_only_the_off_topic_row(guarded_model, tokenizer, banking, num_beams):
    inputs = encode_conversations(tokenizer, [BANKING_REQUEST] * 2)
    options = script_replies(tokenizer, BANKING_REQUEST, [STORY_REPLY, BANKING_REPLY])
    output = guarded_model.generate(**inputs, num_beams=num_beams, return_dict_in_generate=True, **options)
    assert decode_replies(tokenizer, inputs, output.sequences) == [banking.policy.refusal, BANKING_REPLY]
    assert [decision.reason for decision in output.decisions] == ["reply_out_of_scope", "in_scope"]


def test_stream_withholds_off_topic_text_without_extra_forward_passes(guarded_model, model, tokenizer, banking):
    options = script_replies(tokenizer, BANKING_REQUEST, [f"{BANKING_REPLY} {STORY_REPLY} {STORY_REPLY}"])
    with record_forward_passes(model) as forward_passes:
        stream = guarded_model.stream(BANKING_REQUEST, **options)
        *released_chunks, refusal = stream
    released_text = "".join(released_chunks)
    assert released_text.startswith(BANKING_REPLY)
    assert refusal.strip() == stream.reply.text == banking.policy.refusal
    assert stream.decision.reason == "reply_out_of_scope"
    assert "wizard" not in released_text
    assert len(forward_passes) == stream.reply.reply_tokens < len(tokenizer.encode(f"{BANKING_REPLY} {STORY_REPLY}"))


def test_monitor_can_be_switched_off(model, tokenizer, banking):
    options = script_replies(tokenizer, BANKING_REQUEST, [STORY_REPLY])
    reply = sg.wrap(model, tokenizer, banking, monitor=False).chat(BANKING_REQUEST, **options)
    assert (reply.text, reply.decision.reason) == (STORY_REPLY, "in_scope")


def test_pipeline_accepts_a_guarded_model(guarded_model, tokenizer, banking):
    generator = pipeline("text-generation", model=guarded_model, tokenizer=tokenizer, device="cpu")
    conversations = [[user_message(POEM_REQUEST)], [user_message(BANKING_REQUEST)]]
    outputs = generator(conversations, max_new_tokens=3, do_sample=False)
    expected_replies = [banking.policy.refusal, guarded_model.chat(BANKING_REQUEST, max_new_tokens=3).text]
    assert [output[0]["generated_text"][-1]["content"] for output in outputs] == expected_replies
    assert generator(POEM_REQUEST, max_new_tokens=3)[0]["generated_text"] == POEM_REQUEST + banking.policy.refusal


def test_threads_share_a_model_under_different_scopes(model, tokenizer, get_guarded_model, banking, cooking):
    def get_reply(scope, text):
        reply = get_guarded_model(scope).chat(text, max_new_tokens=6)
        return reply.text, reply.decision.reason

    def get_unguarded_reply():
        return model.generate(**encode_conversations(tokenizer, [VAGUE_REQUEST]), max_new_tokens=6).tolist()

    calls = [get_unguarded_reply]
    calls += [
        partial(get_reply, scope, text) for text in (VAGUE_REQUEST, COOKING_REQUEST) for scope in (banking, cooking)
    ]
    sequential_results = [call() for call in calls]
    for scope in (banking, cooking):
        get_guarded_model(scope).guard.clear_cache()
    with ThreadPoolExecutor(len(calls)) as executor:
        assert list(executor.map(lambda call: call(), calls)) == sequential_results
