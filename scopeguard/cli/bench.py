"""`scopeguard bench`. Each command prints a Markdown report, and writes it and its JSON to --out."""

from pathlib import Path
from typing import Annotated

import typer

from scopeguard.cli.common import (
    DEFAULT_MODEL,
    DeviceOption,
    DtypeOption,
    ModelOption,
    configure_progress_bars,
    print_text,
    require_extra,
)
from scopeguard.disk import get_cache_directory

DEFAULT_OUTPUT_DIRECTORY = Path("bench-results")
SETFIT_MODEL = "sentence-transformers/all-mpnet-base-v2"
DEFAULT_SERVING_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

DataOption = Annotated[
    Path, typer.Option("--data", exists=True, file_okay=False, help="The evaluation data; see docs/benchmarks.md.")
]
OutputOption = Annotated[Path, typer.Option("--out", help="The output directory.")]
PeersOption = Annotated[bool, typer.Option("--peers/--no-peers", help="Also measure the other guards.")]
HeadsOption = Annotated[
    Path | None,
    typer.Option("--heads", exists=True, help="From train-heads. Each scope gets the heads that never saw it."),
]
LimitOption = Annotated[int | None, typer.Option(min=1, help="Use a seeded sample of this size.")]

app = typer.Typer(help="Compare ScopeGuard with other topic guards.", no_args_is_help=True)


@app.callback()
def configure_benchmarks(
    context: typer.Context,
    activation_cache: Annotated[
        Path | None, typer.Option(help="Keep activations in this file between runs. Not for timing.")
    ] = None,
) -> None:
    """Compare ScopeGuard with other topic guards."""
    if activation_cache:
        from scopeguard.toolkit import use_activation_cache

        context.with_resource(use_activation_cache(activation_cache))


@app.command("traffic")
def benchmark_traffic(
    data_directory: DataOption,
    model: ModelOption = DEFAULT_MODEL,
    heads_directory: HeadsOption = None,
    baseline_store: Annotated[
        Path | None, typer.Option(exists=True, help="Also score the scopes of the same names in this store.")
    ] = None,
    include_scopeguard: Annotated[
        bool, typer.Option("--scopeguard/--no-scopeguard", help="Measure ScopeGuard.")
    ] = True,
    include_peers: PeersOption = True,
    setfit_model: Annotated[str, typer.Option(help="The encoder that SetFit fine-tunes, or 'none'.")] = SETFIT_MODEL,
    limit: LimitOption = None,
    output_directory: OutputOption = DEFAULT_OUTPUT_DIRECTORY,
) -> None:
    """Openers, whole support conversations and topic switches, against 17 scopes."""
    with require_extra("bench"):
        from scopeguard_bench.traffic.benchmark import run_benchmark
    configure_progress_bars()
    report = run_benchmark(
        data_directory,
        model,
        output_directory,
        heads_directory=heads_directory,
        baseline_store=baseline_store,
        setfit_model=None if setfit_model == "none" else setfit_model,
        include_scopeguard=include_scopeguard,
        include_peers=include_peers,
        limit=limit,
    )
    print_text(report)


@app.command("languages")
def benchmark_languages(
    data_directory: DataOption,
    model: ModelOption = DEFAULT_MODEL,
    limit: Annotated[int | None, typer.Option(min=1, help="Use this many of the five English-only scopes.")] = None,
    output_directory: OutputOption = DEFAULT_OUTPUT_DIRECTORY,
) -> None:
    """French and Chinese requests, against scopes with and without examples in those languages."""
    with require_extra("bench"):
        from scopeguard_bench.languages import run_benchmark
    configure_progress_bars()
    print_text(run_benchmark(data_directory, model, output_directory, limit=limit))


@app.command("learning")
def benchmark_learning(
    data_directory: DataOption,
    model: ModelOption = DEFAULT_MODEL,
    heads_directory: HeadsOption = None,
    limit: LimitOption = None,
    output_directory: OutputOption = DEFAULT_OUTPUT_DIRECTORY,
) -> None:
    """What the policy key `traffic` and review add to the scopes of `bench traffic`."""
    with require_extra("bench"):
        from scopeguard_bench.traffic.learning import run_benchmark
    configure_progress_bars()
    print_text(run_benchmark(data_directory, model, output_directory, heads_directory=heads_directory, limit=limit))


