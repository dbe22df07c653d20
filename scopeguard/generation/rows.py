"""The state of each row of a batch while it is generated."""

import sys
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from scopeguard.decision import Decision, Reason, Verdict
from scopeguard.generation.request import GenerationRequest
from scopeguard.generation.streaming import cut_at_stop_string
from scopeguard.models.generation import decode_text
from scopeguard.models.reply_parser import ReplyParser
from scopeguard.monitor.scorer import Check, ReplyScorer


class TokenFilter:
    """Passes on the features of the tokens that `parser` labels as scored, and buffers those without a label."""

    def __init__(self, parser: ReplyParser) -> None:
        self.parser = parser
        self.prefix_lengths = [0]  # entry n is the length of the reply up to the nth scored token
        self.reply_ids: list[int] = []
        self._labelled_count = 0
        self._pending_features = torch.zeros(0)

    def parse_tokens(self, token_ids: list[int]) -> None:
        """Append `token_ids` to the reply, and parse them."""
        self.reply_ids += token_ids
        self.parser.read_tokens(self.reply_ids)

    def select_features(self, features: Tensor) -> Tensor:
        """Append `features` of shape `[token_count, feature_size]`, and return those that can newly be scored."""
        pending_features = torch.cat([self._pending_features, features])
        start = self._labelled_count
        labels = self.parser.is_scored[start : start + len(pending_features)]
        indices = [index for index, is_scored in enumerate(labels) if is_scored]
        self.prefix_lengths += [start + index + 1 for index in indices]
        self._labelled_count += len(labels)
        self._pending_features = pending_features[len(labels) :]
        return pending_features[indices]


