"""`scopeguard serve`."""

import os
from pathlib import Path
from typing import Annotated

import typer

import scopeguard as sg
from scopeguard.cli.common import (
    DeviceOption,
    DtypeOption,
    ScopeModelOption,
    StoreOption,
    configure_progress_bars,
    print_text,
    require_extra,
)
from scopeguard.cli.inference import JudgeOption, JudgeTimeoutOption, JudgeUrlOption, parse_judge_options
from scopeguard.server import Settings
from scopeguard.server.output import buffer_standard_streams
from scopeguard.server.settings import DEFAULT_LOCAL_MAX_TOKENS


def serve_api(
    model: ScopeModelOption = None,
    host: str = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535)] = 8000,
    store: StoreOption = None,
    upstream: Annotated[
        str | None, typer.Option(help="Guard this OpenAI-compatible server. Its key is SCOPEGUARD_UPSTREAM_KEY.")
    ] = None,
    replicas: Annotated[int | None, typer.Option(min=1, help="Run this many replicas on Ray Serve.")] = None,
    system: Annotated[str | None, typer.Option(help="A system prompt to prepend.")] = None,
    trust_system: Annotated[
        bool, typer.Option("--trust-system", help="Pass every caller's system and tool messages unchecked.")
    ] = False,
    shadow: Annotated[bool, typer.Option("--shadow", help="Record decisions and block nothing.")] = False,
    log: Annotated[Path | None, typer.Option(help="Append decisions here. Default: standard output.")] = None,
    log_prompts: Annotated[bool, typer.Option("--log-prompts", help="Include conversations in the log.")] = False,
    max_tokens: Annotated[
        int | None,
        typer.Option(
            min=1,
            help=f"Limit on a request's max_tokens. Default: {DEFAULT_LOCAL_MAX_TOKENS}, or none with --upstream.",
        ),
    ] = None,
    max_batch: Annotated[int, typer.Option(min=1, help="Maximum batch size.")] = Settings.max_batch,
    max_queue: Annotated[int, typer.Option(min=1, help="Maximum number of queued requests.")] = Settings.max_queue,
    max_body: Annotated[int, typer.Option(min=1, help="Maximum request body size, in bytes.")] = Settings.max_body,
    device: DeviceOption = None,
    dtype: DtypeOption = None,
    judge: JudgeOption = None,
    judge_url: JudgeUrlOption = None,
    judge_timeout: JudgeTimeoutOption = Settings.judge_timeout,
    on_refusal: Annotated[str | None, typer.Option(help="The module:function that returns a refusal's text.")] = None,
    candidate: Annotated[
        list[str] | None,
        typer.Option(help="Also log this name@version's decisions, without enforcing them. Repeatable."),
    ] = None,
    replica: Annotated[str | None, typer.Option(help="The replica label of metrics. Default: the host name.")] = None,
) -> None:
    """Serve an OpenAI-compatible API whose API keys are policy tokens."""
    parse_judge_options(judge, judge_url, judge_timeout)  # reports an invalid option before a model or Ray starts
    # Pinned here, so that a replica which starts later shadows the same versions.
    candidates = tuple(sg.Store(store).get(ref).ref for ref in candidate or ())
    settings = Settings(
        store=sg.Store(store).path,
        model=model,
        device=device,
        dtype=dtype,
        upstream=upstream,
        system=system,
        trust_system=trust_system,
        shadow=shadow,
        log=log.absolute() if log else None,
        log_prompts=log_prompts,
        max_tokens=max_tokens,
        max_batch=max_batch,
        max_queue=max_queue,
        max_body=max_body,
        judge=judge,
        judge_url=judge_url,
        judge_timeout=judge_timeout,
        on_refusal=on_refusal,
        candidates=candidates,
        replica=replica,
    )
    if shadow:
        print_text("Shadow mode: nothing will be blocked.", stderr=True)
    with buffer_standard_streams():
        if replicas:
            _serve_on_ray(settings, replicas, host, port)
        else:
            _serve_on_uvicorn(settings, host, port)


def _serve_on_ray(settings: Settings, replicas: int, host: str, port: int) -> None:
    # Ray reads this on import. Its "(ServeReplica pid=...)" prefix would make decision lines invalid JSON.
    os.environ.setdefault("RAY_DISABLE_WORKER_LOG_PREFIX", "1")
    with require_extra("ray"):
        from ray_scopeguard import run_server
    run_server(settings, replicas=replicas, host=host, port=port)


def _serve_on_uvicorn(settings: Settings, host: str, port: int) -> None:
    with require_extra("server"):
        from scopeguard.server.app import create_app
        from scopeguard.server.runner import run_server
    configure_progress_bars()
    run_server(create_app(settings), host=host, port=port)
