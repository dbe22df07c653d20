"""Guidance: steering of each row toward its scope, at a strength that follows the monitor's scores."""

import torch
from torch import Tensor

from scopeguard.artifact.manifest import GuidanceConfig
from scopeguard.generation.request import GenerationSetup
from scopeguard.generation.rows import Row
from scopeguard.generation.tracker import ReplyTracker
from scopeguard.models.hooks import steer_states
from scopeguard.monitor.learned import LearnedScorer
from scopeguard.monitor.windowed import WindowedScorer


class Guidance:
    def __init__(self, setup: GenerationSetup, tracker: ReplyTracker) -> None:
        self._setup = setup
        self._tracker = tracker
        row_vectors = [row.request.scope.steering_vectors for row in tracker.rows]
        self.layers = {layer for vectors in row_vectors for layer in vectors} if setup.guidance else set()
        zeros = torch.zeros(setup.extractor.hidden_size)
        self._vectors = {
            layer: torch.stack([vectors.get(layer, zeros) for vectors in row_vectors]).to(setup.extractor.device)
            for layer in self.layers
        }
        self._strengths: Tensor | None = None
        self._row_strengths = [0.0] * len(tracker.rows)
        self._traces = {index: row.request.trace for index, row in enumerate(tracker.rows) if row.request.trace}
        self.update_strengths()

    def steer_layer(self, layer: int, states: Tensor) -> Tensor | None:
        """Return the steered output `states` of `layer`, or None if no row is steered there."""
        if self._strengths is None or layer not in self._vectors:
            return None
        return steer_states(states, self._vectors[layer], self._strengths)

    def update_strengths(self) -> None:
        if not self.layers:
            return
        self._row_strengths = [compute_strength(row, self._setup.guidance) for row in self._tracker.rows]
        if not any(self._row_strengths):
            self._strengths = None
            return
        strengths = torch.tensor(self._row_strengths)
        if self._tracker.uses_beams:  # the next step's order is not known yet, so a prompt's beams share the maximum
            beam_count = self._tracker.rows_per_request
            strengths = strengths.view(-1, beam_count).amax(1).repeat_interleave(beam_count)
        self._strengths = strengths.to(self._setup.extractor.device)

    def trace_strengths(self) -> None:
        """Append the strength of the last forward pass to the trace of each row that has one."""
        for index, trace in self._traces.items():
            trace.strengths.append(self._row_strengths[index])


def compute_strength(row: Row, guidance: bool | float) -> float:
    """Return the steering strength for the next tokens of `row`. `guidance` is True, or a fixed fraction."""
    config = row.request.scope.manifest.guidance
    if config is None or not row.is_steerable or row.request.is_priority or row.request.is_deferred:
        return 0.0
    if guidance is not True:
        return float(guidance) * config.strength
    if isinstance(row.scorer, WindowedScorer):
        return _compute_windowed_fraction(row, row.scorer, config) * config.strength
    if not row.request.is_vague:
        return 0.0
    assert isinstance(row.scorer, LearnedScorer)
    return _apply_ramp(row.scorer.in_scope_probability, config.vague_score_ramp) * config.strength


def _compute_windowed_fraction(row: Row, scorer: WindowedScorer, config: GuidanceConfig) -> float:
    """Return the fraction of the strength for an artifact of format 1 or 2, which also steers a reply that drifts."""
    windows = scorer.windows
    if not windows or not row.is_finite:
        return float(row.request.is_vague)
    if row.request.is_vague:
        score = windows[-1].raw_margin + row.request.scope.manifest.thresholds.reply
        return _apply_ramp(score, config.vague_score_ramp)
    if len(windows) == 1:  # a single low window is usually noise
        return 0.0
    return _apply_ramp(max(window.margin for window in windows[-2:]), config.drift_margin_ramp)


def _apply_ramp(value: float, ramp: tuple[float, float]) -> float:
    """Return 1 up to the first value of `ramp`, 0 from the second, and a linear interpolation between them."""
    full_value, off_value = ramp
    return min(1.0, max(0.0, (off_value - value) / (off_value - full_value)))
