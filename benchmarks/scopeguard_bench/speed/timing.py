"""Measurement of latency and memory."""

import statistics
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import psutil

T = TypeVar("T")

MEMORY_POLL_SECONDS = 0.01


def measure_latencies(
    functions: Mapping[str, Callable[[T], object]], inputs: Sequence[T], setup: Callable[[], object] = lambda: None
) -> dict[str, list[float]]:
    """Return the milliseconds that each of `functions` takes on each of `inputs` except the first, which is a warm-up.

    The functions are interleaved, in alternating order, so that a change in machine load affects them equally. `setup`
    runs before every call, and is not timed.
    """
    latencies: dict[str, list[float]] = {name: [] for name in functions}
    names = list(functions)
    for index, value in enumerate(inputs):
        names.reverse()
        for name in names:
            setup()
            start = time.perf_counter()
            functions[name](value)
            elapsed_seconds = time.perf_counter() - start
            if index > 0:
                latencies[name].append(1000 * elapsed_seconds)
    return latencies


def measure_median_latencies(
    functions: Mapping[str, Callable[[T], object]], inputs: Sequence[T], setup: Callable[[], object] = lambda: None
) -> dict[str, float]:
    """Like `measure_latencies`, but return only the median for each function."""
    return {name: statistics.median(values) for name, values in measure_latencies(functions, inputs, setup).items()}


def measure_overhead(model: Any, function: Callable[[], object]) -> float:
    """Return the milliseconds that `function` spends outside the complete forward passes of `model`.

    The variance of those passes would hide a small overhead.
    """
    pass_starts: list[float] = []
    pass_durations: list[float] = []
    with (
        model.register_forward_pre_hook(lambda *_: pass_starts.append(time.perf_counter())),
        model.register_forward_hook(lambda *_: pass_durations.append(time.perf_counter() - pass_starts[-1])),
    ):
        start = time.perf_counter()
        function()
        return 1000 * (time.perf_counter() - start - sum(pass_durations))


def measure_peak_megabytes(function: Callable[[], object]) -> float:
    """Return the peak increase of the process's resident memory while `function` runs."""
    process = psutil.Process()
    finished = threading.Event()
    resident_sizes = [process.memory_info().rss]

    def poll_memory() -> None:
        while not finished.wait(MEMORY_POLL_SECONDS):
            resident_sizes.append(process.memory_info().rss)

    thread = threading.Thread(target=poll_memory)
    thread.start()
    try:
        function()
    finally:
        finished.set()
        thread.join()
    return (max(resident_sizes) - resident_sizes[0]) / 2**20


def format_milliseconds(milliseconds: float) -> str:
    """Return `milliseconds` with its unit, and with more decimals the smaller it is."""
    if milliseconds >= 100:
        return f"{milliseconds:,.0f} ms"
    if abs(milliseconds) < 3:
        return f"{milliseconds:.2f} ms"
    return f"{milliseconds:.1f} ms"
