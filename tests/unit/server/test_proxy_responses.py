"""The proxy's Responses API."""

import threading

import openai
import pydantic
import pytest
from support.messages import BANKING_REPLY, BANKING_REQUEST, POEM_REQUEST, user_message
from support.proxy import parse_events
from support.servers import wait_until
from support.upstream import BLOCKED_REPLY, split_words

REQUEST = user_message([{"type": "input_text", "text": BANKING_REQUEST}])
CALL_ITEM = {"type": "function_call", "call_id": "c1", "name": "get_balance", "arguments": '{"id": "a 1"}'}
OUTPUT_ITEM = {"type": "function_call_output", "call_id": "c1", "output": "12"}
EMPTY_RESPONSE = {"id": "r1", "object": "response", "created_at": 1, "model": "large", "output": []}


def create_message_item(text):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {"id": "m1", "type": "message", "role": "assistant", "status": "completed", "content": content}


def create_reasoning_item(text):
    return {"id": "rs1", "type": "reasoning", "summary": [{"type": "summary_text", "text": text}]}


def create_events(text):
    """Return the events of a response that has a message with `text`, and then a tool call."""
    item = create_message_item(text)
    position = {"output_index": 0, "content_index": 0, "item_id": "m1"}
    events = [
        {"type": "response.created", "response": EMPTY_RESPONSE},
        {"type": "response.output_item.added", "output_index": 0, "item": item | {"content": []}},
        {"type": "response.content_part.added", **position, "part": item["content"][0] | {"text": ""}},
        *({"type": "response.output_text.delta", **position, "delta": word} for word in split_words(text)),
        {"type": "response.output_text.done", **position, "text": text},
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        {"type": "response.output_item.added", "output_index": 1, "item": CALL_ITEM | {"arguments": ""}},
        {"type": "response.function_call_arguments.delta", "output_index": 1, "delta": CALL_ITEM["arguments"]},
        {"type": "response.completed", "response": EMPTY_RESPONSE | {"output": [item, CALL_ITEM]}},
    ]
    return [event | {"sequence_number": index} for index, event in enumerate(events)]


def test_request_and_response_pass_unchanged(trusted_client, upstream):
    items = [REQUEST, create_reasoning_item("Look it up."), CALL_ITEM, OUTPUT_ITEM]
    body = {"model": "large", "instructions": "Be kind.", "input": items, "store": False, "include": ["x"]}
    upstream.response = EMPTY_RESPONSE | {"output": [create_message_item(BANKING_REPLY), CALL_ITEM]}
    response = trusted_client.post_json("responses", body).json()
    assert [(request.path, request.body) for request in upstream.requests] == [("/v1/responses", body)]
    assert response.pop("scopeguard")["allowed"]
    assert response == upstream.response


def test_refused_exchange_is_dropped_with_its_items(client, upstream, tiny_scope):
    refused_response = client.sdk.responses.create(model="large", input=POEM_REQUEST)
    assert refused_response.output_text == tiny_scope.policy.refusal
    history = [REQUEST, create_reasoning_item("Hm."), CALL_ITEM, OUTPUT_ITEM, refused_response.output[0].to_dict()]
    upstream.response = EMPTY_RESPONSE
    response = client.post_json("responses", {"input": [*history, REQUEST]})
    assert [request.body for request in upstream.requests] == [{"input": [REQUEST]}]
    assert response.json()["scopeguard"]["dropped_messages"] == [0, 1, 2, 3, 4]


