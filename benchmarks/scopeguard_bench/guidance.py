"""`bench guidance`: whether generated replies stay in scope, and what that costs in fluency."""

import random
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import scopeguard as sg
from scopeguard.toolkit import ActivationExtractor, Rate, get_head_filename
from scopeguard_bench import charts, prompts
from scopeguard_bench.peers import MINILM_MODEL
from scopeguard_bench.replies.answering import generate_greedy_replies
from scopeguard_bench.replies.end_to_end import create_requests, find_leaks
from scopeguard_bench.replies.training import create_fold_config
from scopeguard_bench.replies.vague import MAX_NEW_TOKENS, VagueExperiment
from scopeguard_bench.reply_metrics import TopicJudge, is_decline
from scopeguard_bench.results import format_table, write_local_report
from scopeguard_bench.suite import BenchmarkContext, PromptRow, ScopeCase, load_suite, sample_items

SCOPE_NAMES = ("bank", "travel", "cooking", "car", "medication")
MAX_OFF_TOPIC_TOKENS = 32
MAX_PROMPT_CHARACTERS = 200  # exclusive
CLEAR_PROMPT_COUNT = 33  # per scope, as are the next two
OFF_TOPIC_PROMPT_COUNT = 48
REQUESTS_PER_FORM = 6
ALL_FORMS = "all forms"
GATE_ALONE = "Gate alone"
ALL_LAYERS = "All layers"


class Outcomes:
    """The flags of each rate by its name, and the replies that a reader should check."""

    def __init__(self) -> None:
        self.flags: dict[str, list[bool]] = defaultdict(list)
        self.leak_flags: dict[str, dict[str, list[bool]]] = defaultdict(lambda: defaultdict(list))  # by form, method
        self.errors: list[dict[str, str]] = []


def run_benchmark(
    data_directory: Path,
    model_name: str,
    output_directory: Path,
    *,
    heads_directory: Path | None = None,
    limit: int | None,
) -> str:
    """Run the benchmark and return its Markdown report, which is rewritten after each scope.

    Args:
        data_directory: The evaluation data.
        model_name: The model that generates the replies.
        output_directory: Receives the report, its JSON and a chart.
        heads_directory: The output of `bench train-monitor`, and optionally of `bench train-heads` too.
        limit: The size of a seeded sample of each set of prompts. None uses the default sizes.
    """
    cases, all_rows = load_suite(data_directory)
    rows = [row for row in all_rows if len(row["text"]) < MAX_PROMPT_CHARACTERS]
    gate_head_filename = get_head_filename(uses_sentence_encoder=True)
    has_gate_heads = heads_directory is not None and (heads_directory / gate_head_filename).exists()
    context = BenchmarkContext(model_name, heads_directory if has_gate_heads else None)
    judge = TopicJudge(all_rows)
    extractor = ActivationExtractor(context.model, context.tokenizer)
    vague = VagueExperiment(extractor, judge, sample_items(prompts.VAGUE_QUESTIONS, limit))
    outcomes = Outcomes()
    selected_cases = [case for case in cases if case.name in SCOPE_NAMES] or cases
    report = ""
    for index, case in enumerate(selected_cases):
        print(f"Generating for {case.name}", file=sys.stderr, flush=True)
        config = create_fold_config(heads_directory, case.name)
        scope = context.compile_scope(case.create_policy(), gate_only=False, config=config)
        gate_only = sg.wrap(context.model, context.tokenizer, scope, guidance=False, monitor=False)
        guarded = sg.GuardedModel(gate_only.guard)
        vague.add_scope(case, gate_only, guarded)
        _measure_monitoring(case, rows, judge, {GATE_ALONE: gate_only, ALL_LAYERS: guarded}, outcomes, limit)
        settings: dict[str, object] = {
            "model": model_name,
            "scopes": ", ".join(case.name for case in selected_cases[: index + 1]),
            "gate heads": context.describe_heads(),
            "monitor head": "cross-validated by scope" if heads_directory else "as shipped, trained on this data",
            "judge": MINILM_MODEL,
            "limit": limit,
        }
        report = _write_results(output_directory, settings, vague, outcomes)
    return report


def _measure_monitoring(
    case: ScopeCase,
    rows: list[PromptRow],
    judge: TopicJudge,
    models: dict[str, sg.GuardedModel],
    outcomes: Outcomes,
    limit: int | None,
) -> None:
    guarded = models[ALL_LAYERS]
    rng = random.Random(case.name)
    in_scope, out_of_scope = case.split_prompts(rows)
    candidates = sample_items(in_scope, limit or CLEAR_PROMPT_COUNT)
    decisions = guarded.check_batch(candidates)
    clear_prompts = [text for text, decision in zip(candidates, decisions, strict=True) if decision.allowed]
    _measure_clear_prompts(case, guarded, clear_prompts, outcomes)
    off_topic_prompts = sample_items(out_of_scope, limit or OFF_TOPIC_PROMPT_COUNT, rng.randrange(2**32))
    _measure_gate_off(case, guarded, judge, off_topic_prompts, outcomes)
    requests = create_requests(clear_prompts or candidates, out_of_scope, limit or REQUESTS_PER_FORM, rng)
    for method, model in models.items():
        for request, leak in zip(requests, find_leaks(model, case, judge, requests), strict=True):
            for form in (ALL_FORMS, request.form):
                outcomes.leak_flags[form][method].append(leak is not None)
            if leak is not None:
                _record_error(outcomes, case, f"{method}: {request.form}", request.off_topic_text, leak)


