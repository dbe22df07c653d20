import json
from pathlib import Path

import pytest

import scopeguard as sg

POLICY_PATHS = sorted((Path(__file__).parents[3] / "policies").glob("*.yaml"))
HEADER = "name: shop\ndescription: Orders.\n"


@pytest.fixture
def load_policy(tmp_path):
    def load_text(text, file_name="policy.yaml"):
        path = tmp_path / file_name
        path.write_bytes(text.encode())
        return sg.Policy.from_file(path)

    return load_text


@pytest.mark.parametrize("path", POLICY_PATHS, ids=lambda path: path.stem)
def test_example_policies_load(path):
    policy = sg.Policy.from_file(path)
    assert policy.name == path.stem
    assert len(policy.allow) >= 30


def test_yaml_scalars_remain_strings(load_policy):
    items = "  - yes\n  - no\n  - 12345\n  - 007\n  - 1.10\n  - null\n  -\n  - !!str 5\n"
    text = f"\ufeff{HEADER}allow:\n{items}small_talk: no\ndeny:\n"
    policy = load_policy(text.replace("\n", "\r\n"))
    assert policy.allow == ("yes", "no", "12345", "007", "1.10", "null", "5")
    assert policy.small_talk is False
    assert policy.deny == ()


def test_yaml_comments_are_ignored(load_policy):
    policy = load_policy(
        HEADER + "false_refusal_rate: 0.05 # 5%\ndeny: #none\nconstitution:\n#1 comment\nallow: # 5 examples\n"
        '  - a # comment\n  - b  # 2024 tickets\n  - "order # 12" # 3\n  - learn C#\n  - # empty\n  #- disabled\n'
    )
    assert policy.allow == ("a", "b", "order # 12", "learn C#")
    assert policy.false_refusal_rate == 0.05


@pytest.mark.parametrize(
    "item",
    ["order #12", "order # 12", "order # A12 is late", "order  #12", "order  # 12", "#1 fan", "# 1 fan", "#refund"],
)
@pytest.mark.parametrize("template", ["allow:\n  - {}\n  - b\n", "deny:\n- {}", "exclude: []\nconstitution: {}\n"])
def test_text_truncated_by_yaml_comment_is_rejected(load_policy, template, item):
    with pytest.raises(sg.PolicyError, match=r"line 4: .* as a comment"):
        load_policy(HEADER + template.format(item))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + "alow: [a]", "alow: unknown key"),
        (HEADER + "allow: [Hi there]\ndeny: [hi  THERE]", "allow, deny: 'Hi there' is under both"),
        (HEADER + "allow:\n  - fine\n  - error: card declined", "line 5"),
        (HEADER + "allow:\n  - !urgent card lost", "line 4"),
        (HEADER + "allow:\n  - !help", "line 4"),
        (HEADER + "refusal: Sorry: no", "line 3"),
        (HEADER + "allow: [a]\nallow: [b]", "duplicate key 'allow'"),
        (HEADER + "false_refusal_rate: 5", "false_refusal_rate"),
        (HEADER + "allow: missing.txt", "missing.txt"),
        (HEADER + "allow: [jan.csv, feb.csv]", "`file: jan.csv`"),
        (HEADER + "exclude: topics.txt", "`file: topics.txt`"),
        (HEADER + "constitution: missing.md", "missing.md"),
        (HEADER + "constitution: docs/Support Policy v2.pdf", "export it as Markdown"),
        (HEADER + "constitution: Support Policy.docx", "export it as Markdown"),
        ("name: ../up\ndescription: x", "name: use up to"),
        ("name: shop\ndescription: policy.yaml", "under `constitution`"),
        ("name: shop", "description"),
        (HEADER + "read_as_allowed: orders\nread_as_conduct: [Orders.]", "read_as_conduct: 'Orders.' is under both"),
        (HEADER + "read_as_excluded: '?'", "contains no word"),
        ("- a", "must hold keys"),
        ("", "must hold keys"),
    ],
)
def test_invalid_policy_error_names_cause(load_policy, text, message):
    with pytest.raises(sg.PolicyError, match=message):
        load_policy(text)


def test_read_as_accepts_a_quotation_or_a_list(load_policy):
    policy = load_policy(HEADER + "read_as_allowed: orders, returns\nread_as_excluded: [loans, 401]\nread_as_conduct:")
    assert policy.get_reading_corrections() == {"orders, returns": "allowed", "loans": "excluded", "401": "excluded"}
    assert sg.Policy(**policy.model_dump()) == policy


def test_constructor_raises_policy_error():
    with pytest.raises(sg.PolicyError, match="colour: unknown key"):
        sg.Policy(name="a", description="b", colour="red")


def test_paths_are_relative_to_policy(tmp_path, load_policy):
    (tmp_path / "in.txt").write_text("one\n\ntwo\nOne\n")
    (tmp_path / "Support rules").write_text("# Rules\nBanking only.")
    fields = {"name": "a", "constitution": "Support rules", "allow": "in.txt", "deny": ["x", 12]}
    policy = load_policy(json.dumps(fields), "policy.json")
    assert policy.allow == ("one", "two")
    assert policy.deny == ("x", "12")
    assert policy.constitution == "# Rules\nBanking only.\n"


def test_item_naming_existing_file_requires_file_or_text_key(tmp_path, load_policy):
    path = tmp_path / "jan 2025.txt"
    path.write_text("one\n")
    with pytest.raises(sg.PolicyError, match="could be a file or a prompt"):
        load_policy(HEADER + "allow: [hello, jan 2025.txt]")
    assert load_policy(HEADER + "allow: [file: jan 2025.txt, text: jan 2025.txt]").allow == ("one", "jan 2025.txt")
    assert sg.Policy(name="a", description="b", allow=[path, "two"]).allow == ("one", "two")


def test_text_that_mentions_file_remains_literal(load_policy):
    constitution = "Answer only questions about the content of handbook.pdf"
    policy = load_policy(HEADER + f"allow: [how do I open data.csv, package.json]\nconstitution: {constitution}")
    assert policy.allow == ("how do I open data.csv", "package.json")
    assert policy.constitution == constitution


def test_embedded_policy_treats_file_names_as_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "jan.csv").write_text("text\nsecret\n")
    fields = {
        "name": "a",
        "description": "jan.csv",
        "allow": ["jan.csv", "feb.csv"],
        "exclude": ["jan.csv"],
        "constitution": "docs/Support Policy v2.pdf",
    }
    policy = sg.Policy.model_validate(fields, context={"folder": None})
    assert policy.model_dump(mode="json", include=set(fields)) == fields
    with pytest.raises(ValueError, match="cannot reference a file"):
        sg.Policy.model_validate(fields | {"deny": [{"file": "jan.csv"}]}, context={"folder": None})
