"""What the proxy returns for chat completions."""

import json
import threading

import openai
import pydantic
import pytest
from fastapi import Response
from support.messages import BANKING_REPLY, BANKING_REQUEST, POEM_REQUEST, user_message
from support.proxy import parse_events
from support.scopes import replace_policy, replace_thresholds
from support.servers import wait_until
from support.upstream import (
    BLOCKED_REPLY,
    TOOL_CALL,
    create_chunk,
    create_completion,
    create_text_chunks,
)

MESSAGES = [user_message(BANKING_REQUEST)]
DONE = "data: [DONE]\n\n"
ROLE_CHUNK = create_chunk({"role": "assistant", "content": ""})
TOOL_CHUNK = create_chunk({"tool_calls": [{"index": 0, **TOOL_CALL}]})
FINISH_CHUNK = create_chunk({}, finish_reason="stop")


@pytest.fixture
def refusal(tiny_scope):
    return tiny_scope.policy.refusal


@pytest.fixture
def strict_client(create_client, upstream, tiny_issuer, tiny_scope):
    """A client whose scope refuses every text that reaches the monitor."""
    scope = replace_policy(replace_thresholds(tiny_scope, reply=1e6), name="strict")
    return create_client(tiny_issuer.store.put(scope))


def open_stream(client, **fields):
    return client.sdk.chat.completions.create(model="large", messages=MESSAGES, stream=True, **fields)


def test_response_is_returned_as_it_came_with_the_decision(client, upstream):
    message = {"content": BANKING_REPLY, "reasoning_content": "Look it up.", "tool_calls": [TOOL_CALL]}
    completion = create_completion(message, {"content": None}, finish_reason="content_filter", vendor=[1])
    upstream.response = Response(json.dumps(completion), headers={"X-Request-Id": "r1", "Set-Cookie": "a=b"})
    response = client.post_chat(MESSAGES, n=2)
    body = response.json()
    assert body.pop("scopeguard")["allowed"]
    assert body == completion
    assert response.headers["x-request-id"] == "r1"
    assert "set-cookie" not in response.headers


def test_tool_calls_and_short_upstream_refusals_are_not_judged(strict_client, upstream):
    upstream.response = create_completion({"tool_calls": [TOOL_CALL]}, {"refusal": "I will not help with that."})
    assert strict_client.post_chat(MESSAGES).json()["choices"] == upstream.response["choices"]
    upstream.response = [*create_text_chunks("I will not help with that.", "refusal"), TOOL_CHUNK, FINISH_CHUNK]
    assert parse_events(strict_client.post_chat(MESSAGES, stream=True))[:-1] == upstream.response[:-1]
    upstream.response = [*create_text_chunks(BANKING_REPLY * 4, "refusal"), FINISH_CHUNK]
    assert not parse_events(strict_client.post_chat(MESSAGES, stream=True))[-1]["scopeguard"]["allowed"]


