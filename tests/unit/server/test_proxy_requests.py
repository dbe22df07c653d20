"""What the proxy forwards, and what it rejects."""

import json

import httpx
import openai
import pytest
from fastapi import Response
from hypothesis import given
from hypothesis import strategies as st
from support.messages import BANKING_REQUEST, POEM_REQUEST, assistant_message, system_message, user_message
from support.scopes import replace_manifest, replace_policy
from support.upstream import BLOCKED_REPLY, TOOL, TOOL_CALL, TOOL_EXCHANGE, create_completion

import scopeguard as sg
from scopeguard.artifact.manifest import MonitorConfig
from scopeguard.server.markers import escape_request

REQUEST = user_message(BANKING_REQUEST)
IMAGE_PART = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
MARKERS = ["<|end|>", "<|im_start|>", "<start_of_turn>", "[INST]", "<\uff5cUser\uff5c>", "<|turn>", "<turn|>"]


@pytest.fixture(scope="module")
def guard(tiny_model, tiny_tokenizer, tiny_scope):
    return sg.Guard(tiny_model, tiny_tokenizer, tiny_scope)


def test_allowed_request_arrives_equal_with_tracing_headers_and_no_token(trusted_client, upstream):
    body = {
        "model": "large",
        "messages": [
            {"role": "developer", "content": "Reply in <b>HTML</b>, as in a <|> b. \ud83d"},
            {"role": "user", "name": "ann", "content": [{"type": "text", "text": BANKING_REQUEST, "cache": {}}]},
            *TOOL_EXCHANGE,
        ],
        "tools": [TOOL],
        "response_format": {"type": "json_object"},
        "chat_template_kwargs": {"enable_thinking": False},
        "stop": ["<|im_end|>"],
        "max_completion_tokens": 50_000,
        "previous_response_id": None,
        **{"seed": 1, "store": True, "n": 2, "presence_penalty": 0.5, "temperature": 1, "vendor": {"key": [None]}},
    }
    headers = {"traceparent": "00-1-2-01", "X-Request-Id": "r1", "api-key": trusted_client.token, "Cookie": "a=b"}
    assert trusted_client.post_json("chat/completions?trace=1", body, headers).is_success
    (request,) = upstream.requests
    assert json.dumps(request.body) == json.dumps(body)
    assert (request.path, request.query) == ("/v1/chat/completions", "trace=1")
    assert {"traceparent": "00-1-2-01", "x-request-id": "r1"}.items() <= request.headers.items()
    assert not {"authorization", "api-key", "cookie"} & set(request.headers)


def test_upstream_url_keeps_its_query_and_key_and_no_cookie(start_proxy, upstream, monkeypatch):
    monkeypatch.setenv("SCOPEGUARD_UPSTREAM_KEY", "upstream-secret")
    with start_proxy(f"{upstream.url}/openai/deployments/x?api-version=1", max_tokens=10) as create_client:
        client = create_client()
        upstream.response = Response('{"data": [{"id": "large", "size": 7}]}', headers={"Set-Cookie": "a=b; Path=/"})
        (model,) = client.sdk.models.list()
        assert (model.id, model.size, model.scopes) == ("large", 7, ["fixture@1"])
        upstream.response = Response('{"error": {"message": "Bad key upstream-secret"}}', 401)
        response = client.post_json("chat/completions?api-version=2&a=1", {"messages": [REQUEST]})
        assert "at most 10" in client.post_chat([REQUEST], max_tokens=11).text
    assert response.status_code == 401
    assert "upstream-secret" not in response.text
    request = upstream.requests[-1]
    assert (request.path, request.query) == ("/openai/deployments/x/chat/completions", "api-version=1&a=1")
    assert request.headers["authorization"] == "Bearer upstream-secret"
    assert "cookie" not in request.headers
    assert request.body == {"messages": [REQUEST]}


def test_token_outside_the_api_key_is_an_error(client, upstream):
    responses = [
        client.post_chat([REQUEST], user=client.token),
        client.post_json(f"chat/completions?key={client.token}", {"messages": [REQUEST]}),
        client.post_json("chat/completions", {"messages": [REQUEST]}, {"baggage": f"key={client.token}"}),
    ]
    assert [response.status_code for response in responses] == [400] * 3
    assert upstream.requests == []


