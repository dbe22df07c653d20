import gc
import threading
import time

import pytest
from support.generation import decode_replies, encode_conversations, record_forward_passes, script_replies
from support.messages import BANKING_REPLY, BANKING_REQUEST, POEM_REQUEST
from support.servers import wait_until
from transformers import TextIteratorStreamer

import scopeguard as sg


@pytest.mark.parametrize("request_text", [BANKING_REQUEST, POEM_REQUEST], ids=["allowed", "refused"])
def test_streamer_and_stream_match_the_reply(tiny_guarded_model, tiny_tokenizer, request_text):
    inputs = encode_conversations(tiny_tokenizer, [request_text])
    options = script_replies(tiny_tokenizer, request_text, [BANKING_REPLY]) | {"max_new_tokens": 14}
    streamer = TextIteratorStreamer(tiny_tokenizer, skip_prompt=True, skip_special_tokens=True, timeout=5)
    sequences = tiny_guarded_model.generate(**inputs, streamer=streamer, **options)
    reply = tiny_guarded_model.chat(request_text, **options)
    assert ["".join(streamer)] == decode_replies(tiny_tokenizer, inputs, sequences) == [reply.text]
    assert "".join(tiny_guarded_model.stream(request_text, **options)) == reply.text
    assert reply.truncated == (request_text == BANKING_REQUEST)


def test_streamer_ends_after_an_error(tiny_guarded_model, tiny_tokenizer):
    streamer = TextIteratorStreamer(tiny_tokenizer, timeout=5)
    with pytest.raises(sg.InputError):
        tiny_guarded_model.generate(streamer=streamer)
    assert "".join(streamer) == ""


@pytest.mark.parametrize("calls_close", [True, False], ids=["closed", "garbage collected"])
def test_cancelled_stream_stops_generation(tiny_guarded_model, tiny_model, tiny_tokenizer, calls_close):
    def delay_step(input_ids, scores):
        time.sleep(0.02)
        return scores

    options = script_replies(tiny_tokenizer, BANKING_REQUEST, [BANKING_REPLY * 10])
    with record_forward_passes(tiny_model) as forward_passes:
        stream = tiny_guarded_model.stream(BANKING_REQUEST, logits_processor=[delay_step], **options)
        next(stream)
        if calls_close:
            stream.close()
        del stream
        gc.collect()
        wait_until(lambda: all(thread.name != "scopeguard-stream" for thread in threading.enumerate()))
    assert len(forward_passes) < 50 < options["max_new_tokens"]
