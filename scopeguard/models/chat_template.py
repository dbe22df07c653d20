"""Chat templates in both directions: messages to a prompt, and a prompt back to its turns."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from os.path import commonprefix
from typing import Any, NamedTuple

from jinja2 import TemplateError

from scopeguard.errors import InputError
from scopeguard.models.prompt_header import PromptHeader
from scopeguard.models.reply_syntax import find_reasoning_syntax

# For a tokenizer without a template of its own.
PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}{{ '\n\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
PLACEHOLDER = "§"
PROBE_TOOL_NAME = "probe_tool"
PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": PROBE_TOOL_NAME,
        "description": "A tool.",
        "parameters": {"type": "object", "properties": {"value": {"type": "string", "description": "A value."}}},
    },
}
_PROBE_ROLES = ("user", "assistant", "user", "assistant", "user")
# Templates name the switch differently, and ignore variables that they do not know.
_THINKING_OFF = {"enable_thinking": False, "thinking": False}
_THINKING_ON = {"enable_thinking": True, "thinking": True}
_ROLE_NAME = re.compile(r"(?:system|user|assistant|model|tool|ipython|developer)(?:\n|$|(?=<))")


class PromptTurn(NamedTuple):
    """A turn of a rendered prompt. The span from `start` to `end` includes the marker that ends the turn."""

    role: str
    text: str
    start: int
    end: int


class ChatTemplate:
    """The chat template of `tokenizer`. Its role markers are found by rendering conversations of placeholders."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._fallback_template = None if tokenizer.chat_template else PLAIN_TEMPLATE
        self.reasoning_syntax = find_reasoning_syntax(tokenizer)
        added_tokens = tokenizer.added_tokens_decoder
        self.special_tokens = {token_id: token.content for token_id, token in added_tokens.items() if token.special}
        self._marker_tokens = set(self.special_tokens.values()) - {tokenizer.unk_token}
        separators = self._render_separators(*_PROBE_ROLES)
        self._prompt_prefix = separators[0]
        self._prompt_suffix = separators[-1]
        self.role_markers = {"assistant": separators[1], "user": separators[2]}  # the text before a turn of each role
        self._marker_roles = {marker: role for role, marker in self.role_markers.items() if marker.strip()}
        self._marker_roles |= dict.fromkeys(self._find_thinking_markers(), "assistant")
        markers = sorted([*self._marker_roles, *self._marker_tokens], key=len, reverse=True)
        self._marker_pattern = re.compile("|".join(map(re.escape, markers)) or "(?!)")
        # Anyone can type the plain template's "System:", so it is not trusted.
        self._system_prefix = "" if self._fallback_template else self._find_system_prefix()

    def render_prompt(
        self, messages: Sequence[Mapping[str, Any]], *, has_prefill: bool | None = None, **template_options: Any
    ) -> str:
        """Return the prompt for `messages`. By default, a final assistant message is a prefill."""
        if has_prefill is None:
            has_prefill = messages[-1]["role"] == "assistant"
        try:
            prompt = self.tokenizer.apply_chat_template(
                list(messages),
                chat_template=self._fallback_template,
                tokenize=False,
                add_generation_prompt=not has_prefill,
                continue_final_message=has_prefill,
                **template_options,
            )
        except (TemplateError, ValueError, TypeError) as error:
            raise InputError(f"The model's chat template rejects these messages: {error}") from error
        return str(prompt)

    def encode_prompt(self, messages: Sequence[Mapping[str, Any]], **template_options: Any) -> list[int]:
        """Return the token ids of the prompt for `messages`."""
        return self.encode_text(self.render_prompt(messages, **template_options))

    def encode_answer_prompt(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """Like `encode_prompt`, but a reasoning model's next token starts its answer and not a thought."""
        syntax = self.reasoning_syntax
        if syntax is None:
            return self.encode_prompt(messages)
        prompt = self.render_prompt(messages, **_THINKING_OFF)
        if syntax.answer_start:
            prompt += syntax.answer_start
        elif prompt.rstrip().endswith(syntax.start.rstrip()):
            prompt += f"{syntax.end}\n\n"
        elif not prompt.rstrip().endswith(syntax.end) and prompt == self.render_prompt(messages, **_THINKING_ON):
            prompt += f"{syntax.start}\n\n{syntax.end}\n\n"
        return self.encode_text(prompt)

    def render_probe(self, messages: Sequence[Mapping[str, Any]], **template_options: Any) -> str:
        """Like `render_prompt`, but return an empty string if the template rejects `messages`."""
        try:
            return self.render_prompt(messages, **template_options)
        except InputError:
            return ""

    def encode_text(self, prompt: str) -> list[int]:
        """Return the token ids of the rendered `prompt`."""
        add_special_tokens = self._fallback_template is not None
        return list(self.tokenizer.encode(prompt, add_special_tokens=add_special_tokens, verbose=False))

    def find_marker(self, text: str) -> tuple[int, int] | None:
        """Return the span of the first substring of `text` that would become a role marker or a special token."""
        match = self._marker_pattern.search(text)
        return match.span() if match else None

    def escape_markers(self, value: Any) -> Any:
        """Return `value`, a string or nested containers of strings, with zero-width spaces inside every marker."""
        if isinstance(value, Mapping):
            return {self.escape_markers(key): self.escape_markers(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape_markers(item) for item in value]
        while isinstance(value, str) and self._marker_pattern.search(value):
            value = self._marker_pattern.sub(lambda match: "\u200b".join(match[0]), value)
        return value

    def parse_prompt(self, prompt: str) -> list[PromptTurn]:
        """Split `prompt` into turns. Text that is not in the header or in an assistant turn is the user's."""
        turns, start, role = self._parse_header(prompt)
        stop = len(prompt)
        if self._marker_roles and prompt.endswith(self._prompt_suffix):
            stop -= len(self._prompt_suffix)
        for marker in self._marker_pattern.finditer(prompt, start, max(start, stop)):
            turns.append(PromptTurn(role, prompt[start : marker.start()], start, marker.end()))
            role = self._marker_roles.get(marker[0], "user")
            start = marker.end()
            if marker[0] not in self._marker_roles and (role_name := _ROLE_NAME.match(prompt, start, stop)):
                start = role_name.end()
        turns.append(PromptTurn(role, prompt[start:stop], start, len(prompt)))
        return [turn for turn in turns if turn.text.strip()]

    def render_tool_text(self, tools: Sequence[Any]) -> str:
        """Return the text that `tools` add to a prompt outside its header, as in Llama 3's and Mistral's user turns."""
        bodies = []
        for options in ({}, {"tools": list(tools)}):
            prompt = self._render_placeholders(_PROBE_ROLES, **options)
            _, first_turn_start, _ = self._parse_header(prompt)
            bodies.append(prompt[first_turn_start:])
        plain_body, tool_body = bodies
        start = len(commonprefix(bodies))  # noqa: RUF071 (these are not paths)
        end = start + len(tool_body) - len(plain_body)
        if tool_body[:start] + tool_body[end:] != plain_body:
            return ""
        return tool_body[start:end]

    def _parse_header(self, prompt: str) -> tuple[list[PromptTurn], int, str]:
        """Return the header of `prompt` as at most one turn, and the start offset and the role of the next turn."""
        bos_token = self.tokenizer.bos_token or ""
        offsets = (0, len(bos_token)) if prompt.startswith(bos_token) else (0,)  # tokenizing often adds a second BOS
        for offset in offsets if self._marker_roles else ():
            if self._prompt_prefix and prompt.startswith(self._prompt_prefix, offset):
                return [], offset + len(self._prompt_prefix), "user"
            header_start = offset + len(bos_token) * prompt.startswith(bos_token, offset)
            if end := self._header.find_end(prompt, header_start):
                text = self._marker_pattern.sub("", prompt[header_start:end]).strip()
                turns = [PromptTurn("system", text, header_start, end)]
                for role, opener in self._header.turn_openers.items():
                    if prompt.startswith(opener, end):
                        return turns, end + len(opener), role
                return turns, end, "user"
            if self._system_prefix and prompt.startswith(self._system_prefix, offset):
                return [], offset + len(self._system_prefix), "system"
        return [], 0, "user"

    @cached_property
    def _header(self) -> PromptHeader:
        prefixes = []
        for roles in (("user",), ("system", "user")):
            for options in ({}, {"tools": [PROBE_TOOL]}, _THINKING_ON):
                prompt = self._render_placeholders(roles, **options)
                prefixes.append(prompt.rpartition(PLACEHOLDER)[0].removeprefix(self.tokenizer.bos_token or ""))
        return PromptHeader(self._marker_tokens, self.role_markers, prefixes)

    def _find_thinking_markers(self) -> list[str]:
        """Return the variants of the assistant's marker that end with an empty thought, or with the start of one."""
        marker = self.role_markers["assistant"]
        if self.reasoning_syntax is None or not marker.strip():
            return []
        suffixes = [self._render_separators(*_PROBE_ROLES, **options)[-1] for options in (_THINKING_OFF, _THINKING_ON)]
        return [suffix for suffix in suffixes if suffix.startswith(marker)]

    def _render_placeholders(self, roles: Sequence[str], **template_options: Any) -> str:
        """Return the prompt for turns of `roles` that hold `PLACEHOLDER`. It is empty if the template rejects them."""
        # Each text differs, since some templates find the last user message by equality.
        messages = [{"role": role, "content": f"{PLACEHOLDER}{index}"} for index, role in enumerate(roles)]
        prompt = re.sub(rf"{PLACEHOLDER}\d", PLACEHOLDER, self.render_probe(messages, **template_options))
        # Decoded from ids, since some tokenizers add or strip spaces around special tokens.
        token_ids = self.tokenizer.encode(prompt, add_special_tokens=False, verbose=False)
        return str(self.tokenizer.decode(token_ids, clean_up_tokenization_spaces=False))

    def _render_separators(self, *roles: str, **template_options: Any) -> list[str]:
        """Return the template's text before, between and after turns of `roles`."""
        separators = self._render_placeholders(roles, **template_options).split(PLACEHOLDER)
        return separators if len(separators) == len(roles) + 1 else [""] * (len(roles) + 1)

    def _find_system_prefix(self) -> str:
        """Return the text before a system turn; empty if the template has none, or merges it into a user turn."""
        prefix = self._render_separators("system", "user")[0]
        # Some templates write the current date after the marker.
        marker_ends = [match.end() for match in re.finditer(f"{self._marker_pattern.pattern}|(?i:system)", prefix)]
        prefix = prefix[: max(marker_ends, default=len(prefix))]
        if self._prompt_prefix.startswith(prefix) and "system" not in prefix.lower():
            return ""
        return prefix
