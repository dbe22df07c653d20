import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import scopeguard as sg
from scopeguard.policy.editing import PolicyEditor

HEADER = "# top\nname: a\ndescription: b\n"
LAYOUTS = [
    HEADER,
    HEADER.rstrip(),
    "---\n" + HEADER + "...\n",
    HEADER + "allow:\n  - one  # why\n  # more\n  - two\n\ndeny:\n- three\nrefusal: No.\n",
    HEADER + "allow: [one, two]  # short\ndeny: []\n",
    HEADER + "allow: [one, {file: in.txt},]\ndeny: [file: out.txt]\n",
    HEADER + "allow: in.txt  # a file\ndeny:\nrefusal: No.",
    HEADER + "allow:\n  - |\n    one\n    two\n\n# next\ndeny: ~\n",
    HEADER + "refusal: |\n  No.",
    HEADER + "allow: &examples\n  - one\n  - two\ndeny: &denied  # why\n- three\n",
    HEADER + "allow: &examples [one]\ndeny: !!seq\n    - {file: out.txt}\n    -\n",
    HEADER + "background: [&first one]\nallow:\n  - *first\nrefusal: No.\n",
    HEADER + "background: &shared [one]\nallow: *shared\n",
    "\ufeff" + (HEADER + "allow:\n  - file: in.txt\n").replace("\n", "\r\n"),
    '{"name": "a", "description": "b", "allow": "in.txt"}',
]


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=8, derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(prompt=st.text(st.characters(codec="utf-8") | st.sampled_from('"#:\\\n')).map("yes {}.".format))
@example(prompt="in.txt")
def test_save_appends_prompts_and_preserves_other_content(tmp_path, layout, prompt):
    path = tmp_path / ("policy.json" if layout.startswith("{") else "policy.yaml")
    path.write_bytes(layout.encode())
    (tmp_path / "in.txt").write_text("allowed prompt")
    (tmp_path / "out.txt").write_text("denied prompt")
    original_policy = sg.Policy.from_file(path)
    editor = PolicyEditor(path)

    editor.save([prompt], ["no"])
    expected_fields = {"allow": (*original_policy.allow, prompt), "deny": (*original_policy.deny, "no")}
    assert sg.Policy.from_file(path) == original_policy.model_copy(update=expected_fields)
    for comment in ("# top", "# why", "# short", "# a file"):
        assert comment not in layout or comment in path.read_text()

    editor.save([], [])
    assert path.read_bytes() == layout.encode()


@pytest.mark.parametrize("value", ["&shared\n  - one", "&shared [one]", "&shared []"])
def test_editor_rejects_list_aliased_by_another_key(tmp_path, value):
    path = tmp_path / "policy.yaml"
    path.write_text(f"{HEADER}allow: {value}\nbackground: *shared\n")
    with pytest.raises(sg.PolicyError, match=r"cannot append to `allow`.* alias"):
        PolicyEditor(path)


def test_save_does_not_write_invalid_policy(tmp_path):
    path = tmp_path / "policy.yaml"
    text = HEADER + "deny: [one]\n"
    path.write_text(text)
    with pytest.raises(sg.PolicyError, match="under both"):
        PolicyEditor(path).save(["One"], [])
    assert path.read_text() == text


def test_save_does_not_overwrite_concurrent_edit(tmp_path):
    path = tmp_path / "policy.yaml"
    path.write_text(HEADER)
    editor = PolicyEditor(path)
    path.write_text(HEADER + "refusal: Mine.\n")
    with pytest.raises(sg.PolicyError, match="changed"):
        editor.save(["x"], [])
    assert "Mine" in path.read_text()
