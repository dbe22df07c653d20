"""`achat` and `astream`."""

import asyncio
import threading
import time

import pytest
from support.generation import script_replies
from support.messages import BANKING_REPLY, BANKING_REQUEST, POEM_REQUEST

import scopeguard as sg


@pytest.mark.parametrize("request_text", [BANKING_REQUEST, POEM_REQUEST], ids=["allowed", "refused"])
async def test_async_methods_match_chat(tiny_guarded_model, tiny_tokenizer, request_text):
    options = script_replies(tiny_tokenizer, request_text, [BANKING_REPLY]) | {"max_new_tokens": 14}
    expected_reply = tiny_guarded_model.chat(request_text, **options)
    assert await tiny_guarded_model.acheck(request_text) == expected_reply.decision
    assert await tiny_guarded_model.achat(request_text, **options) == expected_reply
    async with tiny_guarded_model.astream(request_text, **options) as stream:
        assert "".join([chunk async for chunk in stream]) == expected_reply.text
    assert (stream.reply, stream.decision) == (expected_reply, expected_reply.decision)


async def test_astream_raises_the_error_of_its_thread(tiny_guarded_model):
    with pytest.raises(sg.InputError, match="tool_choice"):
        await anext(tiny_guarded_model.astream(BANKING_REQUEST, tool_choice="required"))


@pytest.mark.parametrize("method", ["achat", "astream", "astream left early"])
async def test_cancellation_stops_generation(tiny_model, tiny_tokenizer, tiny_scope, method):
    has_started = threading.Event()
    has_finished = threading.Event()
    step_count = 0

    def delay_step(input_ids, scores):
        nonlocal step_count
        step_count += 1
        has_started.set()
        time.sleep(0.02)
        return scores

    guarded_model = sg.wrap(tiny_model, tiny_tokenizer, tiny_scope, on_decision=lambda decision: has_finished.set())
    options = script_replies(tiny_tokenizer, BANKING_REQUEST, [BANKING_REPLY * 10]) | {"logits_processor": [delay_step]}
    stream = guarded_model.astream(BANKING_REQUEST, **options)
    if method == "astream left early":
        async with stream:
            await anext(stream)
    else:
        awaitable = guarded_model.achat(BANKING_REQUEST, **options) if method == "achat" else anext(stream)
        task = asyncio.ensure_future(awaitable)
        assert await asyncio.to_thread(has_started.wait, 30)
        task.cancel()
    assert await asyncio.to_thread(has_finished.wait, 30)
    assert step_count < 50 < options["max_new_tokens"]
