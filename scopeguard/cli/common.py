"""The parameters, exit codes and output functions that the commands share."""

import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from scopeguard.errors import ScopeGuardError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
EXIT_CHECK_FAILED = 1  # a request is refused, or an error rate exceeds its limit
EXIT_ERROR = 2
CONTROL_CHARACTER_PATTERN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

RefArgument = Annotated[str, typer.Argument(help="A scope, as name or name@version.")]
PolicyArgument = Annotated[Path, typer.Argument(help="A YAML or JSON policy.")]
StoreOption = Annotated[Path | None, typer.Option("--store", help="Default: SCOPEGUARD_STORE, else ./scopes.")]
ModelOption = Annotated[str, typer.Option(help="A causal LM, as a Hub name or a directory.")]
ScopeModelOption = Annotated[str | None, typer.Option(help="Default: the model that the scope was compiled for.")]
DeviceOption = Annotated[str | None, typer.Option(help="Default: cuda if it is available, else cpu.")]
DtypeOption = Annotated[str | None, typer.Option(help="float32, bfloat16 or float16. Default: the device's fastest.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def print_text(text: str, *, stderr: bool = False, end: str = "\n") -> None:
    """Print `text`, with control characters escaped, and then `end`. `stderr` selects standard error."""
    escaped_text = CONTROL_CHARACTER_PATTERN.sub(lambda match: ascii(match[0])[1:-1], text)
    stream = sys.stderr if stderr else sys.stdout
    print(escaped_text, end=end, file=stream, flush=True)


def shorten_text(text: str, max_length: int = 110) -> str:
    """Return `text` as one line of at most `max_length` characters. A truncated line ends with an ellipsis."""
    line = " ".join(text.split())
    if len(line) <= max_length:
        return line
    return f"{line[: max_length - 3]}..."


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print `header` and `rows` in left-aligned columns."""
    table = [[shorten_text(str(cell)) for cell in row] for row in [header, *rows]]
    column_widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        padded_cells = [cell.ljust(width) for cell, width in zip(row, column_widths, strict=True)]
        print_text("  ".join(padded_cells).rstrip())


def configure_progress_bars() -> None:
    """Disable the progress bar for loading weights. Keep those for downloads if standard error is a terminal."""
    from huggingface_hub.utils.tqdm import enable_progress_bars
    from transformers.utils import logging

    logging.disable_progress_bar()
    if sys.stderr.isatty():
        enable_progress_bars()


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Convert a failed import into an error that says how to install the optional dependency group `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ScopeGuardError(
            f'This command requires {error.name}. In the ScopeGuard checkout, run: pip install ".[{extra}]"'
        ) from error
