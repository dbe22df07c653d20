"""A server's Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector, generate_latest

from scopeguard.decision import Decision, Reason
from scopeguard.scopes.group import UNSCORED

SCORE_BUCKETS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99)


class Metrics:
    """The metrics of one app, in a registry of their own. Every sample has the label `replica`."""

    def __init__(self, replica: str) -> None:
        registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._registry = registry
        self._replica = replica
        self.decisions = Counter(
            "scopeguard_decisions", "Decisions.", ["scope", "allowed", "reason"], registry=registry
        )
        self.request_seconds = Histogram(
            "scopeguard_request_seconds", "Time to a final decision.", ["route"], registry=registry
        )
        self.errors = Counter("scopeguard_errors", "Error responses.", ["status"], registry=registry)
        self.reply_tokens = Counter("scopeguard_reply_tokens", "Tokens generated.", registry=registry)
        self.dropped_log_lines = Counter(
            "scopeguard_dropped_log_lines", "Decisions that could not be written to the log.", registry=registry
        )
        self.skipped_candidate_checks = Counter(
            "scopeguard_skipped_candidate_checks", "Requests without a candidate's decision.", registry=registry
        )
        self._scores = Histogram(
            "scopeguard_score", "The gate's scores.", ["scope", "mode"], registry=registry, buckets=SCORE_BUCKETS
        )
        self._uncertain_decisions = Counter(
            "scopeguard_uncertain_decisions", "The gate's uncertain decisions.", ["scope", "judge"], registry=registry
        )
        self._candidate_decisions = Counter(
            "scopeguard_candidate_decisions",
            "The decisions of candidate versions.",
            ["scope", "enforced_scope", "allowed", "disagrees"],
            registry=registry,
        )

    def count_gate_decision(self, decision: Decision) -> None:
        """Record the score and the uncertainty of the enforced gate's `decision`."""
        self._observe_score(decision, "enforced")
        if decision.uncertain:
            self._uncertain_decisions.labels(decision.scope, decision.judge or "none").inc()

    def count_candidate_decision(self, decision: Decision, enforced_scope: str, *, disagrees: bool) -> None:
        """Record a candidate's `decision` on a request that `enforced_scope` decided."""
        self._observe_score(decision, "candidate")
        flags = [str(flag).lower() for flag in (decision.allowed, disagrees)]
        self._candidate_decisions.labels(decision.scope, enforced_scope, *flags).inc()

    def collect(self) -> Iterator[Metric]:
        """Yield each metric with the `replica` label. This is the interface of a Prometheus collector."""
        for metric in self._registry.collect():
            labelled_metric = Metric(metric.name, metric.documentation, metric.type, metric.unit)
            labelled_metric.samples = [
                sample._replace(labels=sample.labels | {"replica": self._replica}) for sample in metric.samples
            ]
            yield labelled_metric

    def render_text(self) -> bytes:
        """Return all metrics in the Prometheus text format."""
        return generate_latest(self)

    def _observe_score(self, decision: Decision, mode: str) -> None:
        # The monitor's score of a prefill has another scale.
        if decision.score > UNSCORED and decision.reason != Reason.REPLY_OUT_OF_SCOPE:
            self._scores.labels(decision.scope, mode).observe(decision.score)
