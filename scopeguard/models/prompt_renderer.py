"""Rendering of a conversation with tools, in the first form of which the chat template drops nothing."""

import inspect
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from scopeguard.errors import InputError
from scopeguard.messages import replace_surrogates
from scopeguard.models import message_rewriting as rewriting
from scopeguard.models.chat_template import PROBE_TOOL, PROBE_TOOL_NAME, ChatTemplate
from scopeguard.models.output_spec import OutputSpec
from scopeguard.models.reply_parser import ReplyFormat, ThoughtState
from scopeguard.models.reply_syntax import DEFAULT_CALL_SYNTAX, CallSyntax, find_call_syntax


class RenderedPrompt(NamedTuple):
    token_ids: list[int]
    reply_format: ReplyFormat | None  # None if the reply is plain text


@dataclass(frozen=True)
class _PromptForm:
    """The `messages` and `tools` for the template, and the syntax in which they make the model call a tool."""

    messages: rewriting.Conversation
    tools: list[dict[str, Any]] | None
    call_syntax: CallSyntax


class PromptRenderer:
    """Renders prompts with `template`. Tools that it cannot render are described in the system message."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    def render_request(
        self, messages: Sequence[Mapping[str, Any]], spec: OutputSpec, template_kwargs: Mapping[str, Any] | None
    ) -> RenderedPrompt:
        """Return the prompt for the screened `messages`, whose reply must satisfy `spec`.

        `template_kwargs` are variables of the template. Raises `InputError` if it drops a message in every form.
        """
        conversation = rewriting.normalize_messages(messages, self._template.escape_markers)
        prefill = _get_prefill(conversation, spec)
        options = self._validate_template_kwargs(template_kwargs)
        options["has_prefill"] = bool(prefill)
        errors = []
        for form in self._iterate_forms(conversation, spec):
            try:
                self._require_complete_rendering(form, options)
                prompt = self._template.render_prompt(form.messages, tools=form.tools, **options)
            except InputError as error:
                errors.append(error)
                continue
            prompt = replace_surrogates(prompt)
            reply_format = self._create_reply_format(prompt, prefill, spec, form.call_syntax)
            return RenderedPrompt(self._template.encode_text(prompt), reply_format)
        raise errors[0]

    def create_raw_format(self, prompt: str, tools: list[dict[str, Any]]) -> ReplyFormat | None:
        """Return the format of the reply to `prompt`, which the caller has rendered with `tools`."""
        syntax = DEFAULT_CALL_SYNTAX
        if tools and self._native_syntax:
            syntax = self._native_syntax
        return self._create_reply_format(prompt, "", OutputSpec(tools, tools), syntax, is_raw=True)

    def _create_reply_format(
        self, prompt: str, prefill: str, spec: OutputSpec, call_syntax: CallSyntax, *, is_raw: bool = False
    ) -> ReplyFormat | None:
        reasoning = self._template.reasoning_syntax
        if reasoning is None and not spec.tools and not spec.is_constrained:
            return None
        thought_state = ThoughtState.find(reasoning, prompt, prefill)
        return ReplyFormat(self._template, spec, call_syntax, thought_state, is_raw)

    def _iterate_forms(self, conversation: rewriting.Conversation, spec: OutputSpec) -> Iterator[_PromptForm]:
        """Yield the forms of `conversation`, from the closest to the model's training to the most portable."""
        for form in self._iterate_tool_forms(conversation, spec):
            yield form
            yield _PromptForm(rewriting.fold_system_message(form.messages), form.tools, form.call_syntax)

    def _iterate_tool_forms(self, conversation: rewriting.Conversation, spec: OutputSpec) -> Iterator[_PromptForm]:
        escape_markers = self._template.escape_markers
        tools = escape_markers(spec.tools) or None
        instructions = []
        if spec.json_schema is not None:
            schema = json.dumps(escape_markers(spec.json_schema), ensure_ascii=False)
            instructions.append(f"Answer with JSON that matches this schema:\n{schema}")
        messages = rewriting.merge_system_messages(conversation, instructions)
        if not tools and not any("tool_calls" in message or message["role"] == "tool" for message in messages):
            yield _PromptForm(messages, None, DEFAULT_CALL_SYNTAX)
        elif syntax := self._native_syntax:
            needs_call_grammar = bool(tools) and spec.is_constrained
            if syntax.end is not None or not needs_call_grammar:
                yield _PromptForm(messages, tools, syntax)
                yield _PromptForm(rewriting.split_parallel_calls(messages), tools, syntax)
        if messages[-1]["role"] == "tool" and not tools and not spec.is_constrained:
            messages = [*messages, {"role": "user", "content": rewriting.ANSWER_INSTRUCTION}]
        if tools and not self._lists_tools_in_default_syntax:
            messages = rewriting.merge_system_messages(messages, [rewriting.describe_tools(tools)])
            tools = None
        yield _PromptForm(rewriting.convert_calls_to_text(messages), tools, DEFAULT_CALL_SYNTAX)

    def _require_complete_rendering(self, form: _PromptForm, options: Mapping[str, Any]) -> None:
        """Render `form` with a sentinel for each text and call, and raise `InputError` if one is missing."""
        roles_by_sentinel: dict[str, str] = {}

        def create_sentinel(role: str) -> str:
            sentinel = f"sentinel{len(roles_by_sentinel)}x"
            roles_by_sentinel[sentinel] = role
            return sentinel

        messages = [dict(message) for message in form.messages]
        for message in messages:
            if message["content"]:
                message["content"] = create_sentinel(message["role"])
            if "tool_calls" in message:
                message["tool_calls"] = [
                    call | {"function": call["function"] | {"arguments": {"value": create_sentinel("assistant")}}}
                    for call in message["tool_calls"]
                ]
        prompt = self._template.render_prompt(messages, tools=form.tools, **options)
        for sentinel, role in roles_by_sentinel.items():
            if sentinel not in prompt:
                raise InputError(f"The model's chat template drops a message with role {role!r}.")
        if any(tool["function"]["name"] not in prompt for tool in form.tools or ()):
            raise InputError("The model's chat template drops `tools`.")

    def _validate_template_kwargs(self, template_kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
        if template_kwargs is None:
            return {}
        if not isinstance(template_kwargs, Mapping) or not all(isinstance(name, str) for name in template_kwargs):
            raise InputError("`chat_template_kwargs` must map names of template variables to values.")
        parameters = inspect.signature(self._template.tokenizer.apply_chat_template).parameters
        reserved_names = {"self", "messages", "has_prefill", *parameters} - {"documents"}
        if names := sorted(reserved_names.intersection(template_kwargs)):
            raise InputError(f"`chat_template_kwargs` takes template variables, and cannot set {', '.join(names)}.")
        return dict(self._template.escape_markers(template_kwargs))

    @cached_property
    def _native_syntax(self) -> CallSyntax | None:
        """The syntax in which the template renders a tool call, or None if it has none that can be parsed."""
        call = {"id": "1", "function": {"name": PROBE_TOOL_NAME, "arguments": {"value": "a"}}}
        messages: rewriting.Conversation = [
            {"role": "user", "content": "a"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "a", "tool_call_id": "1"},
        ]
        conversation = rewriting.normalize_messages(messages, self._template.escape_markers)
        prompt = self._template.render_probe(conversation, tools=[PROBE_TOOL])
        return find_call_syntax(self._template.tokenizer, prompt, PROBE_TOOL_NAME)

    @cached_property
    def _lists_tools_in_default_syntax(self) -> bool:
        prompt = self._template.render_probe([{"role": "user", "content": "a"}], tools=[PROBE_TOOL])
        return PROBE_TOOL_NAME in prompt and '<tool_call>\n{"name": ' in prompt


def _get_prefill(conversation: rewriting.Conversation, spec: OutputSpec) -> str:
    """Return the text of the final assistant message, which the reply continues, or an empty string."""
    if not conversation:
        raise InputError("`messages` is empty.")
    last_message = conversation[-1]
    if last_message["role"] != "assistant":
        return ""
    if "tool_calls" in last_message:
        raise InputError("The last message has `tool_calls`. Append a message with role 'tool' for each result.")
    if spec.is_constrained:
        raise InputError("A final assistant message cannot be combined with `response_format` or a required tool call.")
    return str(last_message["content"])
