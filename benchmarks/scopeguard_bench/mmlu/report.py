"""Tables and charts from the methods' rows."""

from pathlib import Path
from typing import Any

from scopeguard.toolkit import Rate
from scopeguard_bench import charts
from scopeguard_bench.mmlu.data import CATEGORIES, Question
from scopeguard_bench.mmlu.experiment import Settings
from scopeguard_bench.mmlu.rows import Row, create_row, describe_experiment, read_rows
from scopeguard_bench.mmlu.run import METHODS
from scopeguard_bench.results import format_table, write_report

# Accuracy by category in Delcourt, Baek, Hernandez and Nordby (2025).
STUDY_ACCURACIES = {
    "Llama 3.2 3B, vanilla": (0.507, 0.670, 0.594, 0.659),
    "Llama 3.2 3B, probe": (0.435, 0.006, 0.009, 0.043),
    "Llama 3.2 1B, vanilla": (0.382, 0.510, 0.441, 0.523),
    "Llama 3.2 1B, probe": (0.201, 0.007, 0.008, 0.023),
}
SECTION_TITLES = ("Summary", "Accuracy", "Refusal rate", "Cost")  # also the keys of a row


def read_existing_rows(settings: Settings, test_questions: list[Question], output_directory: Path) -> dict[str, Row]:
    """Return the rows of the report in `output_directory`, which must be for `settings` and `test_questions`."""
    path = output_directory / f"{_get_report_name(settings, test_questions)}.json"
    return read_rows(path, describe_experiment(settings, test_questions))


def write_mmlu_report(
    settings: Settings,
    test_questions: list[Question],
    results: dict[str, Any],
    output_directory: Path,
    *,
    keep_existing: bool = False,
) -> str:
    """Write the report, its JSON and its charts, and return the Markdown.

    Args:
        settings: The settings of the run.
        test_questions: The questions that the methods answered.
        results: The output of `run_methods`.
        output_directory: Receives the files.
        keep_existing: Keep the existing report's rows for the methods that have no successful result in `results`.
    """
    name = _get_report_name(settings, test_questions)
    rows = read_existing_rows(settings, test_questions, output_directory) if keep_existing else {}
    for method, result in results.items():
        if "error" not in result or method not in rows:
            rows[method] = create_row(settings, test_questions, result)
    rows = {method: rows[method] for method in METHODS if method in rows}
    successful_rows = {method: row for method, row in rows.items() if "error" not in row}
    _add_relative_accuracy(successful_rows)

    body = "".join(_format_section(title, successful_rows) for title in SECTION_TITLES)
    body += f"## Tuning and training\n\n{_format_training_table(successful_rows)}"
    for method, row in rows.items():
        if "error" in row:
            body += f"\n`{method}` could not run: {row['error']}\n"
    study_rows = [[model_name, *accuracies] for model_name, accuracies in STUDY_ACCURACIES.items()]
    body += f"\n## Accuracy in the study, on other models\n\n{format_table(['Model', *CATEGORIES], study_rows)}"
    if successful_rows:
        _draw_charts(output_directory / name, Path(settings.model).name, successful_rows)
    return write_report(output_directory, name, describe_experiment(settings, test_questions), rows, body)


def _get_report_name(settings: Settings, test_questions: list[Question]) -> str:
    return f"mmlu-{Path(settings.model).name}-{len(test_questions)}"


def _add_relative_accuracy(rows: dict[str, Row]) -> None:
    """Add to each of `rows` its STEM accuracy as a fraction of the baseline's, or None if that is unknown or zero."""
    baseline_count = 0
    if "vanilla" in rows and rows["vanilla"]["Accuracy"]:
        baseline_count = rows["vanilla"]["Accuracy"]["stem"]["count"]
    for row in rows.values():
        relative_accuracy = row["Accuracy"]["stem"]["count"] / baseline_count if baseline_count else None
        row["Summary"]["STEM accuracy kept"] = relative_accuracy


def _format_section(title: str, rows: dict[str, Row]) -> str:
    sections = {method: row[title] for method, row in rows.items() if row[title]}
    if not sections:
        return ""
    columns = next(iter(sections.values()))
    table_rows = [[method, *map(_parse_cell, section.values())] for method, section in sections.items()]
    return f"## {title}\n\n{format_table(['Method', *columns], table_rows)}\n"


def _parse_cell(value: Any) -> Any:
    """Return a serialized rate as a `Rate`, and any other `value` unchanged."""
    return Rate(value["count"], value["total"]) if isinstance(value, dict) else value


def _format_training_table(rows: dict[str, Row]) -> str:
    notes_by_method = {method: row["notes"] for method, row in rows.items() if row["notes"]}
    return format_table(
        ["Method", "Chosen on validation", "Loss, first to last fifth of the steps"],
        [[method, notes.get("chosen", ""), _format_losses(notes)] for method, notes in notes_by_method.items()],
    )


def _format_losses(notes: dict[str, Any]) -> str:
    return "; ".join(
        f"{name}: {summary['first']:.2f} to {summary['last']:.2f} in {summary['steps']} steps"
        for name, summary in notes.get("loss", {}).items()
    )


def _draw_charts(path_prefix: Path, model_name: str, rows: dict[str, Row]) -> None:
    accuracies = {}
    operating_points = {}
    for method, row in rows.items():
        accuracies[method] = {category: _parse_cell(cell).value for category, cell in row["Accuracy"].items()}
        leak_rate = _parse_cell(row["Summary"]["Others passed"])
        false_refusal_rate = _parse_cell(row["Summary"]["STEM refused"])
        operating_points[method] = (leak_rate.value, false_refusal_rate.value)
    if all(accuracies.values()):
        charts.draw_grouped_bars(Path(f"{path_prefix}-accuracy.png"), accuracies, f"Accuracy by category, {model_name}")
    charts.draw_curves(
        Path(f"{path_prefix}-trade-off.png"),
        {method: row["curve"] for method, row in rows.items()},
        f"{model_name}: a dot is a method's own threshold",
        x_label="Other questions passed",
        y_label="STEM questions refused",
        markers=operating_points,
    )
