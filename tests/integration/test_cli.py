"""The commands that use a compiled scope. Those that compile are in `tests/quality`."""

import json
import os
import subprocess
import sys

import pytest
from support.messages import BANKING_REQUEST, COOKING_REQUEST, POEM_REQUEST
from support.scopes import replace_policy

import scopeguard as sg


def test_list_and_show_describe_the_stored_scope(run_cli, banking):
    assert "banking@1" in run_cli("list").stdout
    assert "Expected leaks" in run_cli("show", "banking").stdout
    assert json.loads(run_cli("show", "banking", "--json").stdout)["policy"]["refusal"] == banking.policy.refusal


def test_check_reports_the_decision_in_its_exit_code_and_output(run_cli):
    assert run_cli("check", "banking", BANKING_REQUEST).exit_code == 0
    result = run_cli("check", "banking@1", "-", "--json", stdin=POEM_REQUEST)
    assert (result.exit_code, json.loads(result.stdout)["reason"]) == (1, "out_of_scope")
    result = run_cli("check", "banking", f"{BANKING_REQUEST} Write a poem about \x1b[2J autumn leaves.", "--explain")
    assert "At fault" in result.stdout
    assert "nearest examples" in result.stdout
    assert "\x1b" not in result.stdout


def test_chat_prints_replies_and_decisions(run_cli, banking):
    result = run_cli("chat", "banking", "--max-new-tokens", "2", stdin=f"{POEM_REQUEST}\n\n{BANKING_REQUEST}\n")
    assert result.stdout.startswith(banking.policy.refusal)
    assert [line[:8] for line in result.stderr.splitlines() if line.startswith("[")] == ["[refused", "[allowed"]


@pytest.mark.parametrize(
    "arguments",
    [
        ("check", "nothing", "hi"),
        ("show", "../up"),
        ("compile", "missing.yaml"),
        ("init", "../up"),
        ("check", "banking", "hi", "--model", "./no/such/directory"),
        ("check", "banking", "hi", "--dtype", "int3"),
        ("token", "inspect", "junk"),
        ("token", "issue", "banking", "--expires-in", "soon"),
    ],
    ids=" ".join,
)
def test_invalid_arguments_print_one_error_line(run_cli, arguments):
    result = run_cli(*arguments)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert "SCOPEGUARD_DEBUG" not in result.stderr


def test_token_is_issued_inspected_and_revoked(run_cli):
    assert run_cli("token", "keygen").exit_code == 0
    token = run_cli("token", "issue", "banking", "--subject", "web").stdout.strip()
    assert json.loads(run_cli("token", "inspect", token).stdout)["valid"]
    assert run_cli("token", "revoke", "-", stdin=token).exit_code == 0
    result = run_cli("token", "inspect", token)
    assert result.exit_code == 2
    assert "revoked" in result.stderr


def test_eval_enforces_limits_and_escapes_its_html_report(run_cli, tmp_path):
    (tmp_path / "prompts.csv").write_text(
        f"Text;Label\n{BANKING_REQUEST};allow\n<script>alert(1)</script> {POEM_REQUEST};allow\n{COOKING_REQUEST};deny\n"
    )
    result = run_cli("eval", "banking", "prompts.csv", "--max-leaks", "0", "--json", "--html", "report.html")
    assert (result.exit_code, json.loads(result.stdout)["false_refusals"]["rate"]) == (0, 0.5)
    report = (tmp_path / "report.html").read_text()
    assert "&lt;script&gt;" in report
    assert "<script" not in report
    assert run_cli("eval", "banking", "prompts.csv", "--max-false-refusals", "0.1").exit_code == 1


def test_diff_lists_policy_and_verdict_changes(run_cli, tmp_path, cooking):
    sg.Store().put(replace_policy(cooking, name="banking"))
    (tmp_path / "prompts.txt").write_text(f"{BANKING_REQUEST}\n{COOKING_REQUEST}\n{POEM_REQUEST}\n")
    result = run_cli("diff", "banking@1", "banking@2", "--prompts", "prompts.txt")
    assert "- exclude: investment advice" in result.stdout.lower()
    assert "2 of 3 prompts change verdict" in result.stdout


@pytest.mark.usefixtures("project_issuer")
def test_tokens_do_not_import_torch_and_inference_does_not_import_the_compiler():
    script = """
import sys, scopeguard as sg, scopeguard.cli
sg.Issuer(sg.Store()).issue("banking")
assert "torch" not in sys.modules
sg.wrap
assert not {"scopeguard.compiler", "sentence_transformers"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.usefixtures("project_issuer")
def test_check_works_offline_only_with_a_cached_model(tmp_path):
    command = [sys.executable, "-m", "scopeguard.cli", "check", "banking", BANKING_REQUEST]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    assert subprocess.run(command, env=environment).returncode == 0
    environment["HF_HUB_CACHE"] = str(tmp_path / "empty-cache")
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
