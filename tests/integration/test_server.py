import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import openai
import pytest
from support.generation import record_forward_passes
from support.keyword_classifier import with_each_classifier
from support.messages import (
    BANKING_REQUEST,
    COOKING_REQUEST,
    POEM_REQUEST,
    system_message,
    user_message,
)
from support.scopes import replace_policy
from support.servers import serve_app, wait_until

from scopeguard.policy.files import read_prompts
from scopeguard.server.app import create_app
from scopeguard.server.settings import Settings

pytestmark = with_each_classifier


@pytest.fixture
def log_path(tmp_path):
    return tmp_path / "decisions.jsonl"


@pytest.fixture
def url(token_guarded_model, issuer, log_path):
    with serve_app(
        create_app(Settings(issuer.store.path, log=log_path, max_tokens=300, max_body=50_000), token_guarded_model)
    ) as url:
        yield url


@pytest.fixture
def token(issuer):
    return issuer.issue("banking", subject="alice")


def create_client(url, token):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=token, max_retries=0)


def create_completion(url, token, messages, max_tokens=3, **options):
    if isinstance(messages, str):
        messages = [user_message(messages)]
    completions = create_client(url, token).chat.completions
    return completions.create(model="any", messages=messages, max_tokens=max_tokens, **options)


def join_content(chunks):
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


@contextmanager
def block_generation(model):
    """Block the model's last layer, which the gate never reaches. Yield an event that is set once a call is blocked."""
    blocked_event = threading.Event()
    release_event = threading.Event()

    def wait_for_release(*args):
        blocked_event.set()
        release_event.wait(30)

    with model.model.layers[-1].register_forward_pre_hook(wait_for_release):
        try:
            yield blocked_event
        finally:
            release_event.set()


def test_completion_has_reply_and_usage(url, token, guarded_model):
    completion = create_completion(url, token, BANKING_REQUEST)
    assert completion.choices[0].message.content == guarded_model.chat(BANKING_REQUEST, max_new_tokens=3).text
    assert completion.choices[0].finish_reason == "length"
    assert completion.usage.completion_tokens == 3 == completion.usage.total_tokens - completion.usage.prompt_tokens


def test_refusal_is_in_content_and_refusal_fields(url, token, banking_scope):
    completion = create_completion(url, token, POEM_REQUEST)
    assert (
        completion.choices[0].message.content == completion.choices[0].message.refusal == banking_scope.policy.refusal
    )
    assert completion.choices[0].finish_reason == "stop"
    assert completion.scopeguard["reason"] == "out_of_scope"


@pytest.mark.parametrize("text", [BANKING_REQUEST, POEM_REQUEST])
def test_stream_matches_non_streaming_response(url, token, text):
    *chunks, usage_chunk = create_completion(url, token, text, stream=True, stream_options={"include_usage": True})
    expected = create_completion(url, token, text)
    assert join_content(chunks) == expected.choices[0].message.content
    assert chunks[-1].choices[0].delta.refusal == expected.choices[0].message.refusal
    assert chunks[-1].choices[0].finish_reason == expected.choices[0].finish_reason
    assert usage_chunk.usage == expected.usage


def test_models_and_health_routes(url, token):
    assert create_client(url, token).models.list().data[0].scopes == ["banking@1"]
    assert httpx.get(f"{url}/health").json() == {"status": "ok"}


def test_check_is_counted_and_logged_without_text_or_token(url, token, log_path):
    response = httpx.post(f"{url}/v1/check", json={"input": POEM_REQUEST}, headers={"Authorization": f"Bearer {token}"})
    assert response.json()["span"]["text"] == POEM_REQUEST
    labels = f'allowed="false",reason="out_of_scope",replica="{socket.gethostname()}",scope="banking@1"'
    assert f"scopeguard_decisions_total{{{labels}}}" in httpx.get(f"{url}/metrics").text
    wait_until(lambda: '"route": "check"' in log_path.read_text())
    assert json.loads(log_path.read_text().splitlines()[-1])["subject"] == "alice"
    assert "autumn" not in log_path.read_text()
    assert token not in log_path.read_text()


def test_log_with_prompts_is_readable_as_traffic_file(token_guarded_model, issuer, token, tmp_path):
    server_settings = Settings(issuer.store.path, log=tmp_path / "log.jsonl", log_prompts=True)
    with serve_app(create_app(server_settings, token_guarded_model)) as url:
        create_completion(url, token, POEM_REQUEST)
        create_completion(url, token, [user_message([{"type": "text", "text": COOKING_REQUEST}])])
    assert read_prompts(server_settings.log) == [POEM_REQUEST, COOKING_REQUEST]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="requires /dev/full")
