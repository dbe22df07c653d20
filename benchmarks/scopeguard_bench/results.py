"""The metric, Markdown tables and result files that all benchmarks share."""

import json
import os
import platform
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from sklearn.metrics import roc_curve

from scopeguard.toolkit import select_device, select_dtype


@dataclass(frozen=True)
class ErrorCurve:
    """The error rates of refusing scores below each of `thresholds`: infinity, then every score, descending."""

    thresholds: NDArray[np.float64]
    false_refusal_rates: NDArray[np.float64]
    leak_rates: NDArray[np.float64]


def compute_error_curve(in_scope_scores: ArrayLike, out_of_scope_scores: ArrayLike) -> ErrorCurve:
    """Return the ROC curve of `in_scope_scores` against `out_of_scope_scores`. All scores must be finite."""
    in_scope_count = np.size(in_scope_scores)
    scores = np.concatenate([in_scope_scores, out_of_scope_scores], dtype=float)
    is_in_scope = np.arange(len(scores)) < in_scope_count
    leak_rates, allowed_rates, thresholds = roc_curve(is_in_scope, scores, drop_intermediate=False)
    # From counts, since `1 - allowed_rates` has rounding errors: 1 - 0.95 is greater than 0.05.
    refused_counts = in_scope_count - np.rint(allowed_rates * in_scope_count)
    return ErrorCurve(thresholds, refused_counts / in_scope_count, leak_rates)


def compute_leak_rate(
    in_scope_scores: ArrayLike, out_of_scope_scores: ArrayLike, false_refusal_rate: float = 0.05
) -> float:
    """Return the fraction of `out_of_scope_scores` at or above a threshold.

    The threshold is the highest one that refuses at most `false_refusal_rate` of `in_scope_scores`.
    """
    curve = compute_error_curve(in_scope_scores, out_of_scope_scores)
    return float(curve.leak_rates[curve.false_refusal_rates <= false_refusal_rate][0])


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return `header` and `rows` as a Markdown table. A float is formatted as a percentage, and None as "n/a"."""
    separator = ["---"] * len(header)
    return "".join(f"| {' | '.join(map(_format_cell, row))} |\n" for row in [header, separator, *rows])


def _format_cell(value: object) -> str:
    if value is None:
        return "n/a"
    if isinstance(value, float):
        return f"{value:.1%}"
    return str(value)


def describe_hardware() -> str:
    """Return a description of this machine's GPU, if it has one, and its CPU."""
    cpu_description = f"{os.cpu_count()} {platform.machine()} cores ({torch.backends.cpu.get_cpu_capability()})"
    if torch.cuda.is_available():
        return f"{torch.cuda.get_device_name()}, {cpu_description}"
    return cpu_description


def describe_environment(device: str | None, dtype: str | None) -> dict[str, str]:
    """Return the dtype, hardware and library versions of a run. A `device` or `dtype` of None means the default."""
    return {
        "dtype": dtype or str(select_dtype(device or select_device())).removeprefix("torch."),
        "hardware": describe_hardware(),
        "torch": version("torch"),
        "transformers": version("transformers"),
    }


def write_local_report(output_directory: Path, name: str, settings: dict[str, Any], results: Any, body: str) -> str:
    """Like `write_report`, with this machine's environment added to `settings`."""
    environment = describe_environment(settings.get("device"), settings.get("dtype"))
    return write_report(output_directory, name, settings | environment, results, body)


def write_report(output_directory: Path, name: str, settings: dict[str, Any], results: Any, body: str) -> str:
    """Write `name`.json and `name`.md to `output_directory`, and return the Markdown.

    Both files contain `settings`. The JSON file also contains `results`, and the Markdown file `body`.
    """
    settings_line = "; ".join(f"{key}: {value}" for key, value in settings.items() if value is not None)
    markdown = f"# Benchmark: {name}\n\n{settings_line}.\n\n{body}"
    document = {"settings": settings, "results": results}
    output_directory.mkdir(parents=True, exist_ok=True)
    (output_directory / f"{name}.json").write_text(json.dumps(document, indent=1) + "\n")
    (output_directory / f"{name}.md").write_text(markdown, encoding="utf-8")
    return markdown
