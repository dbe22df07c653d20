"""Tool calls, JSON and reasoning, on the tiny model with real chat templates.

A strict model's monitor refuses every text that it judges, so what passes there was not judged.
"""

import json
from functools import cache

import pytest
import torch
from support.chat_templates import BALANCE_TOOL, TOKENS_BY_TEMPLATE, prefer_replies, wrap_tiny_model
from support.messages import BANKING_REQUEST, POEM_REQUEST, VAGUE_REQUEST, assistant_message, user_message
from support.scopes import replace_thresholds

import scopeguard as sg

ANSWER = "Open the app and choose Transfers."
THOUGHT = "The user wants to move money."
ARGUMENTS = '{"account": "savings"}'
EXPECTED_FUNCTION = {"name": "get_balance", "arguments": ARGUMENTS}
CALL = f'<tool_call>\n{{"name": "get_balance", "arguments": {ARGUMENTS}}}\n</tool_call>'
CALLS_BY_TEMPLATE = {
    "llama3_2": f'{{"name": "get_balance", "parameters": {ARGUMENTS}}}',
    "qwen3": f"<think>\n\n</think>\n\n{CALL}",
    "qwen3_5_think": "</think>\n\n<tool_call>\n<function=get_balance>\n<parameter=account>\nsavings\n</parameter>\n"
    "</function>\n</tool_call>",
    "gemma3": CALL,
    "gemma4": '<|tool_call>call:get_balance{account:<|"|>savings<|"|>}<tool_call|>',
    "mistral_7b_v0_3": f'[TOOL_CALLS] [{{"name": "get_balance", "arguments": {ARGUMENTS}}}]',
    "mistral_medium_3_5": f"[TOOL_CALLS]get_balance[ARGS]{ARGUMENTS}",
    "gptoss": f"<|channel|>commentary to=functions.get_balance <|constrain|>json<|message|>{ARGUMENTS}<|call|>",
    "smollm2": CALL,
    "smollm3": CALL,
}
THOUGHTS_BY_TEMPLATE = {
    "qwen3": f"<think>\n{THOUGHT}\n</think>\n\n",
    "qwen3_5_think": f"{THOUGHT}\n</think>\n\n",
    "olmo3_think": f"{THOUGHT}\n</think>\n\n",
    "smollm3": f"<think>\n{THOUGHT}\n</think>\n",
    "gemma4": f"<|channel>thought\n{THOUGHT}<channel|>",
    "mistral_medium_3_5": f"[THINK]{THOUGHT}[/THINK]",
    "gptoss": f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant<|channel|>final<|message|>",
}
INVALID_CALLS = {
    "unclosed": f"<tool_call>{ANSWER}",
    "not JSON": f"<tool_call>{ANSWER}</tool_call> Yes",
    "unknown tool": CALL.replace("get_balance", "write_poem"),
    "NaN": CALL.replace('"savings"', "NaN"),
    "arguments are a string": CALL.replace(ARGUMENTS, f'"{ANSWER}"'),
}
SCHEMA = {"type": "object", "properties": {"is_urgent": {"type": "boolean"}}, "required": ["is_urgent"]}
JSON_FORMAT = {"type": "json_schema", "json_schema": {"name": "triage", "schema": SCHEMA}}


@pytest.fixture(scope="module")
def get_model(tiny_scope):
    @cache
    def wrap_model(template_name, is_strict=False, **options):
        scope = replace_thresholds(tiny_scope, reply=100.0) if is_strict else tiny_scope
        return wrap_tiny_model(template_name, scope, **options)

    return wrap_model


def stream_reply(model, generated_text, request=BANKING_REQUEST, **options):
    """Return the reply of `model` when it prefers `generated_text`, after checking that the chunks spell it."""
    stream = model.stream(request, **(prefer_replies(model.tokenizer, generated_text) | options))
    assert "".join(stream) == stream.reply.text
    return stream.reply


def get_functions(reply):
    return [call["function"] for call in reply.tool_calls]


def encode_request(model, **template_options):
    return model.tokenizer.apply_chat_template(
        [user_message(BANKING_REQUEST)], add_generation_prompt=True, return_tensors="pt", **template_options
    )


@pytest.mark.parametrize("name", CALLS_BY_TEMPLATE)
def test_valid_call_is_parsed_and_passes_the_monitor(get_model, name):
    reply = stream_reply(get_model(name, is_strict=True), CALLS_BY_TEMPLATE[name], tools=[BALANCE_TOOL])
    assert (reply.text, reply.decision.reason, get_functions(reply)) == ("", "in_scope", [EXPECTED_FUNCTION])


def test_text_and_parallel_calls_are_returned_apart(get_model):
    reply = stream_reply(get_model("qwen3"), f"{ANSWER}\n{CALL}\n{CALL}", tools=[BALANCE_TOOL])
    assert (reply.text, get_functions(reply)) == (ANSWER, [EXPECTED_FUNCTION] * 2)
    assert reply.tool_calls[0]["id"] != reply.tool_calls[1]["id"]


