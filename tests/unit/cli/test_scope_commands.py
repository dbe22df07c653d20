import re

import pytest
from support.scopes import replace_policy
from typer.testing import CliRunner

import scopeguard as sg
from scopeguard.artifact.manifest import ClauseReading
from scopeguard.cli import app
from scopeguard.cli.readings import format_all_readings, summarize_readings


@pytest.fixture
def store(tmp_path, monkeypatch, tiny_kernel_scope):
    """The default store, with three versions of `fixture`."""
    monkeypatch.setenv("SCOPEGUARD_STORE", str(tmp_path))
    for refusal in ("One.", "Two.", "Three."):
        sg.Store().put(replace_policy(tiny_kernel_scope, refusal=refusal))
    return sg.Store()


def run_command(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


def test_version_option_prints_the_version():
    assert re.fullmatch(r"scopeguard \d+\.\d+\S*\n", run_command("--version"))


def test_rollback_selects_the_previous_or_the_given_version(store):
    assert run_command("rollback", "fixture") == "fixture@2\n"
    assert run_command("rollback", "fixture") == "fixture@1\n"
    assert store.get("fixture").policy.refusal == "One."
    with pytest.raises(sg.StoreError, match="no version before its current version 1"):
        run_command("rollback", "fixture")
    assert run_command("rollback", "fixture", "3") == "fixture@3\n"
    assert store.get("fixture").version == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fixture", "9"], "Its versions are 1, 2, 3"),
        (["other"], "not in the store"),
        (["fixture@1"], "separate arguments"),
        (["fixture"], "Cannot load fixture@2"),
    ],
)
def test_failed_rollback_keeps_the_current_version(store, arguments, message):
    (store.path / "fixture/2/digest").write_text("damaged")
    with pytest.raises(sg.ScopeGuardError, match=message):
        run_command("rollback", *arguments)
    assert store.get("fixture").version == 3


def test_rollback_to_a_given_version_repairs_the_current_file(store):
    (store.path / "fixture/current").write_text("damaged")
    run_command("rollback", "fixture", "2")
    assert store.get("fixture").version == 2


def test_summary_counts_omitted_topics_and_the_listing_has_all():
    readings = [
        ClauseReading(text="Many topics.", label="allowed", topics=tuple(f"topic {index}" for index in range(45))),
        ClauseReading(text="No loans.", label="excluded", topics=("loans",)),
        ClauseReading(text="Tax, maybe.", label="uncertain", topics=("Tax",)),
    ]
    summary = summarize_readings(readings, "shop@1")
    assert "topic 39; and 5 more\nExcluded topics: loans\n" in summary
    assert "neither allowed nor excluded:\n  Tax, maybe." in summary
    assert "topic 44" in format_all_readings(readings)
