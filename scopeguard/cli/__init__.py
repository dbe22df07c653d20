"""The `scopeguard` command. Each command defers its heavy imports, so that those without a model start fast."""

import io
import os
import sys
from importlib import metadata
from typing import Annotated

import typer

from scopeguard.cli import authoring, bench, inference, scopes, serve, tokens
from scopeguard.cli.common import EXIT_ERROR, print_text
from scopeguard.errors import ScopeGuardError

app = typer.Typer(
    help="Keep a language model inside one declared scope.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("init")(scopes.create_policy)
app.command("compile")(scopes.compile_policy)
app.command("check")(inference.check_request)
app.command("chat")(inference.run_chat)
app.command("list")(scopes.list_scopes)
app.command("show")(scopes.show_scope)
app.command("rollback")(scopes.roll_back_scope)
app.command("review")(authoring.review_policy)
app.command("eval")(authoring.evaluate_scope)
app.command("diff")(authoring.diff_scopes)
app.command("serve")(serve.serve_api)
app.add_typer(tokens.app, name="token")
app.add_typer(bench.app, name="bench")


def print_version(is_requested: bool) -> None:
    if is_requested:
        print_text(f"scopeguard {metadata.version('scopeguard-llm')}")
        raise typer.Exit


@app.callback()
def parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Declare the options that precede a command."""


def main() -> None:
    """Run the command in `sys.argv`. Every exception exits with `EXIT_ERROR`, which is distinct from a refusal."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the terminal's encoding may lack some characters
    try:
        app()
    except Exception as error:
        if os.environ.get("SCOPEGUARD_DEBUG"):
            raise
        print_text(_format_error(error), stderr=True)
        sys.exit(EXIT_ERROR)


def _format_error(error: Exception) -> str:
    message = str(error)
    if not isinstance(error, ScopeGuardError | OSError):
        message = f"{type(error).__name__}: {message} (SCOPEGUARD_DEBUG=1 shows the traceback)"
    return f"Error: {' '.join(message.split())}"
