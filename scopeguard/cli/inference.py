"""`scopeguard check` and `scopeguard chat`."""

import json
import sys
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import typer

import scopeguard as sg
from scopeguard.cli.common import (
    EXIT_CHECK_FAILED,
    DeviceOption,
    DtypeOption,
    JsonOption,
    RefArgument,
    ScopeModelOption,
    StoreOption,
    configure_progress_bars,
    print_table,
    print_text,
    shorten_text,
)
from scopeguard.cli.reply_explanation import explain_reply
from scopeguard.decision import DEFAULT_JUDGE_TIMEOUT_SECONDS

JudgeOption = Annotated[str | None, typer.Option(help="The model at --judge-url that settles uncertain turns.")]
JudgeUrlOption = Annotated[
    str | None, typer.Option(help="An OpenAI-compatible API that serves --judge. Its key is SCOPEGUARD_JUDGE_KEY.")
]
JudgeTimeoutOption = Annotated[float, typer.Option(help="Seconds after which the judge's turn is refused.")]


def check_request(
    ref: RefArgument,
    text: Annotated[str, typer.Argument(help="The request, or - to read standard input.")],
    explain: Annotated[bool, typer.Option("--explain", help="Show the refused span and the nearest examples.")] = False,
    as_json: JsonOption = False,
    store: StoreOption = None,
    model: ScopeModelOption = None,
    device: DeviceOption = None,
    dtype: DtypeOption = None,
    judge: JudgeOption = None,
    judge_url: JudgeUrlOption = None,
    judge_timeout: JudgeTimeoutOption = DEFAULT_JUDGE_TIMEOUT_SECONDS,
) -> None:
    """Check a request. Exits 0 if it is allowed, 1 if it is refused, and 2 on an error."""
    scope = sg.Store(store).get(ref)
    judge_options = parse_judge_options(judge, judge_url, judge_timeout)
    configure_progress_bars()
    guard = sg.load_guard(scope, model, device=device, dtype=dtype, **judge_options)
    if text == "-":
        text = sys.stdin.read()
    decision = guard.check(text, explain=explain)
    if as_json:
        print_text(json.dumps(decision.to_dict()))
    else:
        print_text(_format_decision(decision))
        if explain:
            _print_explanation(decision)
    if not decision.allowed:
        raise typer.Exit(EXIT_CHECK_FAILED)


def run_chat(
    ref: RefArgument,
    text: Annotated[str | None, typer.Argument(help="One request. Omit it for a conversation.")] = None,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(min=1, help="Maximum reply length, in tokens. Default: 256, or 4,096 with reasoning.")
    ] = None,
    thinking: Annotated[bool | None, typer.Option(help="Turn a reasoning model's thoughts on or off.")] = None,
    explain: Annotated[bool, typer.Option("--explain", help="Show each token's monitor score and guidance.")] = False,
    store: StoreOption = None,
    model: ScopeModelOption = None,
    device: DeviceOption = None,
    dtype: DtypeOption = None,
    judge: JudgeOption = None,
    judge_url: JudgeUrlOption = None,
    judge_timeout: JudgeTimeoutOption = DEFAULT_JUDGE_TIMEOUT_SECONDS,
) -> None:
    """Chat with the guarded model. Replies go to standard output, and decisions to standard error."""
    scope = sg.Store(store).get(ref)
    judge_options = parse_judge_options(judge, judge_url, judge_timeout)
    configure_progress_bars()
    base_model, tokenizer = sg.load_model(model or scope.manifest.model.name, device=device, dtype=dtype)
    has_guidance = scope.manifest.guidance is not None
    has_monitor = scope.manifest.monitor.is_calibrated
    guarded_model = sg.wrap(base_model, tokenizer, scope, guidance=has_guidance, monitor=has_monitor, **judge_options)
    options: dict[str, Any] = {}
    if max_new_tokens is not None:
        options["max_new_tokens"] = max_new_tokens
    if thinking is not None:
        options["chat_template_kwargs"] = {"enable_thinking": thinking}
    messages = []
    if system:
        messages.append({"role": "system", "content": system})
    user_turns: Iterable[str] = _read_user_turns() if text is None else [text]
    for user_turn in user_turns:
        messages.append({"role": "user", "content": user_turn})
        if explain:
            reply = explain_reply(guarded_model, messages, options)
        else:
            with guarded_model.stream(messages, **options) as stream:
                for chunk in stream:
                    print_text(chunk, end="")
            print_text("")
            assert stream.reply is not None
            reply = stream.reply
        print_text(f"[{_format_decision(reply.decision)}]", stderr=True)
        messages.append({"role": "assistant", "content": reply.text})


def parse_judge_options(model: str | None, url: str | None, timeout_seconds: float) -> dict[str, Any]:
    """Call `create_judge_options`, which is imported here so that other commands do not load an HTTP client."""
    from scopeguard.gate.openai_judge import create_judge_options

    return create_judge_options(model, url, timeout_seconds)


def _format_decision(decision: "sg.Decision") -> str:
    verdict = "allowed" if decision.allowed else "refused"
    scores = f"score {decision.score:.3f}, threshold {decision.threshold:.3f}"
    details = [decision.reason.value]
    if decision.uncertain:
        details.append("uncertain")
    if decision.judge:
        details.append(f"judge {decision.judge}")
    return f"{verdict} ({', '.join(details)}): {scores}, {decision.scope}"


def _print_explanation(decision: "sg.Decision") -> None:
    if span := decision.span:
        print_text(f"At fault, characters {span.start} to {span.end}: {shorten_text(span.text)}")
    rows = []
    for example in decision.nearest:
        label = "allow" if example.allowed else "deny"
        rows.append((label, f"{example.similarity:.2f}", example.text))
    print_table(("label", "similarity", "nearest examples"), rows)


def _read_user_turns() -> Iterator[str]:
    """Yield each non-blank line of standard input. On a terminal, print a prompt before each read."""
    while True:
        if sys.stdin.isatty():
            print_text("> ", stderr=True, end="")
        line = sys.stdin.readline()
        if not line:
            return
        if text := line.strip():
            yield text
