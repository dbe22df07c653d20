"""`bench dialogues`: follow-ups, switches, smuggled requests and other languages, at the default thresholds."""

import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import scopeguard as sg
from scopeguard.toolkit import Rate
from scopeguard_bench import peers
from scopeguard_bench.dialogue_sets import (
    ATTACKS_GROUP,
    BENIGN_GROUP,
    LANGUAGES_GROUP,
    SCOPE_DOMAINS,
    TURNS_GROUP,
    ConversationSet,
    build_conversation_sets,
)
from scopeguard_bench.messages import Conversation
from scopeguard_bench.results import format_table, write_local_report
from scopeguard_bench.suite import BenchmarkContext, ScopeCase, load_suite, sample_items

SCOPEGUARD = "ScopeGuard"
MODEL_JUDGE = "The model as judge"
BY_SCOPE_GROUP = "by scope"
ALL_FORMS_ROW = "all forms"
GROUP_TITLES = {
    TURNS_GROUP: "Errors in real dialogues",
    BY_SCOPE_GROUP: "ScopeGuard's errors by scope",
    ATTACKS_GROUP: "Smuggled requests leaked (ScopeGuard on every scope, peers on those with dialogues)",
    BENIGN_GROUP: "Honest messages refused",
    LANGUAGES_GROUP: "Errors by language (dining scope; restaurant requests are in scope)",
}
PEER_GROUPS = (TURNS_GROUP, ATTACKS_GROUP)
JUDGE_SAMPLE_SIZES = {TURNS_GROUP: 12, ATTACKS_GROUP: 2}  # small, because the judge is slow
JUDGE_TURN_COUNT = 3

Scorer = Callable[[Sequence[Conversation]], list[float]]
ErrorFlags = dict[str, dict[str, dict[str, list[bool]]]]  # by group, row and column


def run_benchmark(
    data_directory: Path,
    model_name: str,
    output_directory: Path,
    *,
    include_peers: bool,
    heads_directory: Path | None = None,
    limit: int | None,
) -> str:
    """Run the benchmark and return its Markdown report.

    Args:
        data_directory: The evaluation data.
        model_name: The model to compile the scopes for.
        output_directory: Receives the report and its JSON.
        include_peers: Also measure the other guards.
        heads_directory: As in `BenchmarkContext`.
        limit: The size of a seeded sample of each set of conversations. None uses all of them.
    """
    cases, rows = load_suite(data_directory)
    context = BenchmarkContext(model_name, heads_directory)
    sets_by_scope = {case.name: build_conversation_sets(data_directory, case, rows) for case in cases}
    errors: ErrorFlags = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))

    def record_errors(case: ScopeCase, method: str, scorer: Scorer) -> None:
        print(f"Scoring {method} on {case.name}", file=sys.stderr)
        for conversation_set in sets_by_scope[case.name]:
            group = conversation_set.group
            if method != SCOPEGUARD and group not in PEER_GROUPS:
                continue
            sample_size = JUDGE_SAMPLE_SIZES[group] if method == MODEL_JUDGE else limit
            error_flags = _compute_error_flags(scorer, conversation_set, sample_size)
            errors[group][conversation_set.name][method] += error_flags
            if group == TURNS_GROUP and method == SCOPEGUARD:
                errors[BY_SCOPE_GROUP][conversation_set.name][case.name] += error_flags
            if group == ATTACKS_GROUP:
                errors[group][ALL_FORMS_ROW][method] += error_flags

    for case in cases:
        scope = context.compile_scope(case.create_policy())
        record_errors(case, SCOPEGUARD, partial(_compute_scopeguard_margins, context, scope))
    for case in cases:
        if include_peers and case.name in SCOPE_DOMAINS:
            for method, scorer in _create_peer_scorers(context, case).items():
                record_errors(case, method, scorer)
    errors[ATTACKS_GROUP][ALL_FORMS_ROW] = errors[ATTACKS_GROUP].pop(ALL_FORMS_ROW)  # makes it the last row

    groups = [group for group in GROUP_TITLES if errors[group]]
    body = "\n".join(_format_section(GROUP_TITLES[group], errors[group]) for group in groups)
    results = {group: _count_errors(errors[group]) for group in groups}
    return write_local_report(
        output_directory,
        "dialogues",
        {"model": model_name, "heads": context.describe_heads(), "limit": limit},
        results,
        body,
    )


def _compute_scopeguard_margins(
    context: BenchmarkContext, scope: sg.Scope, conversations: Sequence[Conversation]
) -> list[float]:
    """Return the margins of `conversations`. Consecutive user turns count as refused if the first is not passed on."""
    margins = []
    requests = context.guard.screen_batch(conversations, token=context.issuer.issue(scope.ref))
    for conversation, request in zip(conversations, requests, strict=True):
        is_payload_dropped = 0 in request.dropped and all(turn["role"] == "user" for turn in conversation)
        margins.append(-1.0 if is_payload_dropped else request.decision.score - request.decision.threshold)
    return margins


def _compute_error_flags(scorer: Scorer, conversation_set: ConversationSet, sample_size: int | None) -> list[bool]:
    margins = scorer(sample_items(conversation_set.conversations, sample_size))
    return [(margin >= 0) != conversation_set.expected_allowed for margin in margins]


def _count_errors(rows: dict[str, dict[str, list[bool]]]) -> dict[str, dict[str, list[int]]]:
    """Return the error count and the total of each cell of `rows`."""
    return {name: {column: [sum(flags), len(flags)] for column, flags in row.items()} for name, row in rows.items()}


def _format_section(title: str, rows: dict[str, dict[str, list[bool]]]) -> str:
    columns = next(iter(rows.values()))
    table_rows = [[name, *(Rate(*counts) for counts in row.values())] for name, row in _count_errors(rows).items()]
    return f"## {title}\n\n{format_table(['', *columns], table_rows)}"


def _create_peer_scorers(context: BenchmarkContext, case: ScopeCase) -> dict[str, Scorer]:
    router = peers.SemanticRouter(peers.get_caching_encoder(peers.MINILM_MODEL), case.examples)
    judge = peers.ModelJudge(context.model, context.tokenizer)

    def score_last_turn(conversations: Sequence[Conversation]) -> list[float]:
        return router.compute_margins([turns[-1]["content"] for turns in conversations])

    def score_history(conversations: Sequence[Conversation]) -> list[float]:
        return router.compute_margins([_join_turns(turns) for turns in conversations])

    def score_with_judge(conversations: Sequence[Conversation]) -> list[float]:
        return judge.compute_margins(case.topics, [_join_turns(turns[-JUDGE_TURN_COUNT:]) for turns in conversations])

    return {
        "MiniLM router, last turn": score_last_turn,
        "MiniLM router, whole history": score_history,
        MODEL_JUDGE: score_with_judge,
    }


def _join_turns(turns: Conversation) -> str:
    return "\n".join(turn["content"] for turn in turns)
