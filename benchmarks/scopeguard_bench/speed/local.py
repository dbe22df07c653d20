"""Latency and memory of the Python API."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from semantic_router.encoders import HuggingFaceEncoder

import scopeguard as sg
from scopeguard.toolkit import ChatTemplate, load_corpus
from scopeguard_bench import peers
from scopeguard_bench.messages import (
    Conversation,
    create_assistant_message,
    create_system_message,
    create_user_message,
)
from scopeguard_bench.speed.fixture import IN_SCOPE_PROMPTS, OUT_OF_SCOPE_PROMPTS, POLICY, SpeedFixture, Table, Tables
from scopeguard_bench.speed.timing import (
    format_milliseconds,
    measure_latencies,
    measure_median_latencies,
    measure_overhead,
    measure_peak_megabytes,
)

SCOPEGUARD = "ScopeGuard"
SCOPEGUARD_FULL_DEPTH = "ScopeGuard, full depth"
BASELINE = "Bare model"
WARM_UP_TEXT = "warm up"
REPLY_TOKEN_COUNT = 64
MAX_REPLY_PROMPTS = 7


def measure_decisions(fixture: SpeedFixture) -> Tables:
    """Time one decision of ScopeGuard and of each peer, for three message lengths."""
    guard = fixture.guarded.guard
    full_depth_guard = sg.Guard(fixture.model, fixture.tokenizer, fixture.scope, early_exit=False)
    minilm_router = peers.SemanticRouter(HuggingFaceEncoder(name=peers.MINILM_MODEL), POLICY.allow)
    mpnet_router = peers.SemanticRouter(HuggingFaceEncoder(name=peers.MPNET_MODEL), POLICY.allow)
    methods: dict[str, Callable[[Sequence[str]], object]] = {
        SCOPEGUARD: guard.check_batch,
        SCOPEGUARD_FULL_DEPTH: full_depth_guard.check_batch,
        "MiniLM router": minilm_router.compute_margins,
        "mpnet router": mpnet_router.compute_margins,
        "Zero-shot NLI": partial(peers.ZeroShotClassifier().compute_margins, ["cooking", "baking", "recipes"]),
        "The model as judge": partial(peers.ModelJudge(fixture.model, fixture.tokenizer).compute_margins, ["cooking"]),
    }

    def clear_caches() -> None:
        guard.clear_cache()
        full_depth_guard.clear_cache()

    short_inputs = [[text] for text in [WARM_UP_TEXT, *IN_SCOPE_PROMPTS, *OUT_OF_SCOPE_PROMPTS]]
    table = {
        method: {
            "About 10 tokens": format_milliseconds(statistics.median(latencies)),
            "in scope only": format_milliseconds(statistics.median(latencies[: len(IN_SCOPE_PROMPTS)])),
            "out of scope only": format_milliseconds(statistics.median(latencies[len(IN_SCOPE_PROMPTS) :])),
        }
        for method, latencies in measure_latencies(methods, short_inputs, clear_caches).items()
    }
    del methods[SCOPEGUARD_FULL_DEPTH]  # a long message never exits early
    for token_count, message_count in ((200, 3), (4000, 1)):
        messages = [fixture.create_message(token_count, seed) for seed in range(message_count)]
        long_inputs = [[text] for text in [WARM_UP_TEXT, *messages]]
        for method, latency in measure_median_latencies(methods, long_inputs, clear_caches).items():
            table[method][f"{token_count:,} tokens"] = format_milliseconds(latency)
    return {"One decision (routers and NLI truncate long messages; ScopeGuard reads all of them)": table}


def measure_batches(fixture: SpeedFixture) -> Tables:
    """Time batched checks, and the check of a new turn after a cached history."""
    guard = fixture.guarded.guard
    variants = [f"{text} please" for text in IN_SCOPE_PROMPTS[:8] + OUT_OF_SCOPE_PROMPTS[:8]]
    batch = [*IN_SCOPE_PROMPTS, *OUT_OF_SCOPE_PROMPTS, *variants]
    batch_methods = {"One by one": lambda texts: list(map(guard.check, texts)), "check_batch": guard.check_batch}
    batch_latencies = measure_median_latencies(batch_methods, [batch] * 4, guard.clear_cache)

    history = []
    for index in range(49):
        history.append(create_user_message(fixture.create_message(10, seed=index)))
        history.append(create_assistant_message(f"Simmer it for {index} minutes."))
    turn_methods = {
        "2 turns": lambda text: guard.check([*history[:2], create_user_message(text)]),
        "50 turns": lambda text: guard.check([*history, create_user_message(f"{text} ")]),
    }
    turn_latencies = measure_median_latencies(turn_methods, IN_SCOPE_PROMPTS)
    return {
        "64 short messages": {
            name: {
                "Time": format_milliseconds(latency),
                "Throughput": f"{batch_latencies['One by one'] / latency:.1f}x",
            }
            for name, latency in batch_latencies.items()
        },
        "The next turn of a conversation": {
            name: {"Time": format_milliseconds(latency)} for name, latency in turn_latencies.items()
        },
    }


def measure_replies(fixture: SpeedFixture) -> Tables:
    """Time `generate` for allowed and refused requests, with and without ScopeGuard."""
    template = ChatTemplate(fixture.tokenizer)
    gate_only_model = sg.wrap(fixture.model, fixture.tokenizer, fixture.scope, guidance=False, monitor=False)
    models = {BASELINE: fixture.model, "Gate only": gate_only_model, "Gate, guidance and monitor": fixture.guarded}
    overheads: dict[str, list[float]] = {name: [] for name in models}

    def generate_tokens(model: Any, token_count: int, messages: Conversation) -> None:
        input_ids = torch.tensor([template.encode_prompt(messages)], device=fixture.model.device)
        output_ids = model.generate(
            input_ids,
            attention_mask=torch.ones_like(input_ids),
            max_new_tokens=token_count,
            min_new_tokens=token_count,
            do_sample=False,
        )
        reply_ids = output_ids[0, input_ids.shape[1] :].tolist()  # the copy also synchronizes a GPU
        if len(reply_ids) < token_count:
            raise sg.ModelError(
                f"The monitor stopped a reply after {len(reply_ids)} of {token_count} tokens, so its latency is not "
                "comparable with the baseline's."
            )

    def generate_reply(name: str, messages: Conversation) -> None:
        generate = partial(generate_tokens, models[name], REPLY_TOKEN_COUNT, messages)
        overheads[name].append(measure_overhead(fixture.model, generate))

    def clear_caches() -> None:
        fixture.guarded.guard.clear_cache()
        gate_only_model.guard.clear_cache()

    allowed_prompts = [text for text in IN_SCOPE_PROMPTS if fixture.guarded.check(text).allowed]
    allowed_requests = [[create_user_message(text)] for text in allowed_prompts[:MAX_REPLY_PROMPTS]]
    reply_methods = {name: partial(generate_reply, name) for name in models}
    reply_latencies = measure_latencies(reply_methods, allowed_requests, clear_caches)

    system_message = create_system_message(fixture.create_message(2000, seed=0))
    refused_requests = [[system_message, create_user_message(text)] for text in OUT_OF_SCOPE_PROMPTS[:4]]
    refusal_methods = {
        "Bare model's first token": partial(generate_tokens, fixture.model, 1),
        "Refusal": partial(generate_tokens, fixture.guarded, 1),
    }
    refusal_latencies = measure_median_latencies(refusal_methods, refused_requests, clear_caches)
    max_latency = max(refusal_latencies.values())
    return {
        f"An allowed request with a {REPLY_TOKEN_COUNT}-token reply": _build_reply_table(reply_latencies, overheads),
        "A refused request behind a 2,000-token system prompt": {
            name: {"Time": format_milliseconds(latency), "Speed": f"{max_latency / latency:.0f}x"}
            for name, latency in refusal_latencies.items()
        },
    }


def _build_reply_table(latencies: dict[str, list[float]], overheads: dict[str, list[float]]) -> Table:
    """Compare each model with the baseline. Unlike `latencies`, `overheads` includes the warm-up call."""
    baseline_latencies = latencies[BASELINE]
    baseline_overhead = statistics.fmean(overheads[BASELINE][1:])
    table = {}
    for name, model_latencies in latencies.items():
        table[name] = {"Time": format_milliseconds(statistics.median(model_latencies))}
        if name == BASELINE:
            continue
        increases = [
            latency / baseline - 1 for latency, baseline in zip(model_latencies, baseline_latencies, strict=True)
        ]
        increase_range = f"{min(increases):+.0%} to {max(increases):+.0%}"
        added_overhead = statistics.fmean(overheads[name][1:]) - baseline_overhead
        relative_overhead = added_overhead / statistics.fmean(baseline_latencies)
        table[name] |= {
            "Added, median and range": f"{statistics.median(increases):+.1%} ({increase_range})",
            "Added outside the decoding passes": f"{format_milliseconds(added_overhead)} ({relative_overhead:+.1%})",
        }
    return table


def measure_scaling(fixture: SpeedFixture) -> Tables:
    """Measure how cost grows with the number of scopes, the length of a message and the size of a policy."""
    return {
        "Scopes in one token": _measure_scope_counts(fixture),
        "Growth": _measure_input_sizes(fixture),
        "Sizes": _measure_footprints(fixture),
    }


def _measure_scope_counts(fixture: SpeedFixture) -> Table:
    refs = [fixture.store.put(fixture.copy_scope(f"scope-{index}")) for index in range(100)]
    tokens = {"1 scope": fixture.issuer.issue(refs[:1]), "100 scopes": fixture.issuer.issue(refs)}
    checks = {name: partial(fixture.guard.check, token=token) for name, token in tokens.items()}
    megabytes = {name: measure_peak_megabytes(partial(check, WARM_UP_TEXT)) for name, check in checks.items()}
    latencies = measure_median_latencies(checks, IN_SCOPE_PROMPTS + OUT_OF_SCOPE_PROMPTS, fixture.guard.clear_cache)
    return {
        name: {"One decision": format_milliseconds(latency), "Peak memory to load": f"{megabytes[name]:.0f} MB"}
        for name, latency in latencies.items()
    }


def _measure_input_sizes(fixture: SpeedFixture) -> Table:
    table = {}
    for token_count in (1000, 10_000):
        check_message = partial(fixture.guarded.check, fixture.create_message(token_count, seed=9))
        table[f"A message of {token_count:,} tokens"] = _measure_cost(check_message)
    for example_count in (150, 1500):
        policy = sg.Policy(name="large", description="Everyday requests.", allow=load_corpus().prompts[:example_count])
        compile_gate = partial(sg.compile, policy, fixture.model, fixture.tokenizer, gate_only=True)
        table[f"Compiling {example_count:,} examples, gate only"] = _measure_cost(compile_gate)
    compile_all_layers = partial(sg.compile, POLICY, fixture.model, fixture.tokenizer)
    table[f"Compiling {len(POLICY.allow)} examples, all layers"] = _measure_cost(compile_all_layers)
    return table


def _measure_cost(function: Callable[[], object]) -> dict[str, str]:
    start = time.perf_counter()
    megabytes = measure_peak_megabytes(function)
    milliseconds = 1000 * (time.perf_counter() - start)
    return {"Time": format_milliseconds(milliseconds), "Peak memory added": f"{megabytes:.0f} MB"}


def _measure_footprints(fixture: SpeedFixture) -> Table:
    truncated_model, _ = sg.load_model(fixture.guard.model_name, layers=fixture.scope.manifest.required_num_layers)
    byte_counts = {
        "The whole model": fixture.model.get_memory_footprint(),
        "The layers that a guard loads": truncated_model.get_memory_footprint(),
        "One artifact": sum(map(len, fixture.scope.files().values())),
    }
    return {name: {"Size": f"{byte_count / 1e6:,.1f} MB"} for name, byte_count in byte_counts.items()}