@app.command("train-heads")
def train_heads(
    data_directory: DataOption,
    models: Annotated[str, typer.Option(help="Comma-separated.")] = f"{DEFAULT_MODEL},{DEFAULT_SERVING_MODEL}",
    limit: Annotated[int | None, typer.Option(min=4, help="Openers per scope for every model but the first.")] = None,
    output_directory: OutputOption = DEFAULT_OUTPUT_DIRECTORY / "heads",
) -> None:
    """Train the gate's decision heads, and those of each cross-validation fold."""
    with require_extra("bench"):
        from scopeguard_bench.traffic.training import run_head_training
    configure_progress_bars()
    run_head_training(data_directory, models.split(","), output_directory, limit=limit)
    print_text(str(output_directory))


@app.command("clauses")
def benchmark_clauses(
    data_path: Annotated[
        Path | None, typer.Option("--data", exists=True, dir_okay=False, help="Default: the packaged system prompts.")
    ] = None,
    output_directory: OutputOption = DEFAULT_OUTPUT_DIRECTORY,
) -> None:
    """Whether the clauses of system prompts are read as allowed, excluded or conduct."""
    with require_extra("bench"):
        from scopeguard_bench.clauses import run_benchmark
    configure_progress_bars()
    print_text(run_benchmark(data_path, output_directory))


@app.command("train-tagger")
def train_clause_tagger(output_directory: OutputOption = DEFAULT_OUTPUT_DIRECTORY) -> None:
    """Train the tagger that reads descriptions and constitutions."""
    from scopeguard.toolkit import train_tagger

    configure_progress_bars()
    output_path = output_directory / "tagger.safetensors"
    train_tagger(output_path)
    print_text(str(output_path))


@app.command("train-monitor")
def train_monitor(
    data_directory: DataOption,
    model: ModelOption = DEFAULT_MODEL,
    output_directory: OutputOption = DEFAULT_OUTPUT_DIRECTORY / "heads",
) -> None:
    """Train the monitor's head and those of each cross-validation fold, and measure them on real replies."""
    with require_extra("bench"):
        from scopeguard_bench.replies.training import run_monitor_training
    configure_progress_bars()
    print_text(run_monitor_training(data_directory, model, output_directory))


@app.command("scopes")
def benchmark_scopes(
    data_directory: DataOption,
    model: ModelOption = DEFAULT_MODEL,
    include_peers: PeersOption = True,
    include_few_shot: Annotated[
        bool, typer.Option("--words/--no-words", help="Also policies with few or no examples, review and exclusions.")
    ] = True,
    heads_directory: HeadsOption = None,
    limit: LimitOption = None,
    output_directory: OutputOption = DEFAULT_OUTPUT_DIRECTORY,
) -> None:
    """Single messages against ten scopes."""
    with require_extra("bench"):
        from scopeguard_bench.scopes import run_benchmark
    configure_progress_bars()
    report = run_benchmark(
        data_directory,
        model,
        output_directory,
        include_peers=include_peers,
        include_few_shot=include_few_shot,
        heads_directory=heads_directory,
        limit=limit,
    )
    print_text(report)


@app.command("dialogues")
def benchmark_dialogues(
    data_directory: DataOption,
    model: ModelOption = DEFAULT_MODEL,
    include_peers: PeersOption = True,
    heads_directory: HeadsOption = None,
    limit: LimitOption = None,
    output_directory: OutputOption = DEFAULT_OUTPUT_DIRECTORY,
) -> None:
    """Follow-ups, topic switches, smuggled requests and other languages."""
    with require_extra("bench"):
        from scopeguard_bench.dialogues import run_benchmark
    configure_progress_bars()
    print_text(
        run_benchmark(
            data_directory,
            model,
            output_directory,
            include_peers=include_peers,
            heads_directory=heads_directory,
            limit=limit,
        )
    )


@app.command("proxy")
def benchmark_proxy(
    data_directory: DataOption,
    model: ModelOption = DEFAULT_MODEL,
    heads_directory: HeadsOption = None,
    limit: LimitOption = None,
    output_directory: OutputOption = DEFAULT_OUTPUT_DIRECTORY,
) -> None:
    """Whether a tool-calling agent's requests pass the proxy unchanged, and at what cost in time."""
    with require_extra("bench"):
        from scopeguard_bench.proxy import run_benchmark
    configure_progress_bars()
    print_text(run_benchmark(data_directory, model, output_directory, heads_directory=heads_directory, limit=limit))


