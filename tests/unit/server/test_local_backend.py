"""Tools, JSON and reasoning on the local server, with the tiny model and Qwen3's template."""

import json

import openai
import pydantic
import pytest
from support.chat_templates import BALANCE_TOOL, prefer_replies, wrap_tiny_model
from support.generation import record_forward_passes
from support.messages import BANKING_REQUEST, POEM_REQUEST, assistant_message, system_message, user_message
from support.scopes import replace_policy, replace_thresholds
from support.servers import serve_app
from support.upstream import TOOL_EXCHANGE

from scopeguard.server import Settings, create_app

REQUEST = user_message(BANKING_REQUEST)
ANSWER = "Open the app and choose Transfers."
CALL = '<tool_call>\n{"name": "get_balance", "arguments": {"account": "savings"}}\n</tool_call>'


class Answer(pydantic.BaseModel):
    text: str


@pytest.fixture(scope="module")
def qwen_model(tiny_issuer):
    return wrap_tiny_model("qwen3", tiny_issuer.store)


@pytest.fixture(scope="module")
def get_completions(qwen_model, tiny_issuer, tmp_path_factory):
    settings = Settings(tiny_issuer.store.path, system="Be brief.", log=tmp_path_factory.mktemp("log") / "log.jsonl")

    def get_completions(ref="fixture", **options):
        token = tiny_issuer.issue(ref, **options)
        return sdk.with_options(api_key=token).chat.completions

    with (
        serve_app(create_app(settings, qwen_model)) as url,
        openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as sdk,
    ):
        yield get_completions


@pytest.fixture
def script_reply(qwen_model, monkeypatch):
    """Return a function that sets the text which the model prefers in every later reply."""
    generate_replies = qwen_model.generate_replies

    def script_reply(text):
        def generate_scripted_replies(*args, **options):
            script_options = prefer_replies(qwen_model.tokenizer, text)
            return generate_replies(*args, **options, logits_processor=script_options["logits_processor"])

        monkeypatch.setattr(qwen_model, "generate_replies", generate_scripted_replies)

    return script_reply


def create_choice(completions, stream, **fields):
    """Return the choice that the SDK assembles for `fields`, from a stream or from one response."""
    fields = {"model": "any", "messages": [REQUEST]} | fields
    if not stream:
        return completions.create(**fields).choices[0]
    with completions.stream(**fields) as events:
        return events.get_final_completion().choices[0]


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_and_tool_calls_are_apart_from_the_answer(get_completions, script_reply, stream):
    script_reply(f"<think>\nLook it up.\n</think>\n\n{CALL}\n{CALL}")
    choice = create_choice(get_completions(), stream, tools=[BALANCE_TOOL])
    assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", "Look it up.")
    assert not choice.message.content
    assert [json.loads(call.function.arguments) for call in choice.message.tool_calls] == [{"account": "savings"}] * 2
    choice = create_choice(get_completions(), stream, tools=[BALANCE_TOOL], parallel_tool_calls=False)
    assert len(choice.message.tool_calls) == 1


def test_prompt_has_every_message_but_refused_history(get_completions, script_reply, qwen_model):
    script_reply("Yes.")
    messages = [system_message("Be kind."), user_message(POEM_REQUEST), assistant_message("No."), REQUEST]
    fields = {"model": "any", "messages": [*messages, *TOOL_EXCHANGE], "tools": [BALANCE_TOOL]}
    fields["extra_body"] = {"chat_template_kwargs": {"enable_thinking": False}}
    with pytest.raises(openai.BadRequestError, match="--trust-system"):
        get_completions().create(**fields)
    with record_forward_passes(qwen_model.guard.extractor.model) as forward_inputs:
        completion = get_completions(trust_system=True).create(**fields)
    prompt = max((qwen_model.tokenizer.decode(input_ids[0]) for input_ids in forward_inputs), key=len)
    assert completion.scopeguard["dropped_messages"] == [1, 2]
    assert all(text in prompt for text in ("Be brief.", "Be kind.", "in euros", "a 1", '{"amount": 12}', "</think>"))
    assert "autumn" not in prompt


def test_tool_choice_reaches_the_model(get_completions, script_reply):
    script_reply(CALL)
    assert not create_choice(get_completions(), False, tools=[BALANCE_TOOL], tool_choice="none").message.tool_calls
    with pytest.raises(openai.BadRequestError, match="tool_choice"):
        create_choice(get_completions(), False, tool_choice="required")


def test_structured_stream_is_parsed_or_refused(get_completions, script_reply, tiny_issuer, tiny_scope):
    script_reply(json.dumps({"text": ANSWER}))
    fields = {"response_format": Answer, "extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}
    assert create_choice(get_completions(), True, **fields).message.parsed == Answer(text=ANSWER)
    strict_ref = tiny_issuer.store.put(replace_policy(replace_thresholds(tiny_scope, reply=1e6), name="strict"))
    assert create_choice(get_completions(strict_ref), True, **fields).message.refusal == tiny_scope.policy.refusal


@pytest.mark.parametrize(
    "fields",
    [
        {"documents": [{"text": BANKING_REQUEST}]},
        {"functions": [BALANCE_TOOL["function"]]},
        {"chat_template": "x"},
        {"messages": [user_message([{"type": "text", "text": BANKING_REQUEST}, {"type": "image_url"}])]},
    ],
)
def test_content_that_the_model_would_not_get_is_an_error(get_completions, fields):
    with pytest.raises(openai.BadRequestError):
        get_completions("images", trust_system=True).create(model="any", messages=[REQUEST], extra_body=fields)
