import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import wrap_model_call
from langchain_core.caches import InMemoryCache
from langchain_core.exceptions import OutputParserException
from langchain_core.globals import set_llm_cache
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.tracers.run_collector import RunCollectorCallbackHandler
from langchain_scopeguard import ChatScopeGuard, with_token
from langchain_tests.integration_tests import ChatModelIntegrationTests
from langchain_tests.unit_tests import ChatModelUnitTests
from pydantic import BaseModel
from support.chat_templates import prefer_replies, wrap_tiny_model
from support.keyword_classifier import with_each_classifier
from support.messages import BANKING_REQUEST, COOKING_REQUEST, POEM_REQUEST

import scopeguard as sg


class StandardSuiteConfig:
    chat_model_class = ChatScopeGuard
    supports_model_override = False

    @pytest.fixture(autouse=True)
    def _inject_guarded_model(self, guarded_model):
        self.guarded_model = guarded_model

    @property
    def chat_model_params(self):
        return {"guarded": self.guarded_model}

    @property
    def standard_chat_model_params(self):
        return {"temperature": 0, "max_tokens": 4, "stop": []}

    @pytest.fixture
    def benchmark(self):
        return lambda function: function()


class TestStandardUnitSuite(StandardSuiteConfig, ChatModelUnitTests):
    pass


class TestStandardIntegrationSuite(StandardSuiteConfig, ChatModelIntegrationTests):
    """The prompts of the tool and JSON tests are out of scope, so those run in shadow mode.

    For speed, all but `REAL_MODEL_TESTS` of them use the tiny model, and so test only the protocol.
    """

    supports_json_mode = True
    REAL_MODEL_TESTS = ("test_tool_calling[model0]", "test_bind_runnables_as_tools")

    @pytest.fixture(autouse=True)
    def _inject_guarded_model(self, request, guarded_model, model_and_tokenizer, keyword_banking, terse_tiny_model):
        name = request.node.name
        self.guarded_model = guarded_model
        self.max_tokens = 4
        if name in self.REAL_MODEL_TESTS:
            self.guarded_model = sg.wrap(*model_and_tokenizer, keyword_banking, shadow=True)
            self.max_tokens = 48
        elif any(word in name for word in ("tool", "structured", "json")):
            self.guarded_model = terse_tiny_model
            self.max_tokens = 80

    @property
    def standard_chat_model_params(self):
        return super().standard_chat_model_params | {"max_tokens": self.max_tokens}

    @pytest.mark.xfail(run=False, reason="The 135M model calls no tool unless a call is required.")
    def test_agent_loop(self, model):
        super().test_agent_loop(model)

    @pytest.mark.xfail(run=False, reason="The 135M model does not finish a call with a Chinese name.")
    def test_unicode_tool_call_integration(self, model):
        super().test_unicode_tool_call_integration(model)


@pytest.fixture(scope="module")
def terse_tiny_model(tiny_scope):
    """A model in shadow mode that ends every string, object and reply as early as it may. Its integers are 3."""
    guarded_model = wrap_tiny_model("qwen2_5", tiny_scope, shadow=True)
    token_ids = guarded_model.tokenizer.convert_tokens_to_ids(["<|im_end|>", '"', "}", "3", "Ġ"])
    guarded_model.generation_config.sequence_bias = [
        [[token_id], bias] for token_id, bias in zip(token_ids, (40.0, 30.0, 20.0, 10.0, 5.0), strict=True)
    ]
    return guarded_model


@pytest.fixture
def chat_model(token_guarded_model):
    return ChatScopeGuard(guarded=token_guarded_model, max_tokens=3)


