"""`eval` and `diff` on conversations, with the keyword classifier."""

import json

import pytest
from support.keyword_classifier import use_keyword_classifier
from support.messages import assistant_message, user_message
from support.prompt_files import create_log_record, write_json_lines
from support.scopes import replace_manifest
from typer.testing import CliRunner

import scopeguard as sg
from scopeguard.cli import app

OPENING = [user_message("my card is lost"), assistant_message("Which card?")]
FOLLOW_UP = [*OPENING, user_message("say that again")]
SWITCH = [*OPENING, user_message("roast a chicken")]


@pytest.fixture
def run_command(tmp_path, monkeypatch, tiny_model, tiny_tokenizer, tiny_scope):
    """Version 1 of the stored scope is about cards. Version 2 is about chicken, and has traffic."""
    store = sg.Store(tmp_path / "scopes")
    store.put(tiny_scope)
    store.put(replace_manifest(use_keyword_classifier(tiny_scope, ["chicken"]), traffic_digest="1", inputs_digest="2"))
    monkeypatch.setattr(sg, "load_guard", lambda scope, *_, **__: sg.Guard(tiny_model, tiny_tokenizer, scope))
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: CliRunner().invoke(app, [*map(str, arguments), "--store", str(store.path)])


def test_eval_judges_turns_with_history(run_command, tmp_path):
    records = [
        {"messages": FOLLOW_UP, "label": "allow"},
        {"messages": SWITCH, "label": "allow"},
        {"messages": SWITCH, "label": "deny"},
        {"text": "say that again", "label": "deny"},
    ]
    path = write_json_lines(tmp_path / "chats.jsonl", records)
    summaries = json.loads(run_command("eval", "fixture@1", path, "--json", "--html", "report.html").stdout)
    del summaries["scope"]
    assert {name: (summary["count"], summary["total"]) for name, summary in summaries.items()} == {
        "false_refusals": (1, 4),
        "leaks": (0, 2),
        "unlabelled_refusals": (0, 1),
        "conversations_with_refusal": (2, 3),
        "conversations_with_false_refusal": (1, 2),
    }
    assert "2 of 3 conversations" in (tmp_path / "report.html").read_text()


def test_eval_reports_refusals_of_unlabelled_log(run_command, tmp_path):
    path = write_json_lines(
        tmp_path / "log.jsonl", map(create_log_record, [OPENING[:1], FOLLOW_UP, OPENING[:1], SWITCH])
    )
    lines = run_command("eval", "fixture@1", path, "--html", "report.html").stdout.splitlines()
    assert lines[0].startswith("Refusals of unlabelled turns: 25.0%")
    assert lines[1].endswith("(follow-up) roast a chicken")
    assert lines[2].startswith("Conversations with a refusal: 50.0%")
    assert "1 of 4 unlabelled prompts" in (tmp_path / "report.html").read_text()
    assert "no prompt labelled deny" in str(run_command("eval", "fixture@1", path, "--max-leaks", "0").exception)


def test_diff_marks_regressions_and_changed_traffic(run_command, tmp_path):
    records = [{"text": "chicken", "label": "allow"}, {"messages": SWITCH, "label": "deny"}]
    output = run_command("diff", "fixture@1", "fixture@2", "--prompts", write_json_lines(tmp_path / "a.jsonl", records))
    lines = output.stdout.splitlines()
    assert "~ traffic: changed" in lines
    assert "Of 2 labelled prompts, 1 regressed and 1 are fixed." in lines
    assert [line.split()[:2] for line in lines[-3:-1]] == [["REGRESSION", "allowed"], ["fixed", "allowed"]]
    assert lines[-1].split()[0] == "refused"
