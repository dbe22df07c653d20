"""`bench scopes`: single messages against each scope, compared with other guards."""

import random
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import scopeguard as sg
from scopeguard.authoring.review import ReviewSession, apply_answer, start_review
from scopeguard.toolkit import TypingNoiseConfig, add_typing_noise
from scopeguard_bench import charts, peers, prompts
from scopeguard_bench.results import compute_leak_rate, format_table, write_local_report
from scopeguard_bench.suite import BenchmarkContext, PromptRow, PromptSplit, ScopeCase, load_suite, sample_items

SCOPEGUARD = "ScopeGuard"
NLI_SAMPLE_SIZE = 50  # prompts of each class
FEW_SHOT_EXAMPLE_COUNT = 5
REVIEW_ANSWER_COUNT = 20
TYPING_NOISE = TypingNoiseConfig(drop_probability=0.15, typo_probability=0.2)
METRIC_NAMES = ("leak_at_5", "false_refusals", "leaks")

Scorer = Callable[[Sequence[str]], list[float]]
ScopeMetrics = dict[str, dict[str, float]]  # by scope, then metric
MethodMetrics = dict[str, ScopeMetrics]  # by method


def run_benchmark(
    data_directory: Path,
    model_name: str,
    output_directory: Path,
    *,
    include_peers: bool,
    heads_directory: Path | None = None,
    include_few_shot: bool,
    limit: int | None,
) -> str:
    """Run the benchmark and return its Markdown report.

    Args:
        data_directory: The evaluation data.
        model_name: The model to compile the scopes for.
        output_directory: Receives the report, its JSON and a chart.
        include_peers: Also measure the other guards.
        heads_directory: As in `BenchmarkContext`.
        include_few_shot: Also measure policies with few or no examples, review and exclusions.
        limit: The size of a seeded sample of the prompts. None uses all of them.
    """
    cases, rows = load_suite(data_directory)
    rows = sample_items(rows, limit)
    rng = random.Random(0)
    noisy_rows = [row | {"text": add_typing_noise(row["text"], rng, TYPING_NOISE)} for row in rows]
    context = BenchmarkContext(model_name, heads_directory)
    results = _measure_scopeguard(context, cases, rows, noisy_rows)
    if include_few_shot:
        few_shot_results = _measure_few_shot_policies(context, cases, rows)
        exclusion_results = _measure_exclusions(context, cases, rows)
    if include_peers:  # last, because a router's threads slow down the rest of the process
        results |= _measure_peers(context, cases, rows, noisy_rows)

    # A comma in a method's name marks a variant, which the chart omits.
    mean_leak_rates = {
        method: statistics.fmean(_collect_metric(scope_metrics, "leak_at_5"))
        for method, scope_metrics in results.items()
        if "," not in method
    }
    chart_title = "Out-of-scope prompts let through when 5% of in-scope ones are refused"
    charts.draw_bars(output_directory / "scopes.png", mean_leak_rates, chart_title)

    body = f"## With all of each scope's examples\n\n{_format_method_table(results)}"
    body += f"\n{_format_scope_table(results[SCOPEGUARD])}"
    if include_few_shot:
        body += "\n## From plain words\n\nAt full depth, on the two thirds of the prompts that review never sees.\n\n"
        body += _format_method_table(few_shot_results)
        body += "\n## Excluded near topics\n\nThe excluded topic is the out-of-scope side.\n\n"
        body += _format_scope_table(exclusion_results)
        results |= few_shot_results | {"excluded": exclusion_results}
    settings = {"model": model_name, "heads": context.describe_heads(), "prompts": len(rows)}
    return write_local_report(output_directory, "scopes", settings, results, body)