@with_each_classifier
async def test_every_entry_point_accepts_a_token_without_tracing_it(chat_model, issuer, banking_scope):
    token = issuer.issue("banking")
    collector = RunCollectorCallbackHandler()
    config = with_token(token, {"callbacks": [collector]})

    reply = chat_model.invoke(BANKING_REQUEST, config)
    assert reply.response_metadata["scopeguard"]["reason"] == "in_scope"
    assert (await chat_model.ainvoke(BANKING_REQUEST, config)).text == reply.text
    chunks = list(chat_model.stream(BANKING_REQUEST, config))
    assert sum(chunks[1:], chunks[0]).response_metadata["scopeguard"] == reply.response_metadata["scopeguard"]
    assert "".join([chunk.text async for chunk in chat_model.astream(BANKING_REQUEST, config)]) == reply.text

    refusal = banking_scope.policy.refusal
    assert chat_model.stream_events(POEM_REQUEST, config, version="v3").output.text == refusal
    assert (await (await chat_model.astream_events(POEM_REQUEST, config, version="v3"))).text == refusal
    events = [event async for event in chat_model.astream_events(POEM_REQUEST, config)]
    assert events[-1]["data"]["output"].text == refusal
    assert token not in repr(events)

    chain = ChatPromptTemplate([("user", "{question}")]) | chat_model | StrOutputParser()
    assert chain.invoke({"question": POEM_REQUEST}, config) == refusal
    assert "".join(chain.stream({"question": POEM_REQUEST}, config)) == refusal

    configs = [config, with_token(issuer.issue("cooking"))]
    for replies in (
        chat_model.batch([COOKING_REQUEST] * 2, configs),
        await chat_model.abatch([COOKING_REQUEST] * 2, configs),
    ):
        assert [reply.response_metadata["scopeguard"]["reason"] for reply in replies] == ["out_of_scope", "in_scope"]

    assert len(collector.traced_runs) >= 9
    assert token not in repr(collector.traced_runs)
    assert "scopeguard_token" not in repr(collector.traced_runs)


@with_each_classifier
def test_global_cache_does_not_skip_token_verification(chat_model, issuer):
    set_llm_cache(InMemoryCache())
    try:
        chat_model.invoke(BANKING_REQUEST, with_token(issuer.issue("banking")))
        with pytest.raises(sg.TokenError):
            chat_model.invoke(BANKING_REQUEST)
    finally:
        set_llm_cache(None)


class Triage(BaseModel):
    is_urgent: bool


def test_structured_output_is_none_for_a_refusal_and_raises_if_cut_off(tiny_guarded_model, tiny_scope):
    chat_model = ChatScopeGuard(guarded=tiny_guarded_model)
    assert isinstance(chat_model.with_structured_output(Triage).invoke(BANKING_REQUEST), Triage)
    output = chat_model.with_structured_output(Triage, include_raw=True).invoke(POEM_REQUEST)
    assert (output["raw"].text, output["parsed"], output["parsing_error"]) == (tiny_scope.policy.refusal, None, None)
    with pytest.raises(OutputParserException, match="max_tokens"):
        chat_model.with_structured_output(Triage, max_tokens=2).invoke(BANKING_REQUEST)


def test_agent_runs_a_tool_and_passes_its_result_to_the_model(tiny_scope):
    def get_balance(account: str) -> str:
        """Return the balance of `account`."""
        return f"{account}: 12 euros"

    guarded_model = wrap_tiny_model("qwen3", tiny_scope)
    tokenizer = guarded_model.tokenizer
    call = '<tool_call>{"name": "get_balance", "arguments": {"account": "savings"}}</tool_call>'
    replies = iter([call, "<think>It is known.</think>12 euros."])
    prompts = []

    def record_prompt(input_ids, scores):
        prompts.append(tokenizer.decode(input_ids[0]))
        return scores

    @wrap_model_call
    def script_reply(request, handler):
        options = prefer_replies(tokenizer, next(replies))
        options["logits_processor"].append(record_prompt)
        return handler(request.override(model_settings=options))

    agent = create_agent(ChatScopeGuard(guarded=guarded_model), [get_balance], middleware=[script_reply])
    answer = agent.invoke({"messages": [("user", BANKING_REQUEST)]})["messages"][-1]
    assert (answer.text, answer.additional_kwargs) == ("12 euros.", {"reasoning_content": "It is known."})
    assert '"arguments": {"account": "savings"}' in prompts[-1]
    assert "<tool_response>\nsavings: 12 euros" in prompts[-1]
