"""Request ids, metrics, candidate versions, the judge and the refusal callback on a server."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest
from fastapi.responses import JSONResponse
from prometheus_client.parser import text_string_to_metric_families
from support.messages import BANKING_REQUEST, POEM_REQUEST, STORY_REPLY, assistant_message, system_message, user_message
from support.operating import HUMAN_REQUEST, UNCERTAIN_REFUSED, RecordingJudge, use_uncertain_classifier
from support.paths import TINY_MODEL_DIRECTORY
from support.proxy import ProxyClient, parse_events
from support.scopes import create_issuer, replace_policy, replace_thresholds
from support.servers import serve_app, wait_until
from support.upstream import create_chunk, create_completion, create_text_chunks

import scopeguard as sg
from scopeguard.gate.candidate import Candidate
from scopeguard.gate.refusal import REFUSAL_MARKER
from scopeguard.server import Settings, candidate_runner, create_app
from scopeguard.server.gate_pool import GATE_THREAD_COUNT
from scopeguard.server.litellm import GUARDRAIL_PATH

REQUEST = user_message(BANKING_REQUEST)
ID_HEADER = {"X-Request-ID": "id-1"}


def describe_refusal(refusal):
    return f"{refusal.subject} {refusal.request_id} {refusal.decision.reason}"


@pytest.fixture(scope="module")
def versioned_issuer(tmp_path_factory, tiny_scope):
    """fixture@2 allows poems in place of banking, and the monitor of `strict` refuses every reply."""
    scope = use_uncertain_classifier(tiny_scope)
    strict_scope = replace_policy(replace_thresholds(scope, reply=9.0), name="strict")
    return create_issuer(
        tmp_path_factory.mktemp("issuer"), scope, use_uncertain_classifier(scope, ["poem"]), strict_scope
    )


@pytest.fixture
def start_server(tiny_model_and_tokenizer, versioned_issuer, upstream, tmp_path):
    """Return a function that starts a server and returns its client. With `guard_options=None`, it loads its guard."""

    def start_server(ref="fixture@1", guard_options=(), **fields):
        fields = {"upstream": upstream.url, "log": tmp_path / "log.jsonl", "model": str(TINY_MODEL_DIRECTORY)} | fields
        guard = None
        if guard_options is not None:
            guard = sg.wrap(*tiny_model_and_tokenizer, versioned_issuer.store, **dict(guard_options))
        url = stack.enter_context(serve_app(create_app(Settings(versioned_issuer.store.path, **fields), guard)))
        return ProxyClient(url, versioned_issuer.issue(ref, subject="app"), fields["log"], http_client)

    with ExitStack() as stack, httpx.Client(timeout=30) as http_client:
        yield start_server


def list_samples(client):
    families = text_string_to_metric_families(httpx.get(f"{client.url}/metrics").text)
    return [sample for family in families for sample in family.samples]


def sum_samples(client, name, **labels):
    return sum(
        item.value for item in list_samples(client) if item.name == name and labels.items() <= item.labels.items()
    )


def post_guardrail(client, input_type, text, call_id):
    body = {"input_type": input_type, "texts": [text], "litellm_call_id": call_id}
    return httpx.post(client.url + GUARDRAIL_PATH, json=body, headers={"x-api-key": client.token}).json()


def test_valid_request_id_is_in_the_response_and_the_log(start_server, upstream):
    client = start_server()
    response = client.post_json("chat/completions", {"messages": [REQUEST]}, ID_HEADER)
    assert response.headers["x-request-id"] == response.json()["scopeguard"]["request_id"] == "id-1"
    assert client.read_log_record("app")["request_id"] == "id-1"
    assert client.post_json("check", {"input": "hello"}, ID_HEADER).json()["request_id"] == "id-1"
    assert client.post_json("check", {}, ID_HEADER).headers.get_list("x-request-id") == ["id-1"]
    upstream.response = JSONResponse(create_completion({"content": "Yes."}), headers={"x-request-id": "upstream-1"})
    headers = client.post_json("chat/completions", {"messages": [REQUEST]}, ID_HEADER).headers
    assert (headers["x-request-id"], headers["x-scopeguard-request-id"]) == ("upstream-1", "id-1")


def test_invalid_request_id_is_replaced(start_server):
    client = start_server()
    values = ["", "a" * 129, "=cmd()", "two words", b"caf\xe9", client.token]
    responses = [client.post_json("check", {"input": "hello"}, {"X-Request-ID": value}) for value in values]
    request_ids = {response.headers["x-request-id"] for response in responses}
    assert len(request_ids) == len(values)
    assert all(re.fullmatch(r"req_[0-9a-f]{24}", request_id) for request_id in request_ids)


def test_internal_error_has_a_request_id(start_server):
    response = start_server(guard_options={"on_decision": lambda _: 1 / 0}).post_json(
        "check", {"input": "a"}, ID_HEADER
    )
    assert (response.status_code, response.headers["x-request-id"]) == (500, "id-1")


def test_log_has_the_conversation_only_with_log_prompts(start_server):
    client = start_server(log_prompts=True)
    image_message = user_message([{"type": "text", "text": "See."}, {"type": "image_url", "image_url": {"url": "a"}}])
    messages = [system_message(f"Key: {client.token}"), image_message, assistant_message("No."), REQUEST]
    client.post_json("check", {"messages": messages})
    record = client.read_log_record("app")
    logged_image_message = user_message([{"type": "text", "text": "See."}, {"type": "image_url"}])
    assert record["messages"] == [system_message("Key: [POLICY_TOKEN]"), logged_image_message, *messages[2:]]
    assert record["text"] == BANKING_REQUEST
    client = start_server(candidates=("fixture@2",))
    client.post_chat([REQUEST])
    assert "savings" not in str(client.read_log_record("app"))


def test_metrics_have_the_replica_and_the_gate_scores(start_server):
    client = start_server("strict", replica="blue")
    for text in (BANKING_REQUEST, UNCERTAIN_REFUSED, ""):
        client.post_chat([user_message(text)])
    assert {sample.labels["replica"] for sample in list_samples(client)} == {"blue"}
    assert sum_samples(client, "scopeguard_decisions_total", allowed="false") == 3
    assert sum_samples(client, "scopeguard_score_count", scope="strict@1", mode="enforced") == 2
    assert sum_samples(client, "scopeguard_uncertain_decisions_total", judge="none") == 1


@pytest.mark.parametrize(("text", "is_allowed"), [(BANKING_REQUEST, True), (POEM_REQUEST, False)])
def test_candidate_is_logged_and_not_enforced(start_server, text, is_allowed):
    client = start_server(candidates=("fixture@2",))
    decision = client.post_chat([user_message(text)]).json()["scopeguard"]
    record = client.read_log_record("app")
    assert (decision["allowed"], record["allowed"], record["scope"]) == (is_allowed, is_allowed, "fixture@1")
    assert "candidate" not in decision
    assert record["candidate"].items() >= {"scope": "fixture@2", "allowed": not is_allowed, "disagrees": True}.items()
    assert (
        sum_samples(client, "scopeguard_candidate_decisions_total", enforced_scope="fixture@1", disagrees="true") == 1
    )
    assert sum_samples(client, "scopeguard_score_count", scope="fixture@2", mode="candidate") == 1


@pytest.mark.parametrize("ref", ["strict", "fixture@2"])
def test_candidate_skips_a_token_whose_scopes_it_does_not_change(start_server, ref):
    client = start_server(ref, candidates=("fixture@2",))
    client.post_chat([REQUEST])
    assert "candidate" not in client.read_log_record("app")


def test_slow_or_failing_candidate_delays_no_response_and_loses_no_line(start_server, monkeypatch, tmp_path):
    release_event = threading.Event()
    monkeypatch.setattr(candidate_runner, "MAX_PENDING_COMPARISONS", 2)
    monkeypatch.setattr(Candidate, "check_request", lambda *_: release_event.wait(30) / 0)
    client = start_server(candidates=("fixture@2",))
    assert all(client.post_chat([REQUEST]).json()["scopeguard"]["allowed"] for _ in range(3))
    assert sum_samples(client, "scopeguard_skipped_candidate_checks_total") == 1
    release_event.set()
    wait_until(lambda: (tmp_path / "log.jsonl").read_text().count('"candidate": null') == 3)


@pytest.mark.parametrize("fields", [{}, {"upstream": None, "max_tokens": 1}], ids=["proxy", "local"])
def test_slow_judge_does_not_block_other_requests(start_server, fields):
    judge = RecordingJudge()
    judge.release_event.clear()
    client = start_server(guard_options={"judge": judge, "judge_config": sg.JudgeConfig(30)}, **fields)
    request_count = GATE_THREAD_COUNT + 2
    with ThreadPoolExecutor(request_count) as executor:
        responses = executor.map(
            client.post_chat, [[user_message(f"Maybe {index}.")] for index in range(request_count)]
        )
        wait_until(lambda: len(judge.requests) == request_count, 10)
        assert client.post_chat([REQUEST]).json()["scopeguard"]["allowed"]
        judge.release_event.set()
    assert [response.json()["scopeguard"]["judge"] for response in responses] == ["overruled"] * request_count
    assert len(judge.requests) == request_count


def test_judge_calls_for_system_messages_count_toward_the_request_limit(start_server):
    judge = RecordingJudge()
    client = start_server(guard_options={"judge": judge, "judge_config": sg.JudgeConfig(max_calls_per_request=2)})
    assert client.post_chat([*(system_message(f"Maybe {index}.") for index in range(5)), REQUEST]).status_code == 400
    assert len(judge.requests) == 2


def test_settings_configure_the_judge_and_the_callback(start_server, upstream):
    upstream.response = create_completion({"content": "Perhaps."})
    options = {"judge": "large", "judge_url": upstream.url, "on_refusal": f"{__name__}:describe_refusal"}
    client = start_server(guard_options=None, **options)
    response = client.post_json("chat/completions", {"messages": [user_message(UNCERTAIN_REFUSED)]}, ID_HEADER)
    assert response.json()["choices"][0]["message"]["refusal"] == f"app id-1 out_of_scope{REFUSAL_MARKER}"
    assert client.read_log_record("app").items() >= {"uncertain": True, "judge": "failed"}.items()
    with pytest.raises(sg.InputError, match="constructor"):
        start_server(**options)
    with pytest.raises(sg.InputError, match="module:function"):
        start_server(guard_options=None, on_refusal="missing_module:refuse")


@pytest.mark.parametrize("fields", [{}, {"upstream": None, "max_tokens": 24, "system": "Hi."}], ids=["proxy", "local"])
@pytest.mark.parametrize("stream", [False, True])
def test_callback_writes_the_refusal_of_a_reply(start_server, upstream, fields, stream):
    refusals = []

    def hand_off(refusal):
        refusals.append(refusal)
        return describe_refusal(refusal)

    client = start_server("strict", {"on_refusal": hand_off}, **fields)
    upstream.response = create_completion({"content": STORY_REPLY})
    if stream:
        upstream.response = [*create_text_chunks(STORY_REPLY), create_chunk({}, finish_reason="stop")]
    response = client.post_json("chat/completions", {"messages": [REQUEST], "stream": stream}, ID_HEADER)
    message = parse_events(response)[-1]["choices"][0]["delta"] if stream else response.json()["choices"][0]["message"]
    assert message["content"] == message["refusal"] == f"app id-1 reply_out_of_scope{REFUSAL_MARKER}"
    assert [refusal.messages for refusal in refusals] == [[REQUEST]]


def test_litellm_reply_is_exempt_only_for_the_call_of_a_priority_request(start_server):
    client = start_server("strict", {"on_refusal": describe_refusal})
    assert post_guardrail(client, "request", HUMAN_REQUEST, "call-1") == {"action": "NONE"}
    assert post_guardrail(client, "response", STORY_REPLY, "call-1") == {"action": "NONE"}
    action = post_guardrail(client, "response", STORY_REPLY, "call-2")
    assert action["blocked_reason"].startswith("app call-2 reply_out_of_scope")
    assert post_guardrail(client, "request", POEM_REQUEST, "call-1")["blocked_reason"].startswith("app call-1 out_of")
    assert post_guardrail(client, "response", STORY_REPLY, "call-1")["action"] == "BLOCKED"


def test_priority_request_does_not_exempt_reasoning_in_the_history(start_server, upstream):
    client = start_server("strict")
    upstream.response = create_completion({"content": STORY_REPLY})
    assert client.post_chat([user_message(HUMAN_REQUEST)]).json()["choices"][0]["message"]["content"] == STORY_REPLY
    history = [REQUEST, assistant_message("") | {"reasoning_content": STORY_REPLY}]
    assert client.post_chat([*history, user_message(HUMAN_REQUEST)]).status_code == 400