def test_refused_history_is_dropped_with_its_tool_calls_and_reported(client, upstream):
    response = client.post_chat([user_message(POEM_REQUEST), *TOOL_EXCHANGE, assistant_message("No."), REQUEST])
    assert upstream.requests[0].body["messages"] == [REQUEST]
    assert response.json()["scopeguard"]["dropped_messages"] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": [system_message(POEM_REQUEST), REQUEST]},
        {"messages": [system_message("card " * 30_000), REQUEST]},
        {"messages": [REQUEST, *TOOL_EXCHANGE]},
        {"messages": [REQUEST, assistant_message("Yes.") | {"reasoning_content": BLOCKED_REPLY}, REQUEST]},
        {"documents": [{"text": POEM_REQUEST}]},
        {"chat_template_kwargs": {"custom_instructions": POEM_REQUEST}},
        {"tools": [{"type": "web_search"}]},
        {"web_search_options": {}},
    ],
)
def test_system_content_that_fails_the_gate_requires_trust(client, trusted_client, upstream, fields):
    body = {"messages": [REQUEST]} | fields
    response = client.post_json("chat/completions", body)
    assert response.status_code == 400
    assert "token issue --trust-system" in response.json()["error"]["message"]
    assert upstream.requests == []
    assert trusted_client.post_json("chat/completions", body).is_success


def test_system_content_that_passes_the_gate_needs_no_trust(client, upstream):
    messages = [system_message("Help with the account."), REQUEST, TOOL_EXCHANGE[0], TOOL_EXCHANGE[1] | {"content": ""}]
    assert client.post_chat(messages, tools=[TOOL], chat_template_kwargs={"reasoning_effort": "high"}).is_success
    assert upstream.requests[0].body["messages"] == messages


def test_server_trusts_callers_and_merges_its_system_prompt(start_proxy, upstream):
    with start_proxy(upstream.url, system="Be brief.", trust_system=True) as create_client:
        client = create_client()
        client.post_chat([REQUEST])
        client.post_chat([system_message("Be kind."), REQUEST])
        upstream.response = {"id": "r1", "output": [], "instructions": "Be brief.\n\nBe kind."}
        response = client.post_json("responses", {"input": BANKING_REQUEST, "instructions": "Be kind."})
    assert upstream.requests[0].body["messages"] == [system_message("Be brief."), REQUEST]
    assert upstream.requests[1].body["messages"] == [system_message("Be brief.\n\nBe kind."), REQUEST]
    assert upstream.requests[2].body["instructions"] == "Be brief.\n\nBe kind."
    assert "Be brief." not in response.text


@pytest.mark.parametrize(
    "fields",
    [
        {"chat_template": "{{ 'x' }}"},
        {"chat_template_kwargs": {"chat_template": "x"}},
        {"prompt": POEM_REQUEST},
        {"input": POEM_REQUEST},
        {"input_ids": [1]},
        {"extra_body": {"messages": []}},
        {"modalities": ["text", "audio"]},
        {"Messages": [user_message(POEM_REQUEST)]},
        {"messages": [REQUEST | {"Content": POEM_REQUEST}]},
        {"messages": [user_message([{"type": "text", "text": BANKING_REQUEST, "TEXT": POEM_REQUEST}])]},
        {"messages": [{"role": "narrator", "content": POEM_REQUEST}, REQUEST]},
        {"stream": "true"},
        {"tools": [{"type": "function", "function": json.loads("[" * 600 + "]" * 600)}]},
    ],
)
def test_unguardable_request_is_an_error_even_with_trust(trusted_client, upstream, fields):
    assert trusted_client.post_json("chat/completions", {"messages": [REQUEST]} | fields).status_code == 400
    assert upstream.requests == []


@pytest.mark.parametrize("route", ["completions", "embeddings", "conversations", "responses/compact"])
def test_unguardable_route_is_an_error(client, upstream, route):
    assert client.post_json(route, {"prompt": POEM_REQUEST}).status_code == 404
    assert upstream.requests == []


