"""The guardrail endpoint, called by LiteLLM's own client and message handler."""

import os
import re

import pytest
from ruamel.yaml import YAML
from support.messages import (
    BANKING_REPLY,
    BANKING_REQUEST,
    POEM_REQUEST,
    assistant_message,
    system_message,
    user_message,
)
from support.paths import REPOSITORY_ROOT
from support.upstream import BLOCKED_REPLY, TOOL, TOOL_EXCHANGE

REQUEST = user_message(BANKING_REQUEST)


@pytest.fixture(scope="module")
def litellm():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setitem(os.environ, "LITELLM_LOCAL_MODEL_COST_MAP", "True")  # else the import downloads it
        import litellm

        yield litellm


@pytest.fixture
def handler(litellm):
    from litellm.llms.openai.chat.guardrail_translation.handler import OpenAIChatCompletionsHandler

    return OpenAIChatCompletionsHandler()


@pytest.fixture
def create_guardrail(litellm):
    """Return a function that creates the guardrail of the documented configuration, for the server of a client."""
    from litellm.proxy.guardrails.guardrail_hooks.generic_guardrail_api import initialize_guardrail
    from litellm.types.guardrails import LitellmParams

    page = (REPOSITORY_ROOT / "docs/proxy.md").read_text()
    (config,) = YAML(typ="safe").load(re.search(r"```yaml\n(guardrails:.*?)```", page, re.DOTALL)[1])["guardrails"]

    def create_guardrail(client):
        params = LitellmParams(**config["litellm_params"] | {"api_base": client.url, "api_key": client.token})
        return initialize_guardrail(params, config)

    return create_guardrail


async def test_request_passes_without_refused_history(handler, create_guardrail, trusted_client):
    guardrail = create_guardrail(trusted_client)
    messages = [system_message("Be kind."), REQUEST, *TOOL_EXCHANGE]
    history = [user_message(POEM_REQUEST), assistant_message("No.")]
    for sent_messages in (messages, [messages[0], *history, *messages[1:]]):
        data = await handler.process_input_messages({"messages": list(sent_messages), "tools": [TOOL]}, guardrail)
        assert (data["messages"], data["tools"]) == (messages, [TOOL])


async def test_request_is_blocked_with_its_reason(litellm, handler, create_guardrail, client, tiny_scope):
    guardrail = create_guardrail(client)
    with pytest.raises(litellm.exceptions.GuardrailRaisedException, match=re.escape(tiny_scope.policy.refusal)):
        await handler.process_input_messages({"messages": [user_message(POEM_REQUEST)]}, guardrail)
    with pytest.raises(litellm.exceptions.GuardrailRaisedException, match="--trust-system"):
        await handler.process_input_messages({"messages": [system_message(POEM_REQUEST), REQUEST]}, guardrail)
    with pytest.raises(litellm.exceptions.GuardrailRaisedException):
        await guardrail.apply_guardrail({"texts": [BANKING_REQUEST, POEM_REQUEST]}, {}, "request")
    client.token = "invalid"
    with pytest.raises(Exception, match="401"):
        await handler.process_input_messages({"messages": [REQUEST]}, create_guardrail(client))


async def test_each_choice_of_a_response_is_checked(litellm, handler, create_guardrail, client):
    guardrail = create_guardrail(client)
    assert guardrail.streaming_buffer_until_moderated
    choices = [{"message": assistant_message(text)} for text in (BANKING_REPLY, BLOCKED_REPLY)]
    response = await handler.process_output_response(litellm.ModelResponse(choices=choices[:1]), guardrail)
    assert response.choices[0].message.content == BANKING_REPLY
    with pytest.raises(litellm.exceptions.GuardrailRaisedException):
        await handler.process_output_response(litellm.ModelResponse(choices=choices), guardrail)


async def test_shadow_mode_blocks_and_changes_nothing(handler, create_guardrail, start_proxy, upstream):
    messages = [user_message(POEM_REQUEST), assistant_message("No."), user_message(POEM_REQUEST)]
    with start_proxy(upstream.url, shadow=True) as create_client:
        client = create_client(subject="shadow")
        data = await handler.process_input_messages({"messages": list(messages)}, create_guardrail(client))
        record = client.read_log_record("shadow")
    assert data["messages"] == messages
    assert (record["route"], record["allowed"], record["would_drop"]) == ("litellm", False, [0, 1])
