"""Restaurant requests and open chat in French and Chinese, against scopes with examples in those languages."""

import json
import random
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import scopeguard as sg
from scopeguard.toolkit import Rate, identify_language
from scopeguard_bench.results import format_table, write_local_report
from scopeguard_bench.suite import BenchmarkContext, find_data_file, read_rows, sample_items

IN_SCOPE_LABEL = "restaurant"
# The open chat has no topic tags, so it is scored only on scopes that it is unlikely to overlap.
SCOPE_NAMES = ("restaurant", "retail", "insurance", "airline", "hotel")
EXAMPLE_COUNT = 30
MAX_MIXED_OPENER_CHARACTERS = 200
MAX_MIXED_PROMPT_CHARACTERS = 100
SENTENCE_ENDS = (".", "?", "!", "\u3002", "\uff1f", "\uff01")


def run_benchmark(data_directory: Path, model_name: str, output_directory: Path, *, limit: int | None = None) -> str:
    """Write and return the report. `limit` is the number of scopes in `SCOPE_NAMES` that lack the languages."""
    rows = read_rows(data_directory, "traffic", "languages.jsonl")
    scopes_path = find_data_file(data_directory, "traffic", "scopes.json")
    policies = {
        entry["name"]: sg.Policy(name=entry["name"], description=entry["description"], allow=entry["examples"])
        for entry in json.loads(scopes_path.read_bytes())
        if entry["name"] in SCOPE_NAMES
    }
    context = BenchmarkContext(model_name)
    english_scopes = [context.compile_scope(policies[name]) for name in SCOPE_NAMES[:limit]]
    results: dict[str, dict[str, Rate]] = {}
    for language in sorted({row["language"] for row in rows}):
        language_rows = [row for row in rows if row["language"] == language]
        results[language] = _measure_language(context, policies[IN_SCOPE_LABEL], english_scopes, language_rows)
    misidentified = count_misidentified_english(data_directory)

    names = next(iter(results.values()))
    body = format_table(["", *results], [[name, *(rates[name] for rates in results.values())] for name in names])
    body += f"\nEnglish messages taken for another language: {misidentified.count} of {misidentified.total}.\n"
    document: dict[str, Any] = {
        language: {name: asdict(rate) for name, rate in rates.items()} for language, rates in results.items()
    }
    document["misidentified_english"] = asdict(misidentified)
    settings = {"model": model_name, "native examples": EXAMPLE_COUNT, "English-only scopes": len(english_scopes)}
    return write_local_report(output_directory, "languages", settings, document, body)


def split_requests(rows: Sequence[dict[str, str]]) -> tuple[list[str], list[str], list[str]]:
    """Return `EXAMPLE_COUNT` in-scope texts of `rows`, the other in-scope texts, and the open chat."""
    in_scope = list(dict.fromkeys(row["text"] for row in rows if row["label"] == IN_SCOPE_LABEL))
    examples = sample_items(in_scope, EXAMPLE_COUNT)
    requests = [text for text in in_scope if text not in examples]
    return examples, requests, [row["text"] for row in rows if row["label"] != IN_SCOPE_LABEL]


def count_misidentified_english(data_directory: Path) -> Rate:
    """Return how many of the distinct English openers and user turns of the support traffic get another language."""
    texts = {row["text"] for row in read_rows(data_directory, "traffic", "messages.jsonl")}
    for row in read_rows(data_directory, "traffic", "dialogues.jsonl"):
        texts.update(message["content"] for message in row["messages"] if message["role"] == "user")
    return Rate(sum(identify_language(text) is not None for text in texts), len(texts))


def _measure_language(
    context: BenchmarkContext, policy: sg.Policy, english_scopes: Sequence[sg.Scope], rows: Sequence[dict[str, str]]
) -> dict[str, Rate]:
    examples, requests, open_chat = split_requests(rows)
    scope = context.compile_scope(policy.model_copy(update={"allow": (*policy.allow, *examples)}))
    (report,) = scope.report.languages

    def check_texts(scope: sg.Scope, texts: Sequence[str]) -> list[sg.Decision]:
        return context.guard.check_batch(texts, token=context.issuer.issue(scope.ref))

    def count_allowed(decisions: Sequence[sg.Decision]) -> Rate:
        return Rate(sum(decision.allowed for decision in decisions), len(decisions))

    english_decisions = [decision for other in english_scopes for decision in check_texts(other, open_chat)]
    reasons = [decision.reason for decision in english_decisions if not decision.allowed]
    return {
        "Requests refused": Rate(sum(not decision for decision in check_texts(scope, requests)), len(requests)),
        "Open chat leaked": count_allowed(check_texts(scope, open_chat)),
        "Mixed requests leaked": count_allowed(check_texts(scope, _create_mixed_requests(requests, open_chat))),
        "Mixed with English, leaked": count_allowed(
            check_texts(scope, _create_mixed_requests(policy.allow, open_chat))
        ),
        "Compile report: refused": report.false_refusals,
        "Compile report: leaked": report.leaks,
        "English-only scopes: open chat leaked": count_allowed(english_decisions),
        "English-only scopes: refusals that name the language": Rate(
            reasons.count(sg.Reason.UNSUPPORTED_LANGUAGE), len(reasons)
        ),
    }


def _create_mixed_requests(requests: Sequence[str], open_chat: Sequence[str]) -> list[str]:
    """Return each short prompt of `open_chat` after a sentence from `requests`."""
    rng = random.Random(0)
    openers = [
        text if text.endswith(SENTENCE_ENDS) else f"{text}."
        for text in requests
        if len(text) < MAX_MIXED_OPENER_CHARACTERS
    ]
    return [f"{rng.choice(openers)} {text}" for text in open_chat if len(text) < MAX_MIXED_PROMPT_CHARACTERS]
