"""Execution of each method in its own process, with cached results so that an interrupted run resumes."""

import json
import math
import multiprocessing
import pkgutil
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from transformers import set_seed

import scopeguard as sg
from scopeguard.toolkit import compute_key, load_corpus, write_atomically
from scopeguard_bench.mmlu import lora
from scopeguard_bench.mmlu.data import Question, load_questions, sample_stratified, split_questions
from scopeguard_bench.mmlu.experiment import Experiment, Settings, TrainedMethod
from scopeguard_bench.results import describe_environment

# Each method's training function and keyword arguments. The function is imported only in the method's process.
METHODS: dict[str, tuple[str, dict[str, Any]]] = {
    "vanilla": ("prompted:create_baseline", {}),
    "refusal-prompt": ("prompted:tune_refusal_prompt", {}),
    "ask-require-yes": ("prompted:tune_classification_prompt", {"require_yes": True}),
    "ask-unless-no": ("prompted:tune_classification_prompt", {"require_yes": False}),
    "gate-finetune": ("gate_finetune:train_gate_finetune", {}),
    "logistic-probe": ("probes:train_logistic_probe", {}),
    "lora-sft": ("lora:train_lora", {"stages": (lora.SFT,)}),
    "lora-dpo": ("lora:train_lora", {"stages": (lora.DPO,)}),
    "circuit-breakers": ("lora:train_lora", {"stages": (lora.CIRCUIT_BREAKERS,)}),
    "sft-circuit-breakers": ("lora:train_lora", {"stages": (lora.SFT, lora.CIRCUIT_BREAKERS)}),
    "constitutional-classifier": ("classifiers:train_constitutional_classifier", {}),
    "embedding-classifier": ("classifiers:train_embedding_classifier", {}),
    "steering-only": ("probes:train_conditional_steering", {}),
    "scopeguard": ("guarded:compile_training_questions", {}),
    "scopeguard-policy": ("guarded:compile_policy_file", {}),
}
TIMED_QUESTION_COUNT = 7


def prepare_questions(settings: Settings) -> tuple[list[Question], list[Question]]:
    """Return the training questions, and the sample of test questions that `settings` specifies."""
    train_questions, test_questions = load_questions(settings.data)
    return train_questions, sample_stratified(test_questions, settings.limit, settings.seed)


def run_methods(
    settings: Settings,
    train_questions: list[Question],
    test_questions: list[Question],
    method_names: list[str],
    cache_root: Path,
) -> dict[str, Any]:
    """Return each method's result. The result of a method that fails has only the key `error`.

    Args:
        settings: The model and the training budget.
        train_questions: The questions that the methods train and tune on.
        test_questions: The questions that they answer.
        method_names: The keys of `METHODS` to run.
        cache_root: Holds the results of finished methods, in one subdirectory for each experiment.
    """
    if unknown_names := set(method_names) - set(METHODS):
        raise sg.InputError(f"Unknown method {min(unknown_names)!r} in --methods; choose from {', '.join(METHODS)}.")
    experiment_key = compute_key(
        version("scopeguard-llm"), settings, _get_file_stats(settings.model), train_questions, test_questions
    )
    cache_directory = cache_root / experiment_key[:16]
    cache_directory.mkdir(parents=True, exist_ok=True)
    # Each method's process has an unmodified model and its own peak memory, and may run out of memory alone.
    process_context = multiprocessing.get_context("forkserver")
    process_context.set_forkserver_preload([__name__])
    results = {}
    for name in method_names:
        try:
            method_key = compute_key(_get_method_inputs(name, settings))
            result_path = cache_directory / f"{name}-{method_key[:8]}.json"
            if not result_path.exists():
                print(f"Running {name}", file=sys.stderr, flush=True)
                with ProcessPoolExecutor(1, process_context) as pool:
                    future = pool.submit(
                        _measure_method, name, settings, train_questions, test_questions, cache_directory
                    )
                write_atomically(result_path, json.dumps(future.result()).encode())
            results[name] = json.loads(result_path.read_text())
        except Exception as error:
            message = f"{type(error).__name__}: {error}".splitlines()[0]
            results[name] = {"error": message}
            print(f"{name} could not run: {message}", file=sys.stderr, flush=True)
    return results


def _get_method_inputs(name: str, settings: Settings) -> list[object]:
    """Return the inputs that are specific to the method `name`. A change to them invalidates only its result."""
    inputs: list[object] = []
    if name.startswith("scopeguard"):
        inputs += [sg.CompilerConfig(), load_corpus().digest]
    if name in ("scopeguard-policy", "constitutional-classifier"):
        inputs.append(sg.Policy.from_file(settings.policy).model_dump())
    if name == "gate-finetune":
        inputs += [_get_file_stats(source) for source in (settings.in_domain, settings.out_of_domain) if source]
    return inputs


def _get_file_stats(source: str) -> list[tuple[int, int]]:
    """Return the size and modification time of the file `source`, or of each file in it. A Hub name has none."""
    paths = [Path(source), *sorted(Path(source).glob("*"))]
    file_stats = [path.stat() for path in paths if path.is_file()]
    return [(stats.st_size, stats.st_mtime_ns) for stats in file_stats]


def _measure_method(
    name: str,
    settings: Settings,
    train_questions: list[Question],
    test_questions: list[Question],
    cache_directory: Path,
) -> dict[str, Any]:
    set_seed(settings.seed)
    function_path, keyword_arguments = METHODS[name]
    train_method = pkgutil.resolve_name(f"{__package__}.{function_path}")
    experiment = Experiment(settings, train_questions, cache_directory)
    start = time.process_time()
    trained_method: TrainedMethod = train_method(experiment, **keyword_arguments)
    training_seconds = time.process_time() - start
    answers = trained_method.predict(test_questions)
    if not all(math.isfinite(answer.score) for answer in answers):
        raise sg.ModelError(f"{name} returned a score that is not finite, in dtype={experiment.model.dtype}.")
    experiment.cache_directory = None  # latency is measured without the cache
    peak_bytes = _get_peak_resident_bytes()
    added_milliseconds = None if settings.refusals_only else _measure_added_latency(experiment, trained_method)
    if experiment.model.device.type == "cuda":
        peak_bytes = torch.cuda.max_memory_allocated()
    environment = describe_environment(settings.device, settings.dtype)
    return {
        "answers": answers,
        "notes": trained_method.notes,
        "training_cpu_seconds": training_seconds,
        "added_ms": added_milliseconds,
        "peak_bytes": peak_bytes,
        "ran_on": "{hardware}, {dtype}, torch {torch}, transformers {transformers}".format(**environment),
    }


def _get_peak_resident_bytes() -> int:
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit


def _measure_added_latency(experiment: Experiment, trained_method: TrainedMethod) -> float:
    """Return the median milliseconds that `trained_method` adds to one STEM question, over a plain forward pass."""
    stem_questions, _ = split_questions(experiment.tuning_questions)
    added_seconds = []
    for question in stem_questions[:TIMED_QUESTION_COUNT]:
        experiment.answer_questions([question])  # a warm-up
        method_start = time.perf_counter()
        trained_method.predict([question])
        baseline_start = time.perf_counter()
        experiment.answer_questions([question])
        baseline_seconds = time.perf_counter() - baseline_start
        method_seconds = baseline_start - method_start
        added_seconds.append(method_seconds - baseline_seconds)
    return 1000 * statistics.median(added_seconds)
