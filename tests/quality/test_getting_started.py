"""The README's example, and the commands that compile a policy."""

import json

import pytest
from support.docs import extract_examples
from support.messages import POEM_REQUEST
from support.paths import MODEL_NAME, REPOSITORY_ROOT

import scopeguard as sg


@pytest.mark.usefixtures("project_issuer")
def test_readme_example_runs():
    program = extract_examples(REPOSITORY_ROOT / "README.md")
    assert "assert " in program
    exec(program, {})


def test_init_compile_and_chat(run_cli):
    result = run_cli("init", "shop")
    assert (result.exit_code, result.stdout) == (0, "shop.yaml\n")
    result = run_cli("compile", "shop.yaml", "--model", MODEL_NAME, "--gate-only", "--generator", "none")
    assert (result.exit_code, result.stdout) == (0, "shop@1\n")
    assert "too few" in result.stderr
    assert json.loads(run_cli("show", "shop", "--json").stdout)["expansion"]["allow"]
    result = run_cli("chat", "shop", "--max-new-tokens", "4", stdin=f"{POEM_REQUEST}\n\nWhere is my parcel?\n")
    assert result.stdout.startswith("Sorry, I can't help")
    assert [line[:8] for line in result.stderr.splitlines() if line.startswith("[")] == ["[refused", "[allowed"]


def test_review_adds_labelled_prompts_and_preserves_comments(run_cli, tmp_path):
    original_text = (
        "name: bank  # ours\ndescription: Bank accounts.\nallow:\n  - my balance\n  - lost card\n  - send money\n"
        "# the end\n"
    )
    path = tmp_path / "bank.yaml"
    path.write_text(original_text)
    result = run_cli("review", "bank.yaml", "--model", MODEL_NAME, "--count", "9", stdin="adsuuda")
    policy = sg.Policy.from_file(path)
    answers = json.loads((tmp_path / "bank.yaml.review.json").read_text())
    assert [answer["label"] for answer in answers] == [True, False, True]
    assert policy.allow[3:] == (*answers[0]["examples"], *answers[2]["examples"])
    assert policy.deny == tuple(answers[1]["examples"])
    assert all(prompt in result.stdout for prompt in (*policy.allow[3:], *policy.deny))
    assert set(original_text.splitlines()) <= set(path.read_text().splitlines())