@pytest.mark.parametrize(
    "message",
    [
        {"content": BLOCKED_REPLY, "tool_calls": [TOOL_CALL]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": BLOCKED_REPLY}]}]},
        {"content": "Yes.", "reasoning_content": BLOCKED_REPLY},
        {"content": "Yes.", "reasoning": BLOCKED_REPLY},
        {"content": "Yes.", "reasoning_details": [{"type": "reasoning.summary", "summary": BLOCKED_REPLY}]},
        {"content": "Yes.", "vendor_notes": BLOCKED_REPLY},
        {"refusal": BLOCKED_REPLY * 4},
    ],
)
def test_blocked_choice_leaves_no_text_in_any_field(client, upstream, refusal, message):
    upstream.response = create_completion({"content": BANKING_REPLY}, message, verbose={"text": BLOCKED_REPLY})
    upstream.response["choices"][1]["logprobs"] = {"content": [{"token": "dragon"}]}
    response = client.post_chat(MESSAGES, n=2)
    first_choice, second_choice = response.json()["choices"]
    assert "dragon" not in response.text
    assert first_choice == upstream.response["choices"][0]
    assert second_choice["message"] == {"role": "assistant", "content": refusal, "refusal": refusal}
    assert not response.json()["scopeguard"]["allowed"]


def test_refused_request_has_n_choices_and_works_with_structured_output(client, upstream, refusal):
    class Answer(pydantic.BaseModel):
        text: str

    fields = {"model": "large", "messages": [user_message(POEM_REQUEST)], "response_format": Answer, "n": 2}
    with client.sdk.chat.completions.stream(**fields) as stream:
        completions = [stream.get_final_completion(), client.sdk.chat.completions.parse(**fields)]
    assert [choice.message.refusal for completion in completions for choice in completion.choices] == [refusal] * 4
    assert upstream.requests == []


def test_stream_is_returned_as_it_came_with_the_decision(client, upstream):
    first_chunks = create_text_chunks(f"{BANKING_REPLY}\u2028\x85")
    second_chunks = create_text_chunks(f"{BANKING_REPLY}.", index=1)
    chunks = [ROLE_CHUNK, *create_text_chunks("Look it up.", "reasoning")]
    chunks += [chunk for pair in zip(first_chunks, second_chunks, strict=True) for chunk in pair]
    chunks += [TOOL_CHUNK, create_chunk({}, finish_reason="tool_calls"), create_chunk({}, 1, finish_reason="length")]
    chunks.append({"id": "c1", "choices": [], "usage": {"completion_tokens": 9}})
    upstream.response = [": keep-alive\r\n\r\n", *chunks, DONE]
    response = client.post_chat(MESSAGES, stream=True, n=2)
    events = parse_events(response)
    assert [events[index].pop("scopeguard")["allowed"] for index in (-3, -2)] == [True, True]
    assert events == chunks
    assert response.text.endswith(DONE)


def test_text_and_tool_call_arrive_before_the_upstream_finishes(client, upstream):
    text_received = threading.Event()
    call_received = threading.Event()
    chunks = create_text_chunks(BANKING_REPLY)
    upstream.response = [*chunks[:16], text_received, *chunks[16:], TOOL_CHUNK, call_received, FINISH_CHUNK, DONE]
    with open_stream(client, timeout=5) as stream:
        text = next(stream).choices[0].delta.content
        text_received.set()
        while not (delta := next(stream).choices[0].delta).tool_calls:
            text += delta.content
        call_received.set()
        assert next(stream).scopeguard["allowed"]
    assert text == BANKING_REPLY


@pytest.mark.parametrize("field", ["content", "reasoning_content"])
def test_blocked_stream_withholds_text_and_tool_call_and_cancels_upstream(create_client, upstream, refusal, field):
    client = create_client(subject=field)
    logprobs_chunk = create_chunk({}, logprobs={"content": [{"token": "dragon"}]})
    blocked_chunks = create_text_chunks(BLOCKED_REPLY, field)
    upstream.response = [ROLE_CHUNK, logprobs_chunk, *blocked_chunks, TOOL_CHUNK, threading.Event()]
    response = client.post_chat(MESSAGES, stream=True, n=2)
    role_event, final_event = parse_events(response)
    assert role_event == ROLE_CHUNK
    assert [choice["delta"] for choice in final_event["choices"]] == [
        {"content": refusal, "refusal": refusal},
        {"role": "assistant", "content": refusal, "refusal": refusal},
    ]
    assert final_event["id"] == "c1"
    assert "dragon" not in response.text
    assert not client.read_log_record(field)["allowed"]
    wait_until(lambda: upstream.is_cancelled, 10)


def test_refusal_follows_released_text_and_drops_that_exchange_next_time(client, upstream, refusal):
    upstream.response = [ROLE_CHUNK, *create_text_chunks(f"{BANKING_REPLY} {BLOCKED_REPLY}"), FINISH_CHUNK]
    with client.sdk.chat.completions.stream(model="large", messages=MESSAGES) as stream:
        message = stream.get_final_completion().choices[0].message
    assert message.content.startswith("To transfer")
    assert message.content.endswith(f"\n\n{refusal}")
    upstream.reset_state()
    client.post_chat([*MESSAGES, message.to_dict(), *MESSAGES])
    assert upstream.requests[0].body["messages"] == MESSAGES


def test_shadow_mode_streams_a_refused_reply_and_records_it_once(start_proxy, upstream):
    decisions = []
    upstream.response = [*create_text_chunks(BLOCKED_REPLY), FINISH_CHUNK, DONE]
    with start_proxy(upstream.url, shadow=True, on_decision=decisions.append) as create_client:
        events = parse_events(create_client().post_chat(MESSAGES, stream=True))
    assert events[:-1] == upstream.response[:-2]
    assert [decision.allowed for decision in decisions] == [events[-1]["scopeguard"]["allowed"]] == [False]


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("status", [400, 401, 429, 503])
def test_upstream_error_keeps_status_body_and_retry_after(client, upstream, status, stream):
    error = {"message": "Too long.", "type": "custom", "code": "context_length_exceeded", "param": "messages"}
    body = {"error": error | {"failed_generation": BLOCKED_REPLY}}
    upstream.response = Response(json.dumps(body), status, {"Retry-After": "17"})
    response = client.post_chat(MESSAGES, stream=stream)
    assert (response.status_code, response.headers["retry-after"]) == (status, "17")
    assert response.json() == {"error": error}


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    ("content", "status", "expected_status"),
    [("<html>Busy</html>", 503, 503), ("", 307, 502), (BLOCKED_REPLY, 200, 502), ('{"choices": [1]}', 200, 502)],
)
def test_malformed_upstream_response_is_an_error(client, upstream, content, status, expected_status, stream):
    upstream.response = Response(content, status)
    response = client.post_chat(MESSAGES, stream=stream)
    assert (response.status_code, response.json()["error"]["code"]) == (expected_status, "upstream_error")
    assert "dragon" not in response.text


@pytest.mark.parametrize(
    ("ending", "message"),
    [([], "ended before"), (["data: {\n\n"], "no valid"), ([{"error": {"message": "Overloaded"}}], "Overloaded")],
)
def test_broken_stream_raises_and_releases_no_unchecked_text(client, upstream, ending, message):
    upstream.response = [create_chunk({"content": "dragon"}), *ending]
    with pytest.raises(openai.APIError, match=message):
        next(open_stream(client))


def test_disconnect_cancels_upstream_frees_the_queue_and_is_logged(start_proxy, upstream):
    upstream.response = [ROLE_CHUNK, threading.Event()]
    with start_proxy(upstream.url, max_queue=1, max_batch=1) as create_client:
        client = create_client(subject="disconnect")
        with open_stream(client), open_stream(client):
            assert client.post_chat(MESSAGES).status_code == 429
            assert client.post_chat([user_message(POEM_REQUEST)]).is_success
        wait_until(lambda: upstream.is_cancelled, 10)
        wait_until(lambda: client.read_log_record("disconnect")["allowed"], 10)
        upstream.response = create_completion({"content": "Yes."})
        assert client.post_chat(MESSAGES).is_success
