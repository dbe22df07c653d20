"""`bench speed`: the latency of every interface, interleaved with that of other guards."""

import sys
from pathlib import Path

import scopeguard as sg
from scopeguard_bench.results import format_table, write_local_report
from scopeguard_bench.speed import command_line, local, serving
from scopeguard_bench.speed.fixture import SpeedFixture, Table, Tables

# Routers and the server call torch from their own threads. After that, OpenMP's threads sleep between operations and
# the whole process is slower, so those parts run last.
PARTS = {
    "replies": local.measure_replies,
    "batches": local.measure_batches,
    "scaling": local.measure_scaling,
    "cli": command_line.measure_commands,
    "decisions": local.measure_decisions,
    "serving": serving.measure_serving,
}


def run_benchmark(model_name: str, serving_model_name: str, part_names: list[str], output_directory: Path) -> str:
    """Run the benchmark and return its Markdown report.

    Args:
        model_name: The model of every part except "serving".
        serving_model_name: The model of the part "serving".
        part_names: The keys of `PARTS` to run.
        output_directory: Receives the report and its JSON.
    """
    if unknown_names := set(part_names) - set(PARTS):
        raise sg.InputError(f"Unknown part {min(unknown_names)!r} in --parts; choose from {', '.join(PARTS)}.")
    fixtures: dict[str, SpeedFixture] = {}
    results: Tables = {}
    for part_name, measure_part in PARTS.items():
        if part_name not in part_names:
            continue
        print(f"Timing {part_name}", file=sys.stderr)
        part_model_name = serving_model_name if part_name == "serving" else model_name
        if part_model_name not in fixtures:
            fixtures[part_model_name] = SpeedFixture(part_model_name)
        results |= measure_part(fixtures[part_model_name])
    body = "\n".join(_format_section(title, table) for title, table in results.items())
    settings = {"model": model_name, "serving model": serving_model_name}
    return write_local_report(output_directory, "speed", settings, results, body)


def _format_section(title: str, table: Table) -> str:
    columns = list(dict.fromkeys(column for row in table.values() for column in row))
    rows = [[name, *map(row.get, columns)] for name, row in table.items()]
    return f"## {title}\n\n{format_table(['', *columns], rows)}"