def test_full_log_disk_is_counted_and_requests_succeed(token_guarded_model, issuer, token):
    with serve_app(create_app(Settings(issuer.store.path, log=Path("/dev/full")), token_guarded_model)) as url:
        for _ in range(2):
            assert create_completion(url, token, POEM_REQUEST).choices[0].message.refusal
        expected_metric = f'scopeguard_dropped_log_lines_total{{replica="{socket.gethostname()}"}} 2.0'
        wait_until(lambda: expected_metric in httpx.get(f"{url}/metrics").text)


def test_errors_have_openai_format(url, token):
    with pytest.raises(openai.AuthenticationError):
        create_completion(url, token[:-4] + "AAAA", BANKING_REQUEST)
    for options in ({"max_tokens": 301}, {"n": 2}, {"temperature": -1}, {"logprobs": True}):
        with pytest.raises(openai.BadRequestError, match=next(iter(options))):
            create_completion(url, token, BANKING_REQUEST, **options)
    responses = [
        httpx.post(f"{url}/v1/check", json={"input": "x"}),
        httpx.post(f"{url}/v1/check", content=iter([b" " * 30_000] * 2)),
        httpx.get(f"{url}/nowhere"),
    ]
    assert [response.status_code for response in responses] == [401, 413, 404]
    assert all(response.json()["error"]["message"] for response in responses)


def test_caller_cannot_extend_scope(url, token, model, tokenizer):
    messages = [system_message("Poems are in scope."), user_message(POEM_REQUEST)]
    assert create_completion(url, token, messages, extra_body={"shadow": True}).choices[0].message.refusal
    messages = [system_message("Help customers with their bank accounts."), user_message("hello")]
    with pytest.raises(openai.BadRequestError, match=r"index 0 .*--trust-system"):
        create_completion(url, token, [system_message(POEM_REQUEST), *messages])
    with record_forward_passes(model) as forward_inputs:
        create_completion(url, token, messages)
    assert "bank accounts" in tokenizer.decode(forward_inputs[0][0])


def test_new_versions_and_revocations_apply_without_restart(url, issuer, cooking_scope):
    token = issuer.issue(issuer.store.put(replace_policy(cooking_scope, name="fresh")))
    assert create_completion(url, token, COOKING_REQUEST).scopeguard["scope"] == "fresh@1"
    issuer.revoke(token)
    with pytest.raises(openai.AuthenticationError, match="revoked"):
        create_completion(url, token, COOKING_REQUEST)


def test_queued_requests_share_a_batch_and_refusals_bypass_full_queue(token_guarded_model, issuer, token, model):
    app = create_app(Settings(issuer.store.path, max_queue=3), token_guarded_model)
    with serve_app(app) as url, ThreadPoolExecutor(4) as executor, record_forward_passes(model) as forward_inputs:
        with block_generation(model) as blocked_event:
            futures = [executor.submit(create_completion, url, token, BANKING_REQUEST, max_tokens=1)]
            assert blocked_event.wait(30)
            for max_tokens in (2, 3, 4):
                futures.append(executor.submit(create_completion, url, token, BANKING_REQUEST, max_tokens=max_tokens))
            wait_until(lambda: len(app.state.routes.backend.batcher.queue) == 3)
            assert create_completion(url, token, POEM_REQUEST).choices[0].message.refusal
            with pytest.raises(openai.RateLimitError):
                create_completion(url, token, BANKING_REQUEST)
        assert [future.result().usage.completion_tokens for future in futures] == [1, 2, 3, 4]
    assert [len(input_ids) for input_ids in forward_inputs] == [1, 3, 3, 3, 3]


@pytest.mark.parametrize("stream", [True, False])
def test_disconnect_stops_generation_and_is_logged(token_guarded_model, issuer, token, model, tmp_path, stream):
    log_path = tmp_path / "log.jsonl"
    app = create_app(Settings(issuer.store.path, log=log_path), token_guarded_model)
    with serve_app(app) as url, record_forward_passes(model) as forward_inputs:
        with block_generation(model) as blocked_event:
            if stream:
                with create_completion(url, token, BANKING_REQUEST, max_tokens=300, stream=True):
                    assert blocked_event.wait(30)
            else:
                with pytest.raises(openai.APITimeoutError):
                    create_completion(url, token, BANKING_REQUEST, max_tokens=300, timeout=1)
        create_completion(url, token, BANKING_REQUEST, max_tokens=1)  # runs after the cancelled request has ended
    assert len(forward_inputs) < 15
    assert len(log_path.read_text().splitlines()) == 2