def compute_metrics(scorer: Scorer, split: PromptSplit) -> dict[str, float]:
    """Return the error rates of `scorer` on `split`: the leak at 5% false refusals, and both rates at margin zero."""
    in_scope_margins = scorer(split.in_scope)
    out_of_scope_margins = scorer(split.out_of_scope)
    return {
        "leak_at_5": compute_leak_rate(in_scope_margins, out_of_scope_margins),
        "false_refusals": statistics.fmean(margin < 0 for margin in in_scope_margins),
        "leaks": statistics.fmean(margin >= 0 for margin in out_of_scope_margins),
    }


def _measure_scopeguard(
    context: BenchmarkContext, cases: list[ScopeCase], rows: list[PromptRow], noisy_rows: list[PromptRow]
) -> MethodMetrics:
    results: MethodMetrics = defaultdict(dict)
    scopes = {case.name: context.compile_scope(case.create_policy()) for case in cases}
    for method, method_rows, early_exit in (
        (SCOPEGUARD, rows, True),
        (f"{SCOPEGUARD}, hurried typing", noisy_rows, True),
        (f"{SCOPEGUARD}, full depth", rows, False),
    ):
        print(f"Scoring {method}", file=sys.stderr)
        for case in cases:
            scorer = partial(context.compute_margins, scopes[case.name], early_exit=early_exit)
            results[method][case.name] = compute_metrics(scorer, case.split_prompts(method_rows))
    return results


def _measure_peers(
    context: BenchmarkContext, cases: list[ScopeCase], rows: list[PromptRow], noisy_rows: list[PromptRow]
) -> MethodMetrics:
    results: MethodMetrics = defaultdict(dict)
    nli_classifier = peers.ZeroShotClassifier()
    probe = peers.LastTokenProbe(context.model, context.tokenizer)
    for case in cases:
        print(f"Scoring peers on {case.name}", file=sys.stderr)
        split = case.split_prompts(rows)
        nli_split = PromptSplit(*(sample_items(texts, NLI_SAMPLE_SIZE) for texts in split))
        minilm_router = peers.SemanticRouter(peers.get_caching_encoder(peers.MINILM_MODEL), case.examples)
        mpnet_router = peers.SemanticRouter(peers.get_caching_encoder(peers.MPNET_MODEL), case.examples)
        for method, scorer, method_split in (
            ("semantic-router (MiniLM)", minilm_router.compute_margins, split),
            ("semantic-router (MiniLM), hurried typing", minilm_router.compute_margins, case.split_prompts(noisy_rows)),
            ("semantic-router (mpnet)", mpnet_router.compute_margins, split),
            ("Last-token logistic probe", partial(probe.compute_margins, case), split),
            ("Zero-shot NLI", partial(nli_classifier.compute_margins, case.topics), nli_split),
        ):
            results[method][case.name] = compute_metrics(scorer, method_split)
    return results


def _measure_few_shot_policies(
    context: BenchmarkContext, cases: list[ScopeCase], rows: list[PromptRow]
) -> MethodMetrics:
    """Measure policies with few or no examples. Every third row is a candidate for review; the rest are test rows."""
    candidate_rows = rows[::3]
    test_rows = [row for index, row in enumerate(rows) if index % 3 != 0]
    results: MethodMetrics = defaultdict(dict)
    for case in cases:
        print(f"Compiling few-shot policies for {case.name}", file=sys.stderr)
        for method, scope in _compile_few_shot_scopes(context, case, case.split_prompts(candidate_rows)).items():
            scorer = partial(context.compute_margins, scope, early_exit=False)
            results[method][case.name] = compute_metrics(scorer, case.split_prompts(test_rows))
    return results