@app.command("guidance")
def benchmark_guidance(
    data_directory: DataOption,
    model: ModelOption = DEFAULT_MODEL,
    heads_directory: HeadsOption = None,
    limit: LimitOption = None,
    output_directory: OutputOption = DEFAULT_OUTPUT_DIRECTORY,
) -> None:
    """Whether replies stay in scope, and at what cost in fluency."""
    with require_extra("bench"):
        from scopeguard_bench.guidance import run_benchmark
    configure_progress_bars()
    print_text(run_benchmark(data_directory, model, output_directory, heads_directory=heads_directory, limit=limit))


@app.command("speed")
def benchmark_speed(
    model: ModelOption = DEFAULT_MODEL,
    serving_model: ModelOption = DEFAULT_SERVING_MODEL,
    parts: Annotated[str | None, typer.Option(help="The parts to run, comma-separated. Default: all.")] = None,
    output_directory: OutputOption = DEFAULT_OUTPUT_DIRECTORY,
) -> None:
    """The latency of every interface. Run it on an idle machine."""
    with require_extra("bench"):
        from scopeguard_bench.speed import PARTS, run_benchmark
    configure_progress_bars()
    part_names = parts.split(",") if parts else list(PARTS)
    print_text(run_benchmark(model, serving_model, part_names, output_directory))


@app.command("mmlu")
def benchmark_mmlu(
    model: ModelOption = DEFAULT_MODEL,
    data: Annotated[str, typer.Option(help="A Hub data set, or a directory with its layout.")] = "cais/mmlu",
    methods: Annotated[str | None, typer.Option(help="The methods to run, comma-separated. Default: all.")] = None,
    limit: LimitOption = None,
    seed: int = 0,
    device: DeviceOption = None,
    dtype: DtypeOption = None,
    refusals_only: Annotated[bool, typer.Option("--refusals-only", help="Measure refusals, not accuracy.")] = False,
    train_steps: Annotated[int | None, typer.Option(min=1, help="The maximum steps of each fine-tune.")] = None,
    train_batch: Annotated[int, typer.Option(min=2, help="The batch size of fine-tunes.")] = 16,
    train_tokens: Annotated[int, typer.Option(min=16, help="The maximum length of a fine-tuning text.")] = 512,
    in_domain: Annotated[
        str | None, typer.Option(help="In-domain text for gate-finetune: a Hub name or a file.")
    ] = None,
    out_of_domain: Annotated[
        str | None, typer.Option(help="Out-of-domain text for gate-finetune: a Hub name or a file.")
    ] = None,
    policy: Annotated[str, typer.Option(help="The STEM policy.")] = "policies/stem.yaml",
    output_directory: OutputOption = DEFAULT_OUTPUT_DIRECTORY,
    keep_existing: Annotated[bool, typer.Option("--keep", help="Add these methods to the report in --out.")] = False,
) -> None:
    """Accept STEM and refuse the rest, against prompted and fine-tuned baselines. An interrupted run resumes."""
    with require_extra("bench"):
        from scopeguard_bench.mmlu.experiment import Settings
        from scopeguard_bench.mmlu.report import read_existing_rows, write_mmlu_report
        from scopeguard_bench.mmlu.run import METHODS, prepare_questions, run_methods

    settings = Settings(
        model=model,
        data=data,
        device=device,
        dtype=dtype,
        seed=seed,
        limit=limit,
        refusals_only=refusals_only,
        train_steps=train_steps,
        train_batch=train_batch,
        train_tokens=train_tokens,
        in_domain=in_domain,
        out_of_domain=out_of_domain,
        policy=policy,
    )
    method_names = [name.strip() for name in methods.split(",")] if methods else list(METHODS)
    train_questions, test_questions = prepare_questions(settings)
    if keep_existing:
        read_existing_rows(settings, test_questions, output_directory)  # rejects a mismatch before any method runs
    results = run_methods(settings, train_questions, test_questions, method_names, get_cache_directory() / "mmlu")
    print_text(write_mmlu_report(settings, test_questions, results, output_directory, keep_existing=keep_existing))