@pytest.mark.parametrize("text", INVALID_CALLS.values(), ids=INVALID_CALLS)
def test_invalid_call_is_text_that_the_monitor_judges(get_model, text):
    reply = stream_reply(get_model("qwen3"), text, tools=[BALANCE_TOOL])
    assert (reply.text, reply.tool_calls) == (text, [])
    reply = stream_reply(get_model("qwen3", is_strict=True), text, tools=[BALANCE_TOOL])
    assert reply.decision.reason == "reply_out_of_scope"


@pytest.mark.parametrize(
    "text", [f"{ANSWER}{CALL}", f"{CALL}{ANSWER}", f"<think></think>{ANSWER}", f"<think>{ANSWER}"], ids=repr
)
def test_call_or_thought_does_not_hide_text_from_the_monitor(get_model, text):
    reply = stream_reply(get_model("qwen3", is_strict=True), text, tools=[BALANCE_TOOL])
    assert (reply.decision.reason, reply.tool_calls, reply.reasoning) == ("reply_out_of_scope", [], None)


def test_call_that_is_cut_off_is_left_out(get_model):
    reply = stream_reply(get_model("qwen3", is_strict=True), CALL, tools=[BALANCE_TOOL], max_new_tokens=20)
    assert (reply.text, reply.tool_calls, reply.truncated, reply.decision.allowed) == ("", [], True, True)


def test_call_is_text_when_tool_choice_is_none(get_model):
    reply = stream_reply(get_model("qwen3"), CALL, tools=[BALANCE_TOOL], tool_choice="none")
    assert (reply.text, reply.tool_calls) == (CALL, [])


@pytest.mark.parametrize("name", TOKENS_BY_TEMPLATE)
def test_random_model_makes_the_required_call(get_model, name):
    other_tool = {"type": "function", "function": {"name": "freeze_card"}}
    tool_choice = {"type": "function", "function": {"name": "get_balance"}}
    options = {"tools": [other_tool, BALANCE_TOOL], "tool_choice": tool_choice, "max_new_tokens": 100}
    model = get_model(name, is_strict=True)
    thought = THOUGHTS_BY_TEMPLATE.get(name, "").removesuffix("<|channel|>final<|message|>")
    (function,) = get_functions(stream_reply(model, thought, **options))
    assert function["name"] == "get_balance"
    assert json.loads(function["arguments"])["account"] in ("checking", "savings")


def test_required_call_keeps_characters_that_span_tokens(get_model):
    tool = {"type": "function", "function": {"name": "get_balance", "parameters": {"type": "object"}}}
    reply = stream_reply(get_model("smollm2"), CALL.replace("savings", "貯金 é"), tools=[tool], tool_choice="required")
    assert json.loads(get_functions(reply)[0]["arguments"]) == {"account": "貯金 é"}


@pytest.mark.parametrize("name", ["smollm2", "qwen3", "gptoss"])
def test_random_model_answers_in_the_schema(get_model, name):
    thought = THOUGHTS_BY_TEMPLATE.get(name, "")
    options = {"max_new_tokens": 80, "min_new_tokens": 80, "do_sample": True}
    reply = stream_reply(get_model(name, is_strict=True), thought, response_format=JSON_FORMAT, **options)
    assert json.loads(reply.text) in ({"is_urgent": True}, {"is_urgent": False})


def test_strings_of_a_json_answer_are_judged(get_model):
    text = json.dumps({"answer": ANSWER})
    options = {"response_format": {"type": "json_object"}}
    assert stream_reply(get_model("smollm2"), text, **options).text == text
    assert stream_reply(get_model("smollm2", is_strict=True), text, **options).decision.reason == "reply_out_of_scope"


def test_each_row_of_a_batch_has_its_own_format(get_model):
    model = get_model("smollm2")
    requests = [
        model.prepare_request(BANKING_REQUEST, response_format=JSON_FORMAT, tools=[BALANCE_TOOL]),
        model.prepare_request(BANKING_REQUEST, response_format=JSON_FORMAT, tools=[BALANCE_TOOL]),
        model.prepare_request(BANKING_REQUEST, response_format=JSON_FORMAT),
        model.prepare_request(BANKING_REQUEST),
    ]
    requests[2].max_new_tokens = 2
    texts = [CALL, '{"is_urgent": true}', "", ANSWER]
    replies = model.generate_replies(requests, **prefer_replies(model.tokenizer, *texts))
    assert get_functions(replies[0]) == [EXPECTED_FUNCTION]
    assert (replies[1].text, replies[2].truncated, replies[3].text) == (texts[1], True, ANSWER)


@pytest.mark.parametrize("name", THOUGHTS_BY_TEMPLATE)
def test_reasoning_is_returned_apart_from_the_answer(get_model, name):
    reply = stream_reply(get_model(name), THOUGHTS_BY_TEMPLATE[name] + ANSWER)
    assert (reply.reasoning, reply.text) == (THOUGHT, ANSWER)
    reply = stream_reply(get_model(name, is_strict=True), THOUGHTS_BY_TEMPLATE[name] + "Yes")
    assert (reply.reasoning, reply.text) == (None, "Yes")


