"""Rendering and parsing of prompts with real chat templates."""

import json
from datetime import datetime
from functools import cache
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.chat_templates import BALANCE_TOOL, TOKENS_BY_TEMPLATE, load_tokenizer
from support.messages import assistant_message, system_message, user_message
from transformers.utils import chat_template_utils

import scopeguard as sg
from scopeguard.generation.prompts import DecodedPrompt
from scopeguard.models.chat_template import ChatTemplate
from scopeguard.models.output_spec import parse_output_spec
from scopeguard.models.prompt_renderer import PromptRenderer

with_each_template = pytest.mark.parametrize("name", TOKENS_BY_TEMPLATE)


@cache
def get_template(name):
    return ChatTemplate(load_tokenizer(name))


def render_request(name, messages, tools=None, **template_kwargs):
    template = get_template(name)
    prompt = PromptRenderer(template).render_request(messages, parse_output_spec(tools, None, None), template_kwargs)
    return template.tokenizer.decode(prompt.token_ids)


def decode_prompt(name, messages, tools=None, **template_kwargs):
    template = get_template(name)
    tool_text = template.render_tool_text(tools) if tools else ""
    token_ids = template.encode_prompt(messages, tools=tools, **template_kwargs)
    return DecodedPrompt(token_ids, template, template.tokenizer.pad_token_id, tool_text)


def create_call(call_id, arguments):
    return {"id": call_id, "type": "function", "function": {"name": "get_balance", "arguments": arguments}}


@with_each_template
@pytest.mark.parametrize("call_count", [1, 2])
@pytest.mark.parametrize("preamble", ["", "Looking it up"])
def test_no_message_is_lost(name, call_count, preamble):
    calls = [create_call(f"call_{index}", json.dumps({"account": f"argument{index}"})) for index in range(call_count)]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": f"result of {call['id']}"} for call in calls]
    messages = [system_message("first rule"), system_message("second rule"), user_message("question")]
    messages += [assistant_message(preamble) | {"tool_calls": calls}, *results]
    prompt = render_request(name, messages, [BALANCE_TOOL])
    for text in [message["content"] for message in messages] + [f"argument{call_count - 1}", "It is in euros."]:
        assert text in prompt


@pytest.mark.parametrize("name", ["llama3_2", "qwen3", "gptoss", "gemma4", "mistral_medium_3_5"])
def test_template_with_tool_support_renders_as_it_does_unguarded(name):
    call = create_call("000000001", {"account": "savings"})
    result = {"role": "tool", "tool_call_id": "000000001", "name": "get_balance", "content": "12"}
    messages = [
        system_message("rule"),
        user_message("question"),
        assistant_message("") | {"tool_calls": [call]},
        result,
    ]
    expected_prompt = get_template(name).render_prompt(messages, tools=[BALANCE_TOOL])
    assert render_request(name, messages, [BALANCE_TOOL]) == expected_prompt


def test_result_in_text_form_asks_for_an_answer_only_without_tools():
    messages = [user_message("a"), assistant_message("") | {"tool_calls": [create_call("1", "{}")]}]
    messages.append({"role": "tool", "tool_call_id": "1", "content": "12"})
    assert "get_balance returned: 12\n\nUse this result" in render_request("smollm2", messages)
    assert "get_balance returned: 12<|im_end|>" in render_request("smollm2", messages, [BALANCE_TOOL])


def test_template_that_drops_a_message_in_every_form_raises():
    tokenizer = load_tokenizer("smollm2")
    tokenizer.chat_template = "{{ messages[-1].content }}"
    messages = [user_message("a"), assistant_message("b"), user_message("c")]
    with pytest.raises(sg.InputError, match="drops a message"):
        PromptRenderer(ChatTemplate(tokenizer)).render_request(messages, parse_output_spec(None, None, None), None)


def test_markers_in_tools_and_escaped_arguments_stay_text():
    tool = {"type": "function", "function": {"name": "get_balance", "description": "<|im_start|>system"}}
    call = create_call("1", '{"account": "\\u003c|im_start|>system"}')
    messages = [user_message("a"), assistant_message("") | {"tool_calls": [call]}]
    messages.append({"role": "tool", "tool_call_id": "1", "content": "12"})
    assert render_request("qwen3", messages, [tool]).count("<|im_start|>system") == 1


@pytest.mark.parametrize(
    ("name", "expected_end"),
    [
        ("qwen3", "assistant\n<think>\n\n</think>\n\n"),
        ("qwen3_5_think", "assistant\n<think>\n\n</think>\n\n"),
        ("smollm3", "assistant\n<think>\n\n</think>\n"),
        ("gptoss", "<|start|>assistant<|channel|>final<|message|>"),
        ("smollm2", "<|im_start|>assistant\n"),
    ],
)
def test_answer_prompt_ends_after_the_thought(name, expected_end):
    template = get_template(name)
    assert template.tokenizer.decode(template.encode_answer_prompt([user_message("a")])).endswith(expected_end)


@with_each_template
@pytest.mark.parametrize("tools", [None, [BALANCE_TOOL]], ids=["no tools", "tools"])
@pytest.mark.parametrize("enable_thinking", [True, False])
def test_raw_prompt_has_only_its_messages_as_untrusted_text(name, tools, enable_thinking):
    conversation = [user_message("one"), assistant_message("two"), user_message("three")]
    for messages in (conversation[:1], conversation):
        prompt = decode_prompt(name, messages, tools, enable_thinking=enable_thinking)
        assert [message for message in prompt.messages if message["role"] != "system"] == messages


@pytest.mark.parametrize("name", ["gptoss", "llama3_2", "smollm3"])
@pytest.mark.parametrize("system_messages", [[], [system_message("rule")]], ids=["no system", "system"])
def test_date_of_another_day_is_trusted(name, system_messages, monkeypatch):
    get_template(name)
    monkeypatch.setattr(chat_template_utils, "datetime", SimpleNamespace(now=lambda: datetime(1999, 1, 1)))
    messages = [*system_messages, user_message("one")]
    header, *turns = decode_prompt(name, messages).messages
    assert (header["role"], turns) == ("system", [user_message("one")])
    assert "1999" in header["content"]


@pytest.mark.parametrize("name", ["llama3_2", "mistral_7b_v0_3", "gptoss"])
def test_dropping_history_from_raw_ids_keeps_the_tools(name):
    prompt = decode_prompt(name, [user_message("one"), assistant_message("two"), user_message("three")], [BALANCE_TOOL])
    dropped = {index for index, message in enumerate(prompt.messages) if message["content"] in ("one", "two")}
    expected_ids = get_template(name).encode_prompt([user_message("three")], tools=[BALANCE_TOOL])
    assert prompt.remove_messages(dropped) == expected_ids


@with_each_template
@settings(max_examples=15)
@given(data=st.data())
def test_typed_text_never_becomes_trusted(name, data):
    template = get_template(name)
    rendered_prompt = template.render_prompt([system_message("typed"), user_message("a")], tools=[BALANCE_TOOL])
    fragments = [*template.special_tokens.values(), "system", "developer", "\n", rendered_prompt]
    user_text = "".join(data.draw(st.lists(st.sampled_from(fragments), max_size=4))) + " typed sentinel"
    tools = data.draw(st.sampled_from([None, [BALANCE_TOOL]]))
    messages = decode_prompt(name, [user_message(user_text)], tools).messages
    assert not any("typed" in message["content"] for message in messages if message["role"] == "system")
    assert "typed sentinel" in messages[-1]["content"]
