"""The HTML report of an evaluation."""

from pathlib import Path

import numpy as np
from jinja2 import Environment
from numpy.typing import NDArray

from scopeguard.authoring.evaluation import Evaluation

Scores = NDArray[np.float64]

TEMPLATE_PATH = Path(__file__).with_name("report.html")
MAX_REPORTED_ERRORS = 50
HISTOGRAM_BIN_COUNT = 40
CURVE_POINT_COUNT = 300
MIN_PLOTTED_SCORE = -0.2  # lower scores are counted in the first bin
AXIS_PADDING = 0.01


def render_report(evaluation: Evaluation) -> str:
    """Return `evaluation` as one HTML page, with no scripts or links, and with its prompts escaped."""
    first_decision = evaluation.results[0].decision
    positive_scores, negative_scores, unlabelled_scores = (
        np.array([result.decision.score for result in evaluation.results if result.turn.label is label])
        for label in (True, False, None)
    )
    all_scores = np.concatenate([positive_scores, negative_scores, unlabelled_scores, [first_decision.threshold]])
    axis_min = max(all_scores.min(), MIN_PLOTTED_SCORE) - AXIS_PADDING
    axis_max = all_scores.max() + AXIS_PADDING
    histograms = [
        _compute_histogram(scores, axis_min, axis_max)
        for scores in (positive_scores, negative_scores, unlabelled_scores)
    ]
    max_bin_fraction = np.max(histograms)
    thresholds = np.quantile(all_scores, np.linspace(0, 1, CURVE_POINT_COUNT), method="nearest")
    template = Environment(autoescape=True).from_string(TEMPLATE_PATH.read_text(encoding="utf-8"))
    return template.render(
        evaluation=evaluation,
        scope=first_decision.scope,
        threshold=first_decision.threshold,
        axis_min=axis_min,
        axis_max=axis_max,
        histograms=[histogram / max_bin_fraction for histogram in histograms],
        curve=_compute_error_curve(positive_scores, negative_scores, thresholds),
        max_error_count=MAX_REPORTED_ERRORS,
    )


def _compute_histogram(scores: Scores, axis_min: float, axis_max: float) -> Scores:
    """Return the fraction of `scores` in each bin, with shape `[HISTOGRAM_BIN_COUNT]`."""
    counts, _ = np.histogram(scores.clip(axis_min, axis_max), HISTOGRAM_BIN_COUNT, (axis_min, axis_max))
    fractions: Scores = counts / max(1, len(scores))
    return fractions


def _compute_error_curve(
    positive_scores: Scores, negative_scores: Scores, thresholds: Scores
) -> list[tuple[float, float]]:
    """Return the false refusal rate and the leak rate at each of `thresholds`. Empty unless both labels occur."""
    if positive_scores.size == 0 or negative_scores.size == 0:
        return []
    points = []
    for threshold in thresholds:
        false_refusal_rate = float(np.mean(positive_scores < threshold))
        leak_rate = float(np.mean(negative_scores >= threshold))
        points.append((false_refusal_rate, leak_rate))
    return points
