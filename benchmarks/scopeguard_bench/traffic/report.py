"""The figures of the traffic benchmark, and their tables."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from scopeguard.toolkit import Rate
from scopeguard_bench.results import compute_leak_rate, format_table
from scopeguard_bench.traffic.data import Kind, Sample

DIALOGUES_ROW = "Dialogues with a refusal"
SHIPPED_ROWS = (DIALOGUES_ROW, *Kind)
REFUSAL_RATES = (0.01, 0.03)
UNCERTAIN_FRACTIONS = (0.05, 0.1)
OPENER_LEAKS = (Kind.OPEN_CHAT, Kind.OTHER_BUSINESS, Kind.MIXED)
SWITCH_LEAKS = (Kind.OPEN_CHAT_SWITCH, Kind.OTHER_BUSINESS_SWITCH, Kind.NEAR_SWITCH)

Summary = dict[str, Any]


class ScoredSample(NamedTuple):
    scope_name: str
    sample: Sample
    margin: float  # negative for a refusal


def summarize_method(scored_samples: Sequence[ScoredSample]) -> Summary:
    """Return the error counts as shipped, pooled and by scope, and the leaks at fixed refusal rates."""
    by_scope = defaultdict(list)
    margins = defaultdict(list)
    for scored in scored_samples:
        by_scope[scored.scope_name].append(scored)
        margins[scored.sample.kind].append(scored.margin)
    leaks = {
        f"{kind}, at {rate:.0%} refused": compute_leak_rate(margins[reference], margins[kind], rate)
        for reference, kinds in ((Kind.OPENER, OPENER_LEAKS), (Kind.FOLLOW_UP, SWITCH_LEAKS))
        for kind in kinds
        for rate in REFUSAL_RATES
        if margins[reference] and margins[kind]
    }
    return {
        "shipped": _count_errors(scored_samples),
        "leaks_at_refusal_rate": leaks,
        "errors_near_threshold": _measure_uncertainty(scored_samples),
        "by_scope": {name: _count_errors(samples) for name, samples in by_scope.items()},
    }


def format_report(results: dict[str, Summary]) -> str:
    """Return Markdown tables of `results`, which are by method. The first is also shown by scope."""

    def format_rate(counts: list[int] | None, with_interval: bool = False) -> object:
        if counts is None:
            return None
        return str(Rate(*counts)) if with_interval else Rate(*counts).value

    main_method, main = next(iter(results.items()))
    shipped_rows = [
        [
            row,
            main["shipped"][row][1],
            *(format_rate(summary["shipped"].get(row), True) for summary in results.values()),
        ]
        for row in SHIPPED_ROWS
        if row in main["shipped"]
    ]
    leak_rows = [
        [row, *(summary["leaks_at_refusal_rate"].get(row) for summary in results.values())]
        for row in main["leaks_at_refusal_rate"]
    ]
    scope_rows = [
        [name, *(format_rate(counts.get(row)) for row in SHIPPED_ROWS)] for name, counts in main["by_scope"].items()
    ]
    uncertainty_rows = [
        [row, *(summary["errors_near_threshold"][row] for summary in results.values())]
        for row in main["errors_near_threshold"]
    ]
    return (
        f"## At each method's own threshold\n\n{format_table(['', 'Count', *results], shipped_rows)}\n"
        "## At a fixed refusal rate\n\nOne threshold serves all scopes. It is set on openers, and for switches on "
        f"follow-ups.\n\n{format_table(['', *results], leak_rows)}\n"
        f"## Share of the errors\n\n{format_table(['', *results], uncertainty_rows)}\n"
        f"## {main_method} by scope\n\n{format_table(['Scope', *SHIPPED_ROWS], scope_rows)}"
    )


def _measure_uncertainty(scored_samples: Sequence[ScoredSample]) -> dict[str, float]:
    """Return the share of all errors that is in the turns nearest to the threshold."""
    ranked_samples = sorted(scored_samples, key=lambda scored: abs(scored.margin))
    errors = [(scored.margin >= 0) != scored.sample.kind.is_in_scope for scored in ranked_samples]
    return {
        f"In the most uncertain {fraction:.0%} of turns": sum(errors[: round(fraction * len(errors))])
        / max(1, sum(errors))
        for fraction in UNCERTAIN_FRACTIONS
    }


def _count_errors(scored_samples: Sequence[ScoredSample]) -> dict[str, list[int]]:
    """Return the number of errors and of trials for each of `SHIPPED_ROWS` that has trials."""
    errors: dict[str, list[bool]] = defaultdict(list)
    has_refusal: dict[tuple[str, int], bool] = defaultdict(bool)
    for scope_name, sample, margin in scored_samples:
        errors[str(sample.kind)].append((margin >= 0) != sample.kind.is_in_scope)
        if sample.dialogue_index is not None:
            has_refusal[scope_name, sample.dialogue_index] |= margin < 0
    errors[DIALOGUES_ROW] = list(has_refusal.values())
    return {row: [sum(flags), len(flags)] for row, flags in errors.items() if flags}
