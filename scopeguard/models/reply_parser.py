"""Incremental parsing of a reply into its answer, reasoning and tool calls, with transformers' `ResponseParser`."""

import json
import re
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any

from tokenizers.decoders import DecodeStream
from transformers.utils.chat_parsing import ResponseParser

from scopeguard.models.chat_template import ChatTemplate
from scopeguard.models.output_spec import OutputSpec
from scopeguard.models.reply_syntax import CallSyntax, ReasoningSyntax


class ThoughtState(Enum):
    """Where a prompt leaves the model."""

    OPTIONAL = auto()  # it may start a thought
    OPEN = auto()  # it is inside a thought
    CLOSED = auto()  # it answers without a thought

    @classmethod
    def find(cls, syntax: ReasoningSyntax | None, prompt: str, prefill: str = "") -> "ThoughtState":
        """Return the state after `prompt`, which ends with the assistant's text `prefill`."""
        if syntax is None:
            return cls.CLOSED
        if prompt.rstrip().endswith(syntax.start.rstrip()) or syntax.start in prefill.rpartition(syntax.end)[2]:
            return cls.OPEN
        # Where an answer needs `answer_start`, `end` also closes every other message.
        if prefill or (prompt.rstrip().endswith(syntax.end) and not syntax.answer_start):
            return cls.CLOSED
        return cls.OPTIONAL


@dataclass(frozen=True)
class ReplyFormat:
    """The structure of one reply. `is_raw` means that the caller gets its token ids, and so sees all of it."""

    template: ChatTemplate
    spec: OutputSpec
    call_syntax: CallSyntax
    thought_state: ThoughtState
    is_raw: bool = False

    @cached_property
    def response_template(self) -> dict[str, Any]:
        fields: dict[str, Any] = {"answer": {"content": "text"}}
        if self.spec.tools:
            fields["tool_calls"] = dict(self.call_syntax.field)
        if reasoning := self.template.reasoning_syntax:
            start_pattern = re.escape(reasoning.start)
            if reasoning.header_pattern:
                fields["header"] = {"open_pattern": reasoning.header_pattern, "close_pattern": r"(?=[\s\S])"}
            else:  # only a reply's start can open a thought, since an answer may quote the delimiter
                start_pattern = rf"\A\s*{start_pattern}"
            fields["reasoning"] = {"open_pattern": start_pattern, "close": reasoning.end}
        return {"start_anchor_pattern": r"\A", "fields": fields}

    @cached_property
    def delimiter_tokens(self) -> set[str]:
        """The special tokens that the parser must see. It skips all others."""
        # Without backslashes, a pattern contains the tokens that it matches.
        delimiters = str(self.response_template).replace("\\", "")
        return {token for token in self.template.special_tokens.values() if token in delimiters}


