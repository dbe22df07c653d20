"""The proxy in front of `transformers serve`, with real clients."""

import os
import subprocess
import sys
from contextlib import suppress

import httpx
import openai
import psutil
import pytest
from langchain_openai import ChatOpenAI
from support.keyword_classifier import BANKING_KEYWORDS, use_keyword_classifier
from support.messages import BANKING_REQUEST, POEM_REQUEST, system_message, user_message
from support.paths import MODEL_NAME
from support.proxy import serve_proxy
from support.scopes import create_issuer, replace_policy, replace_thresholds
from support.servers import find_free_port, wait_until
from support.upstream import TOOL, TOOL_EXCHANGE

MESSAGES = [system_message("Be brief."), user_message(BANKING_REQUEST)]
OPTIONS = {"model": MODEL_NAME, "temperature": 0}


@pytest.fixture(scope="module")
def upstream_url(model_and_tokenizer, tmp_path_factory):
    """Loading `model_and_tokenizer` has put the model in the cache, so the server runs offline."""
    port = find_free_port()
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", MODEL_NAME, "--device", "cpu"]
    command += ["--dtype", "float32", "--host", "127.0.0.1", "--port", str(port)]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    log_path = tmp_path_factory.mktemp("upstream") / "output"
    with log_path.open("wb") as log_file:
        process = subprocess.Popen(command, env=environment, stdout=log_file, stderr=subprocess.STDOUT)

    def is_ready():
        assert process.poll() is None, log_path.read_text()
        with suppress(httpx.TransportError):
            return client.get("/health").is_success

    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}") as client:
            wait_until(is_ready, 240)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        with suppress(psutil.NoSuchProcess):
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def create_client(model_and_tokenizer, golden_scope, upstream_url, tmp_path_factory):
    """A few tokens have no reliable topic, so `lenient` passes every reply, and `strict` none."""
    scope = use_keyword_classifier(golden_scope, BANKING_KEYWORDS)
    thresholds = {"lenient": -1e6, "strict": 1e6}
    scopes = [replace_policy(replace_thresholds(scope, reply=value), name=name) for name, value in thresholds.items()]
    directory = tmp_path_factory.mktemp("proxy")
    issuer = create_issuer(directory, *scopes)
    with serve_proxy(model_and_tokenizer, issuer, upstream_url, directory / "decisions.jsonl") as create_client:
        yield create_client


@pytest.fixture
def client(create_client):
    return create_client("lenient", trust_system=True)


@pytest.fixture(scope="module")
def expected_completion(upstream_url):
    with openai.OpenAI(base_url=upstream_url, api_key="none") as direct_client:
        return direct_client.chat.completions.create(messages=MESSAGES, max_tokens=4, **OPTIONS)


def test_chat_completion_equals_the_upstreams(client, expected_completion):
    completion = client.sdk.chat.completions.create(messages=MESSAGES, max_tokens=4, **OPTIONS)
    assert (completion.choices, completion.usage) == (expected_completion.choices, expected_completion.usage)
    assert completion.scopeguard["allowed"]


def test_streamed_response_equals_the_upstreams(client, expected_completion):
    with client.sdk.responses.stream(input=MESSAGES, max_output_tokens=4, **OPTIONS) as stream:
        response = stream.get_final_response()
    assert response.output_text == expected_completion.choices[0].message.content
    assert response.scopeguard["allowed"]


def test_chat_openai_streams_after_a_tool_result(client):
    chat_model = ChatOpenAI(
        base_url=f"{client.url}/v1", api_key=client.token, max_tokens=3, stream_usage=True, **OPTIONS
    )
    first_chunk, *chunks = chat_model.bind_tools([TOOL]).stream([*MESSAGES, *TOOL_EXCHANGE])
    message = sum(chunks, first_chunk)
    assert message.text
    assert message.usage_metadata["output_tokens"] == 3
    assert message.response_metadata["finish_reason"] == "length"


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_chat_openai_gets_refusals_as_text(create_client, golden_scope, use_responses_api):
    client = create_client("strict")
    chat_model = ChatOpenAI(
        base_url=f"{client.url}/v1", api_key=client.token, max_tokens=2, use_responses_api=use_responses_api, **OPTIONS
    )
    for text in (POEM_REQUEST, BANKING_REQUEST):
        assert chat_model.invoke(text).text == golden_scope.policy.refusal
        assert "".join(chunk.text for chunk in chat_model.stream(text)) == golden_scope.policy.refusal


def test_upstream_error_keeps_its_status_in_a_stream(client):
    with pytest.raises(openai.UnprocessableEntityError, match="vendor_field"):
        client.sdk.chat.completions.create(messages=MESSAGES, stream=True, extra_body={"vendor_field": 1}, **OPTIONS)
