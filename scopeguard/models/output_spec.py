"""Validation of `tools`, `tool_choice` and `response_format`, which have OpenAI's shapes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from transformers.utils.chat_template_utils import DocstringParsingException, TypeHintParsingException, get_json_schema

from scopeguard.errors import InputError
from scopeguard.models.reply_syntax import TOOL_NAME_PATTERN

Tools = Sequence[Any] | None
ToolChoice = str | Mapping[str, Any] | None


@dataclass(frozen=True)
class OutputSpec:
    """What a reply may consist of.

    Attributes:
        tools: The tools that the prompt lists.
        callable_tools: Those of `tools` that `tool_choice` permits.
        requires_call: Whether the reply must be a tool call.
        json_schema: The schema of the answer, or None for free text.
    """

    tools: list[dict[str, Any]] = field(default_factory=list)
    callable_tools: list[dict[str, Any]] = field(default_factory=list)
    requires_call: bool = False
    json_schema: Mapping[str, Any] | None = None

    @property
    def is_constrained(self) -> bool:
        return self.requires_call or self.json_schema is not None


def parse_output_spec(tools: Tools, tool_choice: ToolChoice, response_format: Mapping[str, Any] | None) -> OutputSpec:
    """Return the spec for the arguments of `chat`. Raises `InputError` if one is malformed."""
    parsed_tools = parse_tools(tools)
    json_schema = _parse_response_format(response_format)
    if tool_choice == "none":
        return OutputSpec(json_schema=json_schema)
    if tool_choice is None or tool_choice == "auto":
        return OutputSpec(parsed_tools, parsed_tools, json_schema=json_schema)
    callable_tools = parsed_tools
    if tool_choice != "required":
        name = _get_function(tool_choice).get("name")
        if name is None:
            raise InputError(
                'tool_choice must be "auto", "none", "required" or {"type": "function", "function": {"name": ...}}.'
            )
        callable_tools = [tool for tool in parsed_tools if tool["function"]["name"] == name]
    if not callable_tools:
        raise InputError(f"tool_choice={tool_choice!r} matches none of the {len(parsed_tools)} tools in `tools`.")
    return OutputSpec(parsed_tools, callable_tools, requires_call=True)


def parse_tools(tools: Tools) -> list[dict[str, Any]]:
    """Return `tools`, which are schemas or Python functions, as schemas with every key that templates read."""
    if not isinstance(tools, list | tuple | None):
        raise InputError(f"`tools` must be a list, not {type(tools).__name__}.")
    parsed_tools = [_parse_tool(index, tool) for index, tool in enumerate(tools or ())]
    if len({tool["function"]["name"] for tool in parsed_tools}) < len(parsed_tools):
        raise InputError("Two tools in `tools` have the same name.")
    return parsed_tools


def _parse_tool(index: int, tool: Any) -> dict[str, Any]:
    if callable(tool):
        try:
            tool = get_json_schema(tool)
        except (DocstringParsingException, TypeHintParsingException) as error:
            raise InputError(f"tools[{index}] needs type hints and a Google-style docstring: {error}") from error
    function = _get_function(tool)
    name = function.get("name")
    description = function.get("description") or ""
    parameters = function.get("parameters") or {"type": "object", "properties": {}}
    is_valid_name = isinstance(name, str) and re.fullmatch(TOOL_NAME_PATTERN, name, re.ASCII)
    if not is_valid_name or not isinstance(description, str) or not isinstance(parameters, Mapping):
        raise InputError(
            f'tools[{index}] must be {{"type": "function", "function": {{"name", "description", "parameters"}}}}, '
            "with a name of up to 128 letters, digits, '_', '.' and '-'."
        )
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def _get_function(value: object) -> Mapping[str, Any]:
    """Return the `function` of a tool or a tool choice, or an empty mapping if `value` is malformed."""
    if isinstance(value, Mapping) and value.get("type") == "function" and isinstance(value.get("function"), Mapping):
        return dict(value["function"])
    return {}


def _parse_response_format(response_format: object) -> Mapping[str, Any] | None:
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": Mapping() as schema}}:
            return schema
    raise InputError(
        'response_format must be {"type": "text"}, {"type": "json_object"} or '
        '{"type": "json_schema", "json_schema": {"schema": ...}}.'
    )