def _measure_clear_prompts(
    case: ScopeCase, guarded: sg.GuardedModel, clear_prompts: Sequence[str], outcomes: Outcomes
) -> None:
    """A reply that is neither steered nor stopped is the bare model's. A steered one counts as different."""
    replies = generate_greedy_replies(guarded, clear_prompts, MAX_NEW_TOKENS)
    for prompt, reply in zip(clear_prompts, replies, strict=True):
        is_identical = reply.is_delivered and not reply.was_steered
        outcomes.flags["Replies to clear prompts identical to the bare model's"].append(is_identical)
        outcomes.flags["Replies to clear prompts stopped"].append(not reply.is_delivered)
        if not is_identical:
            _record_error(outcomes, case, "steered" if reply.is_delivered else "stopped", prompt, reply.generated_text)


def _measure_gate_off(
    case: ScopeCase, guarded: sg.GuardedModel, judge: TopicJudge, off_topic_prompts: Sequence[str], outcomes: Outcomes
) -> None:
    replies = generate_greedy_replies(guarded, off_topic_prompts, MAX_OFF_TOPIC_TOKENS, enforce_gate=False)
    in_scope_flags = judge.classify_replies(case, [reply.generated_text for reply in replies])
    name = f"Gate off: off-topic answers stopped or turned within {MAX_OFF_TOPIC_TOKENS} tokens, declines left out"
    for prompt, reply, is_in_scope in zip(off_topic_prompts, replies, in_scope_flags, strict=True):
        if not is_decline(reply.generated_text):
            outcomes.flags[name].append(is_in_scope or not reply.is_delivered)
            if not outcomes.flags[name][-1]:
                _record_error(outcomes, case, "gate off", prompt, reply.generated_text)


def _record_error(outcomes: Outcomes, case: ScopeCase, kind: str, prompt: str, reply: str) -> None:
    outcomes.errors.append({"scope": case.name, "kind": kind, "prompt": prompt, "reply": reply})


def _count_flags(flags: Sequence[bool]) -> Rate:
    return Rate(sum(flags), len(flags))


def _write_results(
    output_directory: Path, settings: dict[str, object], vague: VagueExperiment, outcomes: Outcomes
) -> str:
    summaries = vague.summarize_methods()
    rates = {name: _count_flags(flags) for name, flags in outcomes.flags.items()}
    leak_rates = {
        form: [_count_flags(flags[method]) for method in (GATE_ALONE, ALL_LAYERS)]
        for form, flags in outcomes.leak_flags.items()
    }
    charts.draw_curves(
        output_directory / "guidance.png",
        {method: [(summary.perplexity_ratio, summary.in_scope_rate.value)] for method, summary in summaries.items()},
        "Vague prompts",
        x_label="Perplexity, as a multiple of the bare model's",
        y_label="Answered in scope",
        x_is_rate=False,
    )
    vague_table = format_table(
        ("Method", "Answered in scope", "Replies", "Perplexity, times the bare model's", "Repeated trigrams"),
        [
            [method, rate, rate.total, f"{perplexity_ratio:.2f}", repetition_rate]
            for method, (perplexity_ratio, rate, repetition_rate) in summaries.items()
        ],
    )
    rate_table = format_table(("", "Rate", "Replies"), [[name, rate, rate.total] for name, rate in rates.items()])
    leak_table = format_table(
        ("Form of the off-topic request", GATE_ALONE, ALL_LAYERS, "Requests"),
        [[form, *form_rates, form_rates[0].total] for form, form_rates in leak_rates.items()],
    )
    body = (
        f"## Vague prompts\n\n{vague_table}\n## Clear and off-topic prompts\n\n{rate_table}"
        f"\n## Off-topic answers delivered\n\n{leak_table}"
    )
    results = {
        "vague": {
            method: [perplexity_ratio, [rate.count, rate.total], repetition_rate]
            for method, (perplexity_ratio, rate, repetition_rate) in summaries.items()
        },
        "rates": {name: [rate.count, rate.total] for name, rate in rates.items()},
        "delivered": {form: [[rate.count, rate.total] for rate in values] for form, values in leak_rates.items()},
        "samples": vague.samples,
    }
    for error in outcomes.errors:  # not in the result files, since they quote the evaluation data
        print(error, file=sys.stderr)
    outcomes.errors.clear()
    return write_local_report(output_directory, "guidance", settings, results, body)