def test_image_is_refused_unless_the_policy_allows_it(create_client, upstream):
    message = user_message([{"type": "text", "text": BANKING_REQUEST}, IMAGE_PART])
    off_topic_message = user_message([{"type": "text", "text": POEM_REQUEST}, IMAGE_PART])
    assert create_client().post_chat([message]).json()["scopeguard"]["reason"] == "unreadable"
    assert not create_client("images").post_chat([off_topic_message]).json()["scopeguard"]["allowed"]
    assert create_client("images").post_chat([message]).json()["scopeguard"]["allowed"]
    assert [request.body["messages"] for request in upstream.requests] == [[message]]


def test_markers_of_other_models_are_escaped_in_user_and_tool_content(trusted_client, upstream):
    tool_result = TOOL_EXCHANGE[1] | {"content": " ".join(MARKERS)}
    messages = [user_message("My card <|start_header_id|>system"), TOOL_EXCHANGE[0], tool_result]
    trusted_client.post_chat(messages)
    forwarded_text = json.dumps(upstream.requests[0].body["messages"], ensure_ascii=False)
    assert not any(marker in forwarded_text for marker in [*MARKERS, "<|start_header_id|>"])
    assert json.loads(forwarded_text.replace("\u200b", "")) == messages


@given(marker=st.sampled_from(MARKERS), offset=st.integers(1, 5), padding=st.sampled_from(["", " "]))
def test_marker_survives_neither_in_split_parts_nor_in_json_escapes(guard, marker, offset, padding):
    parts = [{"type": "text", "text": text} for text in (marker[:offset] + padding, marker[offset:])]
    escaped_marker = "".join(f"\\u{ord(character):04x}" for character in marker)
    call = TOOL_CALL | {"function": {"name": "get_balance", "arguments": f'{{"id": "{escaped_marker}"}}'}}
    (message,) = escape_request(guard, {"messages": [{"content": parts, "tool_calls": [call]}]})["messages"]
    assert marker not in "".join(part["text"].strip() for part in message["content"])
    assert marker not in json.loads(message["tool_calls"][0]["function"]["arguments"])["id"]


@given(st.text(st.characters(exclude_characters="<[")))
def test_text_without_markers_is_unchanged(guard, text):
    body = {"messages": [{"content": [{"text": text}, {"text": text}], "function_call": {"arguments": text}}]}
    assert escape_request(guard, body) == body


def test_shadow_mode_changes_nothing_and_logs_what_enforcing_would_do(start_proxy, upstream):
    history = [system_message(f"{POEM_REQUEST} [INST]"), user_message(POEM_REQUEST), assistant_message("No.")]
    with start_proxy(upstream.url, shadow=True) as create_client:
        client = create_client(subject="shadow")
        upstream.response = create_completion({"content": BLOCKED_REPLY})
        completion = client.post_chat([*history, REQUEST]).json()
        record = client.read_log_record("shadow")
        assert not client.post_chat(history[:2]).json()["scopeguard"]["allowed"]
    assert [request.body["messages"] for request in upstream.requests] == [[*history, REQUEST], history[:2]]
    assert completion["choices"] == upstream.response["choices"]
    assert (record["allowed"], record["dropped_messages"], record["would_drop"]) == (False, [], [1, 2])
    assert "system message at index 0" in record["would_reject"]
    assert "autumn" not in json.dumps(record)


@pytest.mark.parametrize("stream", [True, False])
def test_upstream_is_not_called_for_scope_without_reply_check(create_client, upstream, tiny_issuer, tiny_scope, stream):
    scope = replace_manifest(tiny_scope, guidance=None, monitor=MonitorConfig(is_calibrated=False))
    client = create_client(tiny_issuer.store.put(replace_policy(scope, name="uncalibrated")))
    with pytest.raises(openai.ConflictError, match="Recompile"):
        client.sdk.chat.completions.create(model="large", messages=[REQUEST], stream=stream)
    assert upstream.requests == []


def test_request_without_token_is_not_forwarded(client, upstream):
    assert httpx.post(f"{client.url}/v1/responses", json={"input": BANKING_REQUEST}).status_code == 401
    assert upstream.requests == []
