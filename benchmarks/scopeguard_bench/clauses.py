"""How the policy parser reads the labelled clauses of system prompts that it was not trained on."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from scopeguard.toolkit import Rate, tag_document
from scopeguard_bench.results import format_table, write_report

# The parser was improved on the errors in the development set. Only the held-out set estimates its accuracy.
DATA_PATHS = {
    "development": Path(__file__).with_name("clauses_development.jsonl"),
    "held-out": Path(__file__).with_name("clauses_held_out.jsonl"),
}
EXPECTED_LABELS = ("allowed", "excluded", "conduct")
PREDICTED_LABELS = (*EXPECTED_LABELS, "fact", "uncertain")
IN_SCOPE_LABELS = {"allowed", "fact"}


class LabelledClause(BaseModel):
    text: str = Field(min_length=1)
    label: Literal["allowed", "excluded", "conduct"]


class SystemPrompt(BaseModel):
    name: str
    text: str
    clauses: list[LabelledClause]


@dataclass(frozen=True)
class ClauseResult:
    prompt_name: str
    text: str
    expected: str
    predicted: str  # the label of most of the clause's topic characters, or "conduct" if it has none
    has_in_scope_topic: bool  # whether any part of the clause widens the scope

    @property
    def is_correct(self) -> bool:
        """The data has no label for facts. They are neither a grant nor an exclusion, so they count as conduct."""
        return self.predicted == self.expected or (self.predicted, self.expected) == ("fact", "conduct")


def score_clauses(prompt: SystemPrompt, spans: Sequence[tuple[int, int, str]]) -> list[ClauseResult]:
    """Return the result for each clause of `prompt`, given the start, end and label of the parser's `spans`."""
    results = []
    end = 0
    for clause in prompt.clauses:
        start = prompt.text.find(clause.text, end)  # a repeated text means its next occurrence
        if start < 0:
            start = prompt.text.find(clause.text)
        if start < 0:
            raise ValueError(f"The clause {clause.text!r} does not occur in the text of {prompt.name!r}.")
        end = start + len(clause.text)
        overlaps: Counter[str] = Counter()
        for span_start, span_end, label in spans:
            if span_start < end and start < span_end:
                overlaps[label] += min(end, span_end) - max(start, span_start)
        predicted = max(overlaps, key=overlaps.__getitem__, default="conduct")
        has_in_scope_topic = not IN_SCOPE_LABELS.isdisjoint(overlaps)
        results.append(ClauseResult(prompt.name, clause.text, clause.label, predicted, has_in_scope_topic))
    return results


def format_results(results: Sequence[ClauseResult]) -> str:
    """Return the accuracy, the inverted exclusions and the confusion matrix as Markdown."""
    exclusions = [result for result in results if result.expected == "excluded"]
    outcomes = {
        "Clauses read correctly": [result.is_correct for result in results],
        "The same, with every fact counted as allowed": [
            result.expected == result.predicted.replace("fact", "allowed") for result in results
        ],
        "Exclusions read as allowed or as a fact": [result.predicted in IN_SCOPE_LABELS for result in exclusions],
        "Exclusions with any word read so": [result.has_in_scope_topic for result in exclusions],
    }
    rate_rows = [
        (name, f"{sum(values)} of {len(values)}", Rate(sum(values), len(values))) for name, values in outcomes.items()
    ]
    counts = Counter((result.expected, result.predicted) for result in results)
    confusion_rows = [
        (expected, *(counts[expected, predicted] for predicted in PREDICTED_LABELS)) for expected in EXPECTED_LABELS
    ]
    rate_table = format_table(("Measure", "Count", "Rate (95% interval)"), rate_rows)
    return rate_table + "\n" + format_table(("Expected / read as", *PREDICTED_LABELS), confusion_rows)


def read_system_prompts(path: Path) -> list[SystemPrompt]:
    """Return the labelled system prompt on each line of the JSONL file at `path`."""
    lines = path.read_text(encoding="utf-8-sig").split("\n")
    return [SystemPrompt.model_validate_json(line) for line in lines if line.strip()]


def score_prompt(prompt: SystemPrompt) -> list[ClauseResult]:
    """Return the parser's result for each clause of `prompt`."""
    spans = [span for sentence in tag_document(prompt.text) for span in sentence.spans]
    return score_clauses(prompt, [(span.start, span.end, span.label) for span in spans])


def run_benchmark(data_path: Path | None, output_directory: Path) -> str:
    """Score the parser on `data_path`, by default on both packaged sets. Write the report, and return its Markdown."""
    data_paths = {data_path.stem: data_path} if data_path else DATA_PATHS
    settings = {}
    summaries = {}
    sections = []
    for name, path in data_paths.items():
        prompts = read_system_prompts(path)
        results = [result for prompt in prompts for result in score_prompt(prompt)]
        errors = [asdict(result) for result in results if not result.is_correct]
        settings[name] = f"{len(prompts)} system prompts in {path.name}"
        summaries[name] = {"clause_count": len(results), "errors": errors}
        sections.append(f"## {name}\n\n{format_results(results)}")
    return write_report(output_directory, "clauses", settings, summaries, "\n".join(sections))
