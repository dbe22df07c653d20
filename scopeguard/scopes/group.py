"""Groups of scopes that one forward pass serves."""

from collections.abc import Sequence

import torch

from scopeguard.decision import Decision, Span, Verdict
from scopeguard.features.probe import DEFAULT_SHARPNESS, KernelProbe
from scopeguard.features.projection import EMBEDDING_SIZE
from scopeguard.messages import Message
from scopeguard.scopes.loader import LoadedScope

UNSCORED = -1.0  # the score of input that was refused without being scored


class ScopeGroup:
    """Scopes with the same projection, classifier type and monitor. Text is in scope if it is in any of them."""

    def __init__(self, scopes: Sequence[LoadedScope]) -> None:
        self.scopes = tuple(scopes)
        self.encoders = scopes[0].encoders
        self.key = hash(tuple((scope.ref, scope.digest) for scope in scopes))
        self.allows_small_talk = any(scope.manifest.policy.small_talk for scope in scopes)
        self.drops_unanswered_refusals = scopes[0].manifest.conversation.drops_unanswered_refusals
        language_configs = [scope.manifest.languages for scope in scopes if scope.manifest.languages]
        self.languages = tuple(sorted({code for config in language_configs for code in config.codes}))  # not English
        self.refusals = tuple({scope.manifest.policy.refusal for scope in scopes})

    def merge_probes(
        self, name: str, sharpness: float = DEFAULT_SHARPNESS, embedding_size: int = EMBEDDING_SIZE
    ) -> KernelProbe:
        """Return the probes called `name` as one probe with an output for each scope."""
        probe = KernelProbe.from_tensors([scope.tensors for scope in self.scopes], name, sharpness)
        probe.compute_scores(torch.zeros(1, embedding_size))  # raises if the stored shapes are wrong
        return probe

    def get_scope(self, decision: Decision) -> LoadedScope:
        """Return the scope that made `decision`."""
        return next(scope for scope in self.scopes if scope.ref == decision.scope)

    def create_decision(self, verdict: Verdict, message: Message | None = None, *, is_reply: bool = False) -> Decision:
        """Convert the `verdict` on `message`. `is_reply` selects the monitor's threshold in place of the gate's."""
        scope = self.scopes[verdict.scope_index]
        threshold = scope.manifest.thresholds.reply if is_reply else scope.manifest.thresholds.gate
        score = min(UNSCORED, threshold - 1) if verdict.margin is None else threshold + verdict.margin
        span = None
        if message is not None and verdict.span is not None:
            start, end = verdict.span
            span = Span(message.index, start, end, message.text[start:end])
        is_allowed = verdict.reason.is_allowed
        return Decision(is_allowed, score, threshold, verdict.reason, scope.ref, span, uncertain=verdict.is_uncertain)


def group_scopes(scopes: Sequence[LoadedScope]) -> list[ScopeGroup]:
    """Partition `scopes` into groups. There is one, unless they come from different releases or settings."""
    groups: dict[object, list[LoadedScope]] = {}
    for scope in scopes:
        monitor = scope.manifest.monitor.model_copy(update={"is_calibrated": True})
        classifier = scope.manifest.classifier
        groups.setdefault(
            (scope.encoders, classifier.type, classifier.encoding_digest, scope.manifest.conversation, monitor), []
        ).append(scope)
    return [ScopeGroup(members) for members in groups.values()]