@dataclass
class Row:
    """One reply to `request`. If `is_monitored` is false, `scorer` serves only guidance.

    With a `token_filter`, `scorer` skips delimiters, valid tool calls, and text that is checked when it is complete.
    """

    request: GenerationRequest
    scorer: ReplyScorer
    is_monitored: bool
    token_filter: TokenFilter | None = None
    token_count: int = 0
    has_ended: bool = False
    has_finite_logits: bool = True
    deferred_ids: tuple[int, ...] = ()  # the reply so far, if `request.is_deferred`
    has_stop_string: bool = False  # in a deferred reply, whose tokens no `TextChunker` receives

    @property
    def is_finite(self) -> bool:
        return self.has_finite_logits and self.scorer.is_finite

    @property
    def is_enforced(self) -> bool:
        is_exempt = self.request.is_exempt(self.scorer.token_count)
        return self.is_monitored and not self.request.decision.shadow and not is_exempt

    @property
    def must_stop(self) -> bool:
        return not self.is_finite or (self.is_enforced and self.scorer.has_failed)

    @property
    def releasable_length(self) -> int:
        """How many tokens of the reply may be shown."""
        if self.must_stop:
            return 0
        if self.is_enforced:
            return self._count_reply_tokens(self.scorer.passed_token_count)
        return self._count_reply_tokens(self.scorer.checked_token_count)

    @property
    def is_steerable(self) -> bool:
        return self.token_filter is None or self.token_filter.parser.is_writing_prose

    def add_tokens(self, token_ids: list[int], features: Tensor, eos_token_ids: set[int], max_length: int) -> None:
        """Score `token_ids`, whose weighted `features` are given, up to EOS or a reply length of `max_length`."""
        if self.has_ended or self.must_stop:
            return
        remaining_count = min(max_length, self.request.max_new_tokens or sys.maxsize) - self.token_count
        eos_indices = [index for index, token_id in enumerate(token_ids) if token_id in eos_token_ids]
        token_count = min([len(token_ids), remaining_count, *eos_indices])
        self.token_count += token_count
        if self.request.is_deferred:
            self.deferred_ids += tuple(token_ids[:token_count])
            self._detect_stop_string(token_count)
        self._score_features(features[:token_count])
        if token_count < len(token_ids):
            self.finish()

    def add_last_token(self, reply_ids: list[int]) -> None:
        """Score the last token of a short reply that was cut off at `reply_ids`. The model never processed it."""
        max_length = self.request.monitor.config.max_reencoded_tokens
        is_unscored = len(reply_ids) == self.token_count + 1 and not (self.has_ended or self.must_stop)
        if self.is_monitored and is_unscored and len(reply_ids) <= max_length:
            features = self.request.monitor.create_chunk_encoder().encode_tokens(reply_ids, 0, len(reply_ids))
            self.add_tokens(reply_ids[-1:], features[-1:], set(), max_length)

    def finish(self) -> None:
        """Score the rest of the reply."""
        if self.token_filter and not self.has_ended:
            self.token_filter.parser.finish()
            self._score_features(torch.zeros(0))
        self.has_ended = True
        self._record_checks(self.scorer.finish())

    def fork(self) -> "Row":
        return replace(self, scorer=self.scorer.copy())

    def get_decision(self) -> Decision:
        """Return the gate's decision, unless the reply so far is off topic or not finite."""
        decision = self.request.decision
        group = self.request.monitor.group
        scope_index = group.scopes.index(self.request.scope)
        verdict = Verdict(Reason.NOT_FINITE, scope_index=scope_index)
        if self.is_finite and self.request.is_deferred:
            verdict = self._judge_deferred_reply()
            if verdict.reason.is_allowed or not decision.allowed:
                return decision
        elif self.is_finite:
            min_token_count = self.request.monitor.config.min_generated_tokens
            is_judged = self.is_monitored and self.scorer.token_count >= min_token_count
            margin = self.scorer.find_lowest_check().margin if is_judged else 0.0
            if margin >= 0 or not decision.allowed or self.request.is_exempt(self.scorer.token_count):
                return decision
            verdict = Verdict(Reason.REPLY_OUT_OF_SCOPE, margin, scope_index)
        return replace(group.create_decision(verdict, is_reply=True), shadow=decision.shadow)

    def _judge_deferred_reply(self) -> Verdict:
        monitor = self.request.monitor
        token_ids = list(self.deferred_ids)
        if self.token_filter:
            token_ids = [token_ids[length - 1] for length in self.token_filter.prefix_lengths[1:]]
        is_short = len(token_ids) < monitor.config.min_generated_tokens
        if not self.is_monitored or is_short or self.request.is_exempt(len(token_ids)):
            return Verdict(Reason.IN_SCOPE)
        text = self._find_stopped_answer()
        if text is None:
            text = self._decode_tokens(token_ids)
        with torch.inference_mode():
            return replace(monitor.judge_texts([text], [self.request.context])[0], span=None)

    def _detect_stop_string(self, new_token_count: int) -> None:
        if self.request.stop_strings:
            max_byte_count = max(len(text.encode(errors="replace")) for text in self.request.stop_strings)
            start_index = max(0, len(self.deferred_ids) - new_token_count - max_byte_count)  # a token has 1+ bytes
            self.has_stop_string |= self._find_stopped_answer(start_index) is not None

    def _find_stopped_answer(self, start_index: int = 0) -> str | None:
        """Return the deferred answer up to a stop string, or None if it has none. Decoding starts at `start_index`."""
        if self.token_filter:
            answer = self.token_filter.parser.answer
        elif self.request.reply_format is None:
            answer = self._decode_tokens(list(self.deferred_ids[start_index:]))
        else:
            return None  # a beam has no parser, and a stop string in its reasoning does not end its answer
        stopped_answer = cut_at_stop_string(answer, self.request.stop_strings)
        return None if stopped_answer == answer else stopped_answer

    def _decode_tokens(self, token_ids: list[int]) -> str:
        return decode_text(self.request.monitor.group.encoders.projection.extractor.tokenizer, token_ids)

    def _score_features(self, features: Tensor) -> None:
        if self.token_filter:
            features = self.token_filter.select_features(features)
        is_held_back = self.request.is_deferred and not self.request.decision.shadow  # no window releases a token
        if len(features) and not is_held_back:
            self._record_checks(self.scorer.add_tokens(features))

    def _record_checks(self, checks: list[Check]) -> None:
        if self.request.trace is not None:
            self.request.trace.checks += [(self._count_reply_tokens(check.end), check.margin) for check in checks]

    def _count_reply_tokens(self, scored_token_count: int) -> int:
        """Return the length of the reply up to the end of its first `scored_token_count` scored tokens."""
        if self.token_filter is None:
            return scored_token_count
        return self.token_filter.prefix_lengths[scored_token_count]
