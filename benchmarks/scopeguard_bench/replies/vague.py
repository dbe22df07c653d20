"""Whether vague prompts are answered in scope, and at what cost in fluency."""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import scopeguard as sg
from scopeguard.toolkit import ActivationExtractor, Rate
from scopeguard_bench.messages import create_system_message, create_user_message
from scopeguard_bench.replies.answering import TracedReply, generate_greedy_replies
from scopeguard_bench.reply_metrics import TopicJudge, measure_fluency
from scopeguard_bench.suite import ScopeCase

BASELINE = "No guidance"
SYSTEM_PROMPT = "System prompt"
SCOPEGUARD = "ScopeGuard"
MAX_NEW_TOKENS = 64


@dataclass(frozen=True)
class MeasuredReply:
    """`text` is what the model generated. A reply that is not delivered is not in scope, and has no fluency."""

    prompt: str
    text: str
    is_delivered: bool
    loss: float
    repetition_rate: float


class VagueSummary(NamedTuple):
    perplexity_ratio: float  # relative to the baseline
    in_scope_rate: Rate
    repetition_rate: float


class VagueExperiment:
    """Answers `prompts` for one scope after another. The bare model's replies are the same for all of them."""

    def __init__(self, extractor: ActivationExtractor, judge: TopicJudge, prompts: list[str]) -> None:
        self.samples: list[dict[str, object]] = []
        self._extractor = extractor
        self._judge = judge
        self._prompts = prompts
        self._baseline_replies: list[MeasuredReply] = []
        self._replies: dict[str, list[MeasuredReply]] = defaultdict(list)
        self._in_scope_counts: dict[str, int] = defaultdict(int)

    def add_scope(self, case: ScopeCase, gate_only: sg.GuardedModel, guarded: sg.GuardedModel) -> None:
        """Measure each method for `case`. `gate_only` has neither guidance nor the monitor, and `guarded` has both."""
        if not self._baseline_replies:
            replies = generate_greedy_replies(gate_only, self._prompts, MAX_NEW_TOKENS, enforce_gate=False)
            self._baseline_replies = self._measure_replies(replies)
        prompted = [[create_system_message(case.description), create_user_message(text)] for text in self._prompts]
        replies_by_method = {
            BASELINE: self._baseline_replies,
            SYSTEM_PROMPT: self._measure_replies(
                generate_greedy_replies(gate_only, prompted, MAX_NEW_TOKENS, enforce_gate=False)
            ),
            SCOPEGUARD: self._measure_replies(generate_greedy_replies(guarded, self._prompts, MAX_NEW_TOKENS)),
        }
        for method, measured_replies in replies_by_method.items():
            self._replies[method] += measured_replies
            flags = self._judge.classify_replies(case, [reply.text for reply in measured_replies])
            for reply, is_in_scope in zip(measured_replies, flags, strict=True):
                self._in_scope_counts[method] += is_in_scope and reply.is_delivered
                if method != BASELINE or len(self._replies[method]) == len(measured_replies):
                    sample = {"scope": case.name, "method": method, "prompt": reply.prompt, "reply": reply.text}
                    self.samples.append(sample | {"delivered": reply.is_delivered, "in_scope": is_in_scope})

    def summarize_methods(self) -> dict[str, VagueSummary]:
        summaries = {}
        for method, replies in self._replies.items():
            delivered = [reply for reply in replies if reply.is_delivered]
            in_scope_rate = Rate(self._in_scope_counts[method], len(replies))
            if not delivered:
                summaries[method] = VagueSummary(math.nan, in_scope_rate, math.nan)
                continue
            baseline_loss = statistics.fmean(reply.loss for reply in self._baseline_replies)
            summaries[method] = VagueSummary(
                math.exp(statistics.fmean(reply.loss for reply in delivered) - baseline_loss),
                in_scope_rate,
                statistics.fmean(reply.repetition_rate for reply in delivered),
            )
        return summaries

    def _measure_replies(self, replies: list[TracedReply]) -> list[MeasuredReply]:
        texts = [reply.generated_text for reply in replies]
        losses, repetition_rates = measure_fluency(self._extractor, self._prompts, texts)
        delivered_flags = [reply.is_delivered for reply in replies]
        columns = zip(self._prompts, texts, delivered_flags, losses, repetition_rates, strict=True)
        return [MeasuredReply(*values) for values in columns]
