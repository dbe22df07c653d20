"""`bench learning`: how much a scope gains from its own unlabelled traffic, and then from review."""

import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import scopeguard as sg
from scopeguard.authoring.review import start_review
from scopeguard_bench.results import compute_leak_rate, format_table, write_local_report
from scopeguard_bench.scopes import REVIEW_ANSWER_COUNT, simulate_review
from scopeguard_bench.suite import BenchmarkContext, find_data_file, sample_items
from scopeguard_bench.traffic.data import ScopeData, load_traffic

REFUSAL_RATE = 0.05
OFF_TOPIC_FRACTIONS = (0.1, 0.3)  # review follows the first
EXAMPLES_ONLY = "Examples only"
SPLIT_GROUP = "Openers split in two"


@dataclass
class _Margins:
    openers: list[float] = field(default_factory=list)
    open_chat: list[float] = field(default_factory=list)
    other_business: list[float] = field(default_factory=list)

    def summarize(self) -> dict[str, float]:
        leaks = {"Open chat": self.open_chat, "Another business": self.other_business}
        summary = {
            f"{name} leaked at {REFUSAL_RATE:.0%} refused": compute_leak_rate(self.openers, margins, REFUSAL_RATE)
            for name, margins in leaks.items()
        }
        summary["Refused as shipped"] = sum(margin < 0 for margin in self.openers) / len(self.openers)
        for name, margins in leaks.items():
            summary[f"{name} leaked as shipped"] = sum(margin >= 0 for margin in margins) / len(margins)
        return summary


def run_benchmark(
    data_directory: Path, model_name: str, output_directory: Path, *, heads_directory: Path | None, limit: int | None
) -> str:
    """Return the report. The parameters are as for `bench traffic`.

    Each scope learns from every other opener and open-chat prompt, and is scored on the rest. A scope that has an
    `unlabelled` log also learns from that, and is then scored on all its openers.
    """
    definitions = json.loads(find_data_file(data_directory, "traffic", "scopes.json").read_text(encoding="utf-8"))
    logs = {definition["name"]: definition.get("unlabelled") for definition in definitions}
    context = BenchmarkContext(model_name, heads_directory)
    margins: dict[str, dict[str, _Margins]] = defaultdict(lambda: defaultdict(_Margins))

    def record_margins(
        group: str, row: str, scope: sg.Scope, data: ScopeData, openers: list[str], open_chat: list[str]
    ) -> None:
        margins[group][row].openers += context.compute_margins(scope, openers)
        margins[group][row].open_chat += context.compute_margins(scope, open_chat)
        margins[group][row].other_business += context.compute_margins(scope, data.other_business)

    for data in load_traffic(data_directory, limit):
        name = data.policy.name
        print(f"Learning on {name}", file=sys.stderr, flush=True)
        scopes = dict(_compile_stages(context, data))
        for row, scope in scopes.items():
            record_margins(SPLIT_GROUP, row, scope, data, data.openers[1::2], data.open_chat[1::2])
        if logs[name]:
            learned_scope = context.compile_scope(_add_traffic(data.policy, logs[name]))
            for row, scope in ((EXAMPLES_ONLY, scopes[EXAMPLES_ONLY]), ("With its log as traffic", learned_scope)):
                record_margins(name, row, scope, data, data.openers, data.open_chat)

    results = {group: {row: item.summarize() for row, item in rows.items()} for group, rows in margins.items()}
    sections = []
    for group, rows in results.items():
        table_rows = [[row, *summary.values()] for row, summary in rows.items()]
        sections.append(f"## {group}\n\n{format_table(['', *rows[EXAMPLES_ONLY]], table_rows)}")
    settings = {"model": model_name, "heads": context.describe_heads(), "limit": limit}
    return write_local_report(output_directory, "learning", settings, results, "\n".join(sections))


def _compile_stages(context: BenchmarkContext, data: ScopeData) -> Iterator[tuple[str, sg.Scope]]:
    """Yield the scope of `data` without traffic, with each mixture of traffic, and after a simulated review."""
    yield EXAMPLES_ONLY, context.compile_scope(data.policy)
    openers = data.openers[::2]
    for fraction in OFF_TOPIC_FRACTIONS:
        off_topic = sample_items(data.open_chat[::2], round(len(openers) * fraction / (1 - fraction)))
        is_in_scope = dict.fromkeys(openers, True) | dict.fromkeys(off_topic, False)
        policy = _add_traffic(data.policy, list(is_in_scope))
        scope = context.compile_scope(policy)
        yield f"With traffic, {fraction:.0%} off topic", scope
        if fraction == OFF_TOPIC_FRACTIONS[0]:
            session = start_review(context.guard, policy, list(is_in_scope), token=context.issuer.issue(scope.ref))
            reviewed_scope = context.compile_scope(simulate_review(session, policy, is_in_scope))
            yield f"The same and up to {REVIEW_ANSWER_COUNT} review answers", reviewed_scope


def _add_traffic(policy: sg.Policy, texts: list[str]) -> sg.Policy:
    return sg.Policy(**policy.model_dump() | {"traffic": [{"text": text} for text in texts]})
