"""A process that is killed during a write leaves usable files."""

import signal
import subprocess
import sys

import pytest
import torch
from support.paths import TINY_STORE_DIRECTORY
from support.scopes import create_issuer

import scopeguard as sg
from scopeguard.compiler.cache import load_or_compute

FIXTURE_STORE = sg.Store(TINY_STORE_DIRECTORY)


def run_until_killed(script, completed_writes=0):
    """Run `script` in a process that kills itself in the first `fsync` after `completed_writes`."""
    preamble = f"""
import os, pathlib, scopeguard as sg
remaining_writes = iter(range({completed_writes}))
os.fsync = lambda descriptor: next(remaining_writes, None) is None and os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", preamble + script]).returncode == -signal.SIGKILL


@pytest.mark.parametrize("completed_writes", [0, 2, 3])
def test_killed_put_leaves_usable_store(tmp_path, completed_writes):
    store = sg.Store(tmp_path)
    scope = FIXTURE_STORE.get("fixture")
    script = f"sg.Store({str(store.path)!r}).put(sg.Store({str(FIXTURE_STORE.path)!r}).get('fixture'))"
    run_until_killed(script, completed_writes)
    assert all(store.get(ref) == scope for ref in store.refs())
    assert store.put(scope) == "fixture@1"


def test_killed_review_leaves_policy_unchanged(tmp_path):
    path = tmp_path / "bank.yaml"
    text = "name: bank\ndescription: Bank accounts.\n"
    path.write_text(text)
    run_until_killed(
        "from scopeguard.policy.editing import PolicyEditor\n"
        f"PolicyEditor(pathlib.Path({str(path)!r})).save(['my balance'], [])"
    )
    assert path.read_text() == text


@pytest.mark.parametrize("completed_writes", [0, 1])
def test_killed_revoke_can_be_repeated(tmp_path, completed_writes):
    issuer = create_issuer(tmp_path, FIXTURE_STORE.get("fixture"))
    token = issuer.issue("fixture")
    other_token = issuer.issue("fixture")
    run_until_killed(f"sg.Issuer(sg.Store({str(issuer.store.path)!r})).revoke({token!r})", completed_writes)
    issuer.revoke(token)
    verifier = sg.Verifier(issuer.store)
    assert verifier.verify(other_token)
    with pytest.raises(sg.TokenError, match="revoked"):
        verifier.verify(token)


def test_killed_compile_leaves_usable_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SCOPEGUARD_CACHE", str(tmp_path))
    run_until_killed(
        "import torch\nfrom scopeguard.compiler.cache import load_or_compute\n"
        "load_or_compute('projection', 'a', lambda: {'x': torch.ones(1)})"
    )
    assert load_or_compute("projection", "a", lambda: {"x": torch.tensor([2.0])})["x"] == 2