class ReplyParser:
    """Parses one reply in `reply_format`, up to the first of `eos_token_ids`.

    A call that is malformed or names an unknown tool becomes part of the answer.

    Attributes:
        is_scored: For each token, whether the monitor must score it while the reply is generated. It lags behind
            `token_count` while a delimiter or a call is incomplete.
    """

    def __init__(self, reply_format: ReplyFormat, eos_token_ids: Collection[int]) -> None:
        self.tool_calls: list[dict[str, Any]] = []
        self.reasoning = ""
        self.is_scored: list[bool] = []
        self.token_count = 0
        self._format = reply_format
        self._eos_token_ids = eos_token_ids
        self._decoder = DecodeStream(skip_special_tokens=False)
        self._answer = ""
        self._unparsed_text = ""  # since the last text or delimiter that the parser reported
        self._follows_delimiter = False
        self._is_in_answer = True
        self._has_eos = False
        self._is_finished = False
        prefix = ""
        reasoning = reply_format.template.reasoning_syntax
        if reasoning and reply_format.thought_state is ThoughtState.OPEN:
            prefix = reasoning.start
        self._parser = self._create_parser(prefix)
        self._handle_events(self._parser.initial_events)

    @property
    def answer(self) -> str:
        """The answer so far. It only grows, so trailing whitespace is withheld in case a call follows."""
        if self._is_finished and not self.tool_calls:
            return self._answer
        return self._answer.rstrip()

    @property
    def is_writing_prose(self) -> bool:
        """Whether the next token is known to be free text of the answer, and not a thought, a call or JSON."""
        spec = self._format.spec
        if spec.is_constrained or self.tool_calls or not self._is_in_answer or len(self.is_scored) < self.token_count:
            return False
        if self.answer:
            return True
        reasoning = self._format.template.reasoning_syntax
        has_header = reasoning is not None and bool(reasoning.answer_start)
        is_after_thought = self._format.thought_state is ThoughtState.CLOSED or self._follows_delimiter
        return is_after_thought and not spec.tools and not has_header

    def read_tokens(self, reply_ids: Sequence[int]) -> None:
        """Parse the new tokens of `reply_ids`, which is the whole reply so far."""
        template = self._format.template
        for token_id in reply_ids[self.token_count :]:
            self._has_eos |= token_id in self._eos_token_ids
            if self._has_eos or self._is_finished:
                return
            self.token_count += 1
            special_token = template.special_tokens.get(token_id)
            if special_token is None or special_token in self._format.delimiter_tokens:
                self._parse_text(self._decoder.step(template.tokenizer.backend_tokenizer, token_id) or "")

    def finish(self) -> None:
        """Parse the rest of the reply. A call that was cut off before EOS is discarded, unless the reply is raw."""
        if self._is_finished:
            return
        self._is_finished = True
        try:
            self._handle_events(self._parser.finalize()[1])
        except (KeyError, ValueError, RecursionError):
            self._handle_invalid_call()
        self._label_tokens(self.token_count, is_scored=False)

    def _create_parser(self, prefix: str) -> ResponseParser:
        return ResponseParser(self._format.response_template, prefix, tools=list(self._format.spec.tools))

    def _parse_text(self, text: str) -> None:
        self._unparsed_text += text
        try:
            self._handle_events(self._parser.feed(text))
        except (KeyError, ValueError, RecursionError):
            self._handle_invalid_call()
            self._parser = self._create_parser("")

    def _handle_events(self, events: Sequence[Mapping[str, Any]]) -> None:
        for event in events:
            match event["type"], event["field"]:
                case "region_chunk", "answer" | "reasoning" as field:
                    self._unparsed_text = self._unparsed_text.partition(event["text"])[2]
                    if field == "answer":
                        self._append_answer(event["text"])
                    else:
                        self.reasoning += self._remove_delimiter_tokens(event["text"])
                        self._label_tokens(self.token_count, is_scored=self._format.is_raw)
                case "region_open", "tool_calls":
                    self._is_in_answer = False
                case "region_open", "reasoning" | "header":
                    self._is_in_answer = False
                    self._label_tokens(self.token_count - 1, is_scored=False)
                case "region_close", "tool_calls" if not self._append_calls(event["value"]):
                    self._handle_invalid_call()
                case "region_close", "tool_calls" | "reasoning" | "header":
                    self._is_in_answer = True
                    self._follows_delimiter = True
                    self._unparsed_text = ""
                    self._label_tokens(self.token_count - 1, is_scored=False)

    def _append_answer(self, text: str) -> None:
        text = self._remove_delimiter_tokens(text)
        if self._follows_delimiter and not self._answer:
            text = text.lstrip()
        self._answer += text
        # JSON is checked once it is complete.
        self._label_tokens(self.token_count, is_scored=bool(text) and self._format.spec.json_schema is None)

    def _append_calls(self, value: Any) -> bool:
        """Append the call or the list of calls in `value`, and return whether they are all valid."""
        tool_names = [tool["function"]["name"] for tool in self._format.spec.callable_tools]
        calls = []
        for item in value if isinstance(value, list) else [value]:
            function = item.get("function", item) if isinstance(item, dict) else None
            match function:
                case {"name": name, "arguments": dict(arguments)} if name in tool_names:
                    function = {"name": name, "arguments": json.dumps(arguments, allow_nan=False)}
                    calls.append({"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function})
                case _:
                    return False
        self.tool_calls += calls
        return bool(calls)

    def _handle_invalid_call(self) -> None:
        is_cut_off = self._is_finished and not self._has_eos
        if self._format.is_raw or not is_cut_off:
            self._append_answer(self._unparsed_text)
        self._unparsed_text = ""
        self._is_in_answer = True

    def _label_tokens(self, end_index: int, *, is_scored: bool) -> None:
        """Label the unlabelled tokens before `end_index`. A token is scored if any of its text is."""
        self.is_scored += [is_scored] * (end_index - len(self.is_scored))
        if is_scored and self.is_scored:
            self.is_scored[-1] = True

    def _remove_delimiter_tokens(self, text: str) -> str:
        for token in self._format.delimiter_tokens:
            text = text.replace(token, "")
        return text
