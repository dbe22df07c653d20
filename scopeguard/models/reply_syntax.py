"""The delimiters of reasoning and tool calls in each model family, as fields of a transformers response template."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

TOOL_NAME_PATTERN = r"[\w.-]{1,128}"
NAME_SLOT = "NAME"


@dataclass(frozen=True)
class ReasoningSyntax:
    """A thought lies between `start` and `end`. `answer_start` precedes an answer, also where there is no thought."""

    start: str
    end: str
    answer_start: str = ""
    header_pattern: str | None = None  # matches the template's text between the parts of a reply


@dataclass(frozen=True)
class CallSyntax:
    """The syntax of a tool call.

    Attributes:
        start: The text before the arguments, with `NAME_SLOT` for the tool's name.
        end: The text after the arguments. None if they are not JSON, so that no grammar can enforce their schema.
        field: The `tool_calls` field of a response template.
        is_in_answer: Whether a call follows `ReasoningSyntax.answer_start`.
    """

    start: str
    end: str | None
    field: Mapping[str, Any]
    is_in_answer: bool = True

    def format_start(self, tool_name: str) -> str:
        return self.start.replace(NAME_SLOT, tool_name)


_REASONING_SYNTAXES = (
    ReasoningSyntax(  # gpt-oss
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        "<|channel|>final<|message|>",
        r"<\|channel\|>(?:final|commentary)<\|message\|>|(?:<\|end\|>)?<\|start\|>assistant",
    ),
    ReasoningSyntax("<|channel>thought\n", "<channel|>"),  # Gemma 4
    ReasoningSyntax("[THINK]", "[/THINK]"),  # Mistral
    ReasoningSyntax("<think>", "</think>"),  # Qwen3, SmolLM3, DeepSeek-R1
)

_NAME = f"(?P<name>{TOOL_NAME_PATTERN})"
_NAMED_CALL = {"content": "json", "transform": {"function": {"name": "{name}", "arguments": "{content}"}}}

# The syntax of Qwen and SmolLM, and the one in which a model without a known syntax is told to call tools.
DEFAULT_CALL_SYNTAX = CallSyntax(
    '<tool_call>\n{"name": "NAME", "arguments": ',
    "}\n</tool_call>",
    {"open": "<tool_call>", "close": "</tool_call>", "content": "json"},
)
_MISTRAL_LIST_FIELD = {"open": "[TOOL_CALLS]", "content": "json"}
_CALL_SYNTAXES = (
    DEFAULT_CALL_SYNTAX,
    CallSyntax('[TOOL_CALLS] [{"name": "NAME", "arguments": ', "}]", _MISTRAL_LIST_FIELD),
    CallSyntax('[TOOL_CALLS][{"name": "NAME", "arguments": ', "}]", _MISTRAL_LIST_FIELD),
    CallSyntax(
        "[TOOL_CALLS]NAME[ARGS]",
        "",
        {"open_pattern": rf"\[TOOL_CALLS\]{_NAME}\[ARGS\]", "close_pattern": r"(?=\[TOOL_CALLS\])", **_NAMED_CALL},
    ),
    CallSyntax(  # Llama 3
        '{"name": "NAME", "parameters": ',
        "}",
        {
            "open_pattern": rf'\A\s*\{{\s*(?:"type":\s*"function",\s*)?"name":\s*"{_NAME}",\s*"parameters":',
            "close_pattern": r"\}\s*\Z",
            **_NAMED_CALL,
        },
    ),
    CallSyntax(  # gpt-oss, which names the tool either before or after the channel
        " to=functions.NAME<|channel|>commentary json<|message|>",
        "",
        {
            "open_pattern": rf"(?:<\|channel\|>(?:commentary|analysis))? ?to=functions\.{_NAME}"
            r"(?:<\|channel\|>commentary)? ?(?:<\|constrain\|>)?(?:json|code)?<\|message\|>",
            "close": "<|call|>",
            **_NAMED_CALL,
        },
        is_in_answer=False,
    ),
    CallSyntax(  # Qwen3.5 and Qwen3-Coder
        "<tool_call>\n<function=NAME>",
        None,
        {
            **_NAMED_CALL,
            "open_pattern": rf"<tool_call>\s*<function={_NAME}>",
            "close_pattern": r"</function>\s*</tool_call>",
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\s*(?P<value>.*?)\s*</parameter>"},
        },
    ),
    CallSyntax(  # Gemma 4
        "<|tool_call>call:NAME",
        None,
        {
            **_NAMED_CALL,
            "open_pattern": rf"<\|tool_call>call:{_NAME}",
            "close": "<tool_call|>",
            "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        },
    ),
)


def find_reasoning_syntax(tokenizer: Any) -> ReasoningSyntax | None:
    """Return the syntax of the thoughts of the model of `tokenizer`, or None if it is not a reasoning model."""
    template_source = str(tokenizer.chat_template)
    added_tokens = tokenizer.get_added_vocab()
    for syntax in _REASONING_SYNTAXES:
        if syntax.start in template_source or syntax.end in template_source or syntax.end in added_tokens:
            return syntax
    field = _get_response_fields(tokenizer).get("reasoning_content", {})
    if isinstance(field.get("open"), str) and isinstance(field.get("close"), str):
        return ReasoningSyntax(field["open"], field["close"])
    return None


def find_call_syntax(tokenizer: Any, prompt: str, tool_name: str) -> CallSyntax | None:
    """Return the syntax in which `prompt` calls `tool_name`, or else the one in the tokenizer's response template."""
    for syntax in _CALL_SYNTAXES:
        if syntax.format_start(tool_name) in prompt:
            return syntax
    if field := _get_response_fields(tokenizer).get("tool_calls"):
        return CallSyntax("", None, field)
    return None


def _get_response_fields(tokenizer: Any) -> Mapping[str, Any]:
    response_template = getattr(tokenizer, "response_template", None) or {}
    return dict(response_template.get("fields", {}))
