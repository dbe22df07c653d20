"""Every release must open what earlier ones stored. Never regenerate a fixture; add a directory for a new format.

Each directory holds a scope whose probes are truncated to save space, and tokens whose private key was deleted. All
scopes are for the tiny model.
"""

import json

import pytest
from support.paths import FIXTURE_DIRECTORY, TINY_MODEL_DIRECTORY

import scopeguard as sg


@pytest.mark.parametrize("directory", sorted(FIXTURE_DIRECTORY.glob("format-*")), ids=lambda directory: directory.name)
def test_stored_artifacts_and_tokens_still_work(directory):
    expected = json.loads((directory / "expected.json").read_text())
    store = sg.Store(directory / "scopes")
    assert store.get("fixture").digest == expected["digest"]
    guarded_model = sg.wrap(*sg.load_model(str(TINY_MODEL_DIRECTORY), device="cpu", dtype="float32"), store)
    for text, score in expected["scores"].items():
        decision = guarded_model.chat(text, token=expected["token"], max_new_tokens=2).decision
        assert decision.score == pytest.approx(score, abs=0.005)
    with pytest.raises(sg.TokenError, match="revoked"):
        guarded_model.check("hello", token=expected["revoked"])


def test_gate_only_artifact_of_format_2_checks_requests_and_not_replies(tiny_model, tiny_tokenizer, tiny_kernel_scope):
    manifest_fields = json.loads(tiny_kernel_scope.manifest_bytes) | {"guidance": None}
    scope = sg.Scope(json.dumps(manifest_fields).encode(), tiny_kernel_scope.tensor_bytes)
    guard = sg.Guard(tiny_model, tiny_tokenizer, scope)
    assert guard.check("my card is lost").reason == "in_scope"
    with pytest.raises(sg.UnsupportedError, match="Recompile"):
        guard.check_reply("my card is lost", "order a new card")
