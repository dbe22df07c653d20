"""Constrained decoding with llguidance, for JSON answers and required tool calls."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from llguidance import LLMatcher, LLTokenizer
from llguidance.hf import from_tokenizer
from torch import Tensor

from scopeguard.errors import InputError, ModelError
from scopeguard.models.reply_parser import ReplyFormat, ThoughtState

# With flexible whitespace, a model can write spaces until it reaches its limit.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}


class TokenConstraint:
    """Tracks one reply in `matcher`. The reply ends with one of `eos_token_ids`."""

    def __init__(self, matcher: LLMatcher, eos_token_ids: Sequence[int]) -> None:
        self._matcher = matcher
        self._eos_token_ids = eos_token_ids
        self._token_count = 0

    def compute_mask(self, reply_ids: Sequence[int]) -> Tensor | None:
        """Return which tokens may follow `reply_ids`, the whole reply so far, or None if it has ended."""
        new_ids = list(reply_ids[self._token_count :])
        if any(token_id in self._eos_token_ids for token_id in new_ids):
            return None
        self._token_count = len(reply_ids)
        self._matcher.consume_tokens(new_ids)
        logit_bias = self._matcher.compute_logit_bias()
        if self._matcher.is_error():
            raise ModelError(f"Constrained decoding failed: {_get_cause(self._matcher.get_error())}")
        return torch.frombuffer(bytearray(logit_bias), dtype=torch.uint8) != 0


class GrammarCompiler:
    """Compiles grammars for a model with `tokenizer`, `vocabulary_size` logits and the default `eos_token_ids`."""

    def __init__(self, tokenizer: Any, vocabulary_size: int, eos_token_ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._vocabulary_size = max(vocabulary_size, len(tokenizer))
        self._eos_token_ids = eos_token_ids
        self._vocabularies: dict[tuple[int, ...], LLTokenizer] = {}

    def build_grammar(self, reply_format: ReplyFormat) -> str:
        """Return the Lark grammar of `reply_format`. Raises `InputError` if a schema cannot be enforced."""
        spec = reply_format.spec
        reasoning = reply_format.template.reasoning_syntax
        answer_start = reasoning.answer_start if reasoning else ""
        call_syntax = reply_format.call_syntax
        call_prefix = answer_start if call_syntax.is_in_answer else ""
        bodies = []
        for tool in spec.callable_tools:
            start = self._format_literal(call_prefix + call_syntax.format_start(tool["function"]["name"]))
            arguments = _format_schema({"type": "object", **tool["function"]["parameters"]}, is_lenient=True)
            bodies.append(f"{start} {arguments} {self._format_literal(call_syntax.end or '')}")
        if spec.json_schema is not None:
            bodies.append(f"{self._format_literal(answer_start)} {_format_schema(spec.json_schema, is_lenient=False)}")
        rules = [f"body_{index}: {body}" for index, body in enumerate(bodies)]
        rules.append("body: " + " | ".join(f"body_{index}" for index in range(len(bodies))))
        rules += self._format_start_rules(reply_format)
        grammar = "\n".join(rules)
        if error := LLMatcher.validate_grammar(grammar, self._get_vocabulary(self._eos_token_ids)):
            raise InputError(f"A schema in `tools` or `response_format` cannot be enforced: {_get_cause(error)}")
        return grammar

    def create_constraint(self, grammar: str, eos_token_ids: Sequence[int]) -> TokenConstraint:
        """Return the constraint for one reply that follows `grammar` and then ends with one of `eos_token_ids`."""
        return TokenConstraint(LLMatcher(self._get_vocabulary(eos_token_ids), grammar, log_level=0), eos_token_ids)

    def _format_start_rules(self, reply_format: ReplyFormat) -> list[str]:
        """Return the rules that let a thought precede `body`."""
        reasoning = reply_format.template.reasoning_syntax
        if reasoning is None or reply_format.thought_state is ThoughtState.CLOSED:
            return ["start: body"]
        end = self._format_literal(reasoning.end)
        # A lexeme cannot span a special token. Before ordinary text it must stop at the first match.
        rules = [r"TEXT: /(?s:.*)/", f"rest: TEXT? {end}" if end.startswith("<[") else f"rest[lazy]: TEXT {end}"]
        separator = "" if reasoning.answer_start else r"/\n{1,2}/?"
        if reply_format.thought_state is ThoughtState.OPEN:
            return [*rules, f"start: rest {separator} body"]
        return [*rules, f"start: ({self._format_literal(reasoning.start)} rest {separator})? body"]

    def _format_literal(self, text: str) -> str:
        """Return the Lark expression for `text`. llguidance matches a special token only by its id."""
        vocabulary = self._get_vocabulary(self._eos_token_ids)
        special_ids = {
            token: token_id
            for token, token_id in self._tokenizer.get_added_vocab().items()
            if token in text and vocabulary.is_special_token(token_id)
        }
        pattern = "|".join(map(re.escape, sorted(special_ids, key=len, reverse=True))) or "(?!)"
        parts = filter(None, re.split(f"({pattern})", text))
        return " ".join(f"<[{special_ids[part]}]>" if part in special_ids else json.dumps(part) for part in parts)

    def _get_vocabulary(self, eos_token_ids: Sequence[int]) -> LLTokenizer:
        key = tuple(eos_token_ids)
        if key not in self._vocabularies:  # this takes about a second
            self._vocabularies[key] = from_tokenizer(self._tokenizer, self._vocabulary_size, list(key))
        return self._vocabularies[key]


def _format_schema(schema: Mapping[str, Any], *, is_lenient: bool) -> str:
    """Return the Lark expression for `schema`. `is_lenient` ignores the keywords that llguidance cannot enforce."""
    schema = {**schema, "x-guidance": _JSON_OPTIONS | {"lenient": is_lenient}}
    if "properties" in schema:
        schema.setdefault("additionalProperties", False)  # a small model would invent keys
    return f"%json {json.dumps(schema)}"


def _get_cause(error: str) -> str:
    """Return the first line of llguidance's `error`. The others quote the grammar and the reply."""
    return error.strip().partition("\n")[0]
