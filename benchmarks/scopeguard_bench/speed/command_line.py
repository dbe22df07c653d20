"""Latency of the command line, from a new process."""

import os
import subprocess
import sys
from functools import partial

import scopeguard as sg
from scopeguard_bench.speed.fixture import SpeedFixture, Tables
from scopeguard_bench.speed.timing import format_milliseconds, measure_median_latencies

COMMAND_LINES = ("--help", "list", "token issue cooking", "check cooking risotto")
RUN_COUNT = 4


def measure_commands(fixture: SpeedFixture) -> Tables:
    """Time the import of the package, and each of `COMMAND_LINES` on the store of `fixture`."""
    environment = os.environ | {
        "SCOPEGUARD_STORE": str(fixture.store.path),
        "SCOPEGUARD_KEYS": str(fixture.issuer.keys),
    }

    def run_python(arguments: list[str], _run_index: int) -> None:
        process = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True)
        if process.returncode > 1:  # 1 means that the request was refused
            raise sg.ScopeGuardError(f"`python {' '.join(arguments)}` exited with status {process.returncode}.")

    commands = {"import scopeguard": partial(run_python, ["-c", "import scopeguard"])}
    for line in COMMAND_LINES:
        commands[f"scopeguard {line}"] = partial(run_python, ["-m", "scopeguard.cli", *line.split()])
    latencies = measure_median_latencies(commands, range(RUN_COUNT))
    table = {f"`{name}`": {"Time": format_milliseconds(latency)} for name, latency in latencies.items()}
    return {"The command line, from a cold process": table}