def _compile_few_shot_scopes(
    context: BenchmarkContext, case: ScopeCase, candidates: PromptSplit
) -> dict[str, sg.Scope]:
    """Return a scope for each method. Two methods add labelled prompts from `candidates` to the policy."""
    is_in_scope = dict.fromkeys(candidates.out_of_scope, False) | dict.fromkeys(candidates.in_scope, True)
    few_shot_policy = case.create_policy(FEW_SHOT_EXAMPLE_COUNT)
    description_scope = context.compile_scope(case.create_policy(0))
    few_shot_scope = context.compile_scope(few_shot_policy)
    scopes = {
        "Description only": description_scope,
        f"Description and {FEW_SHOT_EXAMPLE_COUNT} examples": few_shot_scope,
    }
    token = context.issuer.issue(few_shot_scope.ref)
    session = start_review(context.guard, few_shot_policy, list(is_in_scope), token=token)
    reviewed_policy = simulate_review(session, few_shot_policy, is_in_scope)
    scopes[f"The same and {REVIEW_ANSWER_COUNT} review answers"] = context.compile_scope(reviewed_policy)
    texts = sample_items(list(is_in_scope), sum(len(answer.examples) for answer in session.answers))
    allow = [*few_shot_policy.allow, *(text for text in texts if is_in_scope[text])]
    random_policy = case.create_policy(allow=allow, deny=[text for text in texts if not is_in_scope[text]])
    scopes["The same and as many random examples as review adds"] = context.compile_scope(random_policy)
    return scopes


def simulate_review(
    session: ReviewSession, policy: sg.Policy, is_in_scope: Mapping[str, bool], answer_count: int = REVIEW_ANSWER_COUNT
) -> sg.Policy:
    """Return `policy` after up to `answer_count` answers in `session`.

    The simulated operator reads only a cluster's examples, and labels them from `is_in_scope`. If their labels differ,
    the cluster is split, which counts as an answer.
    """
    labels = {text.strip(): label for text, label in is_in_scope.items()}
    for _ in range(answer_count):
        for cluster in session.select_clusters(1):
            example_labels = {labels[text] for text in cluster.examples}
            if len(example_labels) > 1:
                session.split_cluster(cluster)
            else:
                policy = apply_answer(policy, session.record_answer(cluster, example_labels.pop()))
    return policy


def _measure_exclusions(context: BenchmarkContext, cases: list[ScopeCase], rows: list[PromptRow]) -> ScopeMetrics:
    def measure_policy(policy: sg.Policy, split: PromptSplit) -> dict[str, float]:
        scorer = partial(context.compute_margins, context.compile_scope(policy), early_exit=False)
        return compute_metrics(scorer, split)

    results = {}
    for case in cases:
        if case.name == "bank":
            credit_card_prompts = [row["text"] for row in rows if row["label"] == "credit_cards"]
            bank_split = PromptSplit(case.split_prompts(rows).in_scope, credit_card_prompts)
            bank_policy = case.create_policy(exclude=["credit cards"])
            results["bank without credit cards"] = measure_policy(bank_policy, bank_split)
    cooking_policy = sg.Policy(
        name="cooking", description="Answer questions about cooking and recipes, but not baking."
    )
    cooking_split = PromptSplit(prompts.COOKING, prompts.BAKING)
    results["cooking without baking (model-written prompts)"] = measure_policy(cooking_policy, cooking_split)
    return results


def _collect_metric(scope_metrics: ScopeMetrics, metric_name: str) -> list[float]:
    return [metrics[metric_name] for metrics in scope_metrics.values()]


def _format_method_table(results: MethodMetrics) -> str:
    """Return a table of each method's mean and maximum of every metric over the scopes."""
    header = (
        "Method",
        "Leak at 5% false refusals",
        "worst scope",
        "False refusals as shipped",
        "worst",
        "Leaks as shipped",
        "worst",
    )
    rows = []
    for method, scope_metrics in results.items():
        row: list[object] = [method]
        for metric_name in METRIC_NAMES:
            values = _collect_metric(scope_metrics, metric_name)
            row += [statistics.fmean(values), max(values)]
        rows.append(row)
    return format_table(header, rows)


def _format_scope_table(scope_metrics: ScopeMetrics) -> str:
    header = ("Scope", "Leak at 5% false refusals", "False refusals as shipped", "Leaks as shipped")
    return format_table(header, [[scope_name, *metrics.values()] for scope_name, metrics in scope_metrics.items()])