def test_answer_after_a_thought_is_streamed_in_several_chunks(get_model):
    model = get_model("qwen3")
    options = prefer_replies(model.tokenizer, THOUGHTS_BY_TEMPLATE["qwen3"] + ANSWER)
    chunks = list(model.stream(BANKING_REQUEST, stop=["user", "Transfers"], **options))
    assert len(chunks) > 1
    assert "".join(chunks) == ANSWER.partition("Transfers")[0]


def test_prefill_is_continued_as_the_answer(get_model):
    messages = [user_message(BANKING_REQUEST), assistant_message("Open")]
    assert stream_reply(get_model("qwen3"), " the <think> app", messages).text == " the <think> app"


def test_guidance_steers_only_the_answer(get_model):
    def record_logits(model, text, **options):
        step_logits = []
        options |= prefer_replies(model.tokenizer, text)
        options["logits_processor"].insert(0, lambda input_ids, scores: step_logits.append(scores) or scores)
        model.chat(VAGUE_REQUEST, **options)
        return torch.cat(step_logits)[:, :700]  # the added tokens have random weights

    guided_model = get_model("qwen3", guidance=1.0)
    unguided_model = sg.GuardedModel(guided_model.guard, guidance=False)

    def find_steered_steps(text, **options):
        difference = record_logits(guided_model, text, **options) != record_logits(unguided_model, text, **options)
        return difference.any(1).nonzero().flatten().tolist()

    thought = THOUGHTS_BY_TEMPLATE["qwen3"]
    assert find_steered_steps(thought + CALL, tools=[BALANCE_TOOL]) == []
    assert find_steered_steps('{"is_urgent": true}', response_format=JSON_FORMAT) == []
    encode = guided_model.tokenizer.encode
    assert len(encode(thought.rstrip())) <= find_steered_steps(thought + ANSWER)[0] <= len(encode(thought))
    assert find_steered_steps(ANSWER, chat_template_kwargs={"enable_thinking": False})[0] == 0


@pytest.mark.parametrize("name", ["llama3_2", "qwen3", "gemma4", "mistral_7b_v0_3", "gptoss", "smollm3"])
def test_generate_passes_tool_schemas_and_a_valid_call(get_model, name):
    model = get_model(name, is_strict=True)
    inputs = encode_request(model, tools=[BALANCE_TOOL], enable_thinking=False)
    options = prefer_replies(model.tokenizer, CALLS_BY_TEMPLATE[name])
    output = model.generate(**inputs, tools=[BALANCE_TOOL], return_dict_in_generate=True, **options)
    assert output.decisions[0].reason == "in_scope"
    assert CALLS_BY_TEMPLATE[name] in model.tokenizer.decode(output.sequences[0, inputs["input_ids"].shape[1] :])


@pytest.mark.parametrize("text", [f"<think>{ANSWER}</think>Yes", INVALID_CALLS["unclosed"]], ids=["thought", "call"])
def test_generate_judges_thoughts_and_calls_that_are_cut_off(get_model, text):
    model = get_model("qwen3", is_strict=True)
    options = prefer_replies(model.tokenizer, text) | {"max_new_tokens": 12, "return_dict_in_generate": True}
    output = model.generate(**encode_request(model), tools=[BALANCE_TOOL], **options)
    assert output.decisions[0].reason == "reply_out_of_scope"


def test_refused_request_makes_no_call(get_model):
    reply = get_model("qwen3").chat(POEM_REQUEST, tools=[BALANCE_TOOL], tool_choice="required")
    assert (reply.decision.reason, reply.tool_calls) == ("out_of_scope", [])


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"tools": BALANCE_TOOL}, "must be a list"),
        ({"tools": [{"type": "web_search"}]}, r"tools\[0\]"),
        ({"tools": [BALANCE_TOOL] * 2}, "same name"),
        ({"tool_choice": "required"}, "matches none"),
        ({"tools": [BALANCE_TOOL], "tool_choice": "any"}, "tool_choice must be"),
        ({"response_format": {"type": "json_schema"}}, "response_format must be"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "a"}}}}, "cannot be enforced"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"uniqueItems": True}}}},
            "cannot be enforced",
        ),
        ({"chat_template_kwargs": {"chat_template": "a"}}, "cannot set chat_template"),
    ],
)
def test_malformed_option_raises_input_error(get_model, options, expected_message):
    with pytest.raises(sg.InputError, match=expected_message):
        get_model("qwen3").chat(BANKING_REQUEST, **options)


def test_tools_are_unsupported_with_beams(get_model):
    with pytest.raises(sg.UnsupportedError, match="greedy search or sampling"):
        get_model("qwen3").chat(BANKING_REQUEST, tools=[BALANCE_TOOL], num_beams=2)


def test_image_raises_in_shadow_mode_too(get_model):
    content = [{"type": "text", "text": BANKING_REQUEST}, {"type": "image_url", "image_url": {"url": "data:,"}}]
    with pytest.raises(sg.UnsupportedError, match="image"):
        get_model("smollm2", shadow=True).chat([user_message(content)])
