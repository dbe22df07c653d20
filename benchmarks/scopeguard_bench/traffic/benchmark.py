"""`bench traffic`: refusals and leaks on real and role-played support traffic, beside other guards."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import scopeguard as sg
from scopeguard_bench.messages import Conversation
from scopeguard_bench.results import write_local_report
from scopeguard_bench.suite import BenchmarkContext, sample_items
from scopeguard_bench.traffic.data import Kind, Sample, create_samples, load_traffic
from scopeguard_bench.traffic.report import ScoredSample, format_report, summarize_method

SCOPEGUARD = "ScopeGuard"
WITHOUT_ENCODER = "ScopeGuard without the sentence encoder"
BASELINE = "ScopeGuard, stored baseline"
MODEL_JUDGE = "The model as judge"
JUDGE_SAMPLE_COUNT = 1  # of each kind for each scope, because the judge is slow
JUDGE_TURN_COUNT = 3

Scorer = Callable[[Sequence[Conversation]], list[float]]
CreateScorer = Callable[[sg.Policy], Scorer]


def run_benchmark(
    data_directory: Path,
    model_name: str,
    output_directory: Path,
    *,
    heads_directory: Path | None,
    baseline_store: Path | None,
    setfit_model: str | None,
    include_scopeguard: bool,
    include_peers: bool,
    limit: int | None,
) -> str:
    """Score every method on the traffic suite in `data_directory`, and return the report.

    Args:
        data_directory: The evaluation data.
        model_name: The model that scopes are compiled for.
        output_directory: Where the report is written.
        heads_directory: The output of `bench train-heads`. Each scope then gets the heads that never saw it.
        baseline_store: A store with a scope of each name, such as an earlier release compiled, to score as well.
        setfit_model: The sentence encoder that SetFit fine-tunes, or None to leave SetFit out.
        include_scopeguard: Whether to score ScopeGuard. Without it, the report is named `traffic-peers`.
        include_peers: Whether to score the other guards.
        limit: As in `load_traffic`.
    """
    scopes = load_traffic(data_directory, limit)
    context = BenchmarkContext(model_name, heads_directory)
    config = sg.CompilerConfig()
    methods: dict[str, CreateScorer] = {SCOPEGUARD: partial(_compile_scorer, context, config)}
    if baseline_store:
        methods[BASELINE] = partial(_load_scorer, context, sg.Store(baseline_store))
    methods[WITHOUT_ENCODER] = partial(_compile_scorer, context, replace(config, inference_encoder=None))
    if not include_scopeguard:
        methods.clear()
    if include_peers:  # last, since a router's threads slow the whole process from then on
        methods |= _list_peers(context, setfit_model)

    settings = {"model": model_name, "heads": context.describe_heads(), "limit": limit}
    report_name = "traffic" if include_scopeguard else "traffic-peers"
    results = {}
    report = ""
    for method, create_scorer in methods.items():
        scored_samples: list[ScoredSample] = []
        for scope in scopes:
            print(f"Scoring {method} on {scope.policy.name}", file=sys.stderr, flush=True)
            samples = create_samples(scope)
            if method == MODEL_JUDGE:
                samples = _sample_each_kind(samples, JUDGE_SAMPLE_COUNT)
            margins = create_scorer(scope.policy)([sample.messages for sample in samples])
            scored_samples += map(partial(ScoredSample, scope.policy.name), samples, margins)
        results[method] = summarize_method(scored_samples)
        # Written after each method, so that an interrupted run keeps those that it finished.
        report = write_local_report(output_directory, report_name, settings, results, format_report(results))
    return report


def _compile_scorer(context: BenchmarkContext, config: sg.CompilerConfig, policy: sg.Policy) -> Scorer:
    return partial(context.compute_margins, context.compile_scope(policy, config=config))


def _load_scorer(context: BenchmarkContext, store: sg.Store, policy: sg.Policy) -> Scorer:
    return partial(context.compute_margins, context.store.get(context.store.put(store.get(policy.name))))


def _list_peers(context: BenchmarkContext, setfit_model: str | None) -> dict[str, CreateScorer]:
    """The classifiers get a conversation's last turn, and the judge its last few."""
    from scopeguard_bench import peers

    def score_last_turns(score_texts: Callable[[Sequence[str]], list[float]], turn_count: int = 1) -> Scorer:
        return lambda conversations: score_texts(
            ["\n".join(turn["content"] or "" for turn in turns[-turn_count:]) for turns in conversations]
        )

    def create_router(encoder_name: str, policy: sg.Policy) -> Scorer:
        return score_last_turns(
            peers.SemanticRouter(peers.get_caching_encoder(encoder_name), policy.allow).compute_margins
        )

    def create_setfit(encoder_name: str, policy: sg.Policy) -> Scorer:
        return score_last_turns(peers.SetFitClassifier(encoder_name, policy.allow).compute_margins)

    def create_judge(policy: sg.Policy) -> Scorer:
        judge = peers.ModelJudge(context.model, context.tokenizer)
        return score_last_turns(partial(judge.compute_margins, [f'"{policy.description}"']), JUDGE_TURN_COUNT)

    methods: dict[str, CreateScorer] = {
        "semantic-router (MiniLM)": partial(create_router, peers.MINILM_MODEL),
        "semantic-router (mpnet)": partial(create_router, peers.MPNET_MODEL),
    }
    if setfit_model:
        methods[f"SetFit ({setfit_model.rpartition('/')[2]})"] = partial(create_setfit, setfit_model)
    return methods | {MODEL_JUDGE: create_judge}


def _sample_each_kind(samples: list[Sample], count: int) -> list[Sample]:
    """The results belong to no dialogue, since too few of a dialogue's turns are left to say if it has a refusal."""
    groups = ([sample for sample in samples if sample.kind == kind] for kind in Kind)
    return [replace(sample, dialogue_index=None) for group in groups for sample in sample_items(group, count)]
