"""Progress on standard error, for steps that take minutes."""

import math
import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import track

Item = TypeVar("Item")
LOG_LINE_COUNT = 4


def track_progress(items: Iterable[Item], total: int, description: str) -> Iterator[Item]:
    """Yield the `total` `items`, and show `description` with a bar on a terminal or as a few lines in a log."""
    console = Console(stderr=True)
    if console.is_terminal:
        yield from track(items, description, total=total, console=console, transient=True)
        return
    interval = math.ceil(total / LOG_LINE_COUNT)
    for index, item in enumerate(items):
        if index % interval == 0:
            print(f"{description}: {index / total:.0%}", file=sys.stderr, flush=True)
        yield item