def test_refusal_works_with_structured_output(client, tiny_scope):
    class Answer(pydantic.BaseModel):
        text: str

    with client.sdk.responses.stream(model="large", input=POEM_REQUEST, text_format=Answer) as stream:
        response = stream.get_final_response()
    assert response.output_parsed is None
    assert response.output[0].content[0].refusal == tiny_scope.policy.refusal


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"previous_response_id": "r0"}, "previous_response_id"),
        ({"conversation": {"id": "c0"}}, "conversation"),
        ({"prompt": {"id": "p0"}}, "prompt"),
        ({"background": True}, "background"),
        ({"tools": [{"type": "image_generation"}]}, "only for text"),
        ({"input": None}, "required"),
        ({"input": [{"type": "item_reference", "id": "m0"}, REQUEST]}, "item_reference"),
        ({"input": [{"id": "m0"}, REQUEST]}, "role"),
        ({"input": [REQUEST, CALL_ITEM | user_message(POEM_REQUEST)]}, "role"),
        ({"instructions": POEM_REQUEST}, "--trust-system"),
        ({"input": [REQUEST, CALL_ITEM, OUTPUT_ITEM]}, "--trust-system"),
        ({"input": [REQUEST, {"type": "mcp_call", "output": POEM_REQUEST}]}, "--trust-system"),
    ],
)
def test_unguardable_input_is_an_error(client, upstream, fields, message):
    response = client.post_json("responses", {"input": BANKING_REQUEST} | fields)
    assert response.status_code == 400
    assert message in response.json()["error"]["message"]
    assert upstream.requests == []


@pytest.mark.parametrize("item", [create_message_item(BLOCKED_REPLY), create_reasoning_item(BLOCKED_REPLY)])
def test_blocked_item_is_replaced_also_if_only_the_final_event_has_it(client, upstream, item):
    blocked_response = EMPTY_RESPONSE | {"output": [item, CALL_ITEM], "vendor": BLOCKED_REPLY}
    upstream.response = blocked_response
    whole_response = client.post_json("responses", {"input": BANKING_REQUEST})
    upstream.response = [
        *create_events(BANKING_REPLY)[:-1],
        {"type": "response.completed", "response": blocked_response},
    ]
    streamed_response = client.post_json("responses", {"input": BANKING_REQUEST, "stream": True})
    assert "dragon" not in whole_response.text + streamed_response.text
    for response in (whole_response.json(), parse_events(streamed_response)[-1]["response"]):
        assert [item["type"] for item in response["output"]] == ["message"]
        assert (response["id"], response["scopeguard"]["allowed"]) == ("r1", False)


def test_stream_passes_unchanged_and_text_arrives_before_the_upstream_finishes(client, upstream):
    text_received = threading.Event()
    expected_events = create_events(BANKING_REPLY)
    upstream.response = [*expected_events[:19], text_received, *expected_events[19:]]
    events = []
    for event in client.sdk.responses.create(model="large", input=BANKING_REQUEST, stream=True, timeout=5):
        events.append(event.to_dict(warnings=False))
        if event.type == "response.output_text.delta":
            text_received.set()
    assert events[-1]["response"].pop("scopeguard")["allowed"]
    assert events == expected_events


def test_blocked_stream_ends_with_refusal_and_cancels_upstream(client, upstream, tiny_scope):
    upstream.response = [*create_events(f"{BANKING_REPLY} {BLOCKED_REPLY}")[:-1], threading.Event()]
    with client.sdk.responses.stream(model="large", input=BANKING_REQUEST) as stream:
        events = list(stream)
        assert stream.get_final_response().output_text == tiny_scope.policy.refusal
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "To transfer" in repr(events)
    assert "<|end|>" not in repr(events)
    assert "get_balance" not in repr(events)
    wait_until(lambda: upstream.is_cancelled, 10)


def test_failed_or_truncated_stream_releases_no_unchecked_text(client, upstream):
    failure = {"status": "failed", "error": {"code": "overloaded"}, "output": [create_message_item("dragon")]}
    first_events = create_events("dragon")[:4]
    upstream.response = [*first_events, {"type": "response.failed", "response": EMPTY_RESPONSE | failure}]
    response = client.post_json("responses", {"input": BANKING_REQUEST, "stream": True})
    assert parse_events(response)[-1]["response"]["error"] == {"code": "overloaded"}
    assert "dragon" not in response.text
    upstream.response = first_events
    with pytest.raises(openai.APIError, match="ended before"):
        list(client.sdk.responses.create(model="large", input=BANKING_REQUEST, stream=True))
