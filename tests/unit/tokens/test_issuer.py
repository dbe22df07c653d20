import errno
import json
import os
import shutil
import time
from datetime import datetime, timedelta
from uuid import UUID

import jwt
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.paths import REPOSITORY_ROOT
from support.scopes import create_issuer

import scopeguard as sg

FIXTURE_DIRECTORY = REPOSITORY_ROOT / "tests/fixtures/format-2"
FIXTURE_TOKENS = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())


@pytest.fixture(scope="module")
def scope():
    return sg.Store(FIXTURE_DIRECTORY / "scopes").get("fixture")


@pytest.fixture
def issuer(tmp_path, scope):
    return create_issuer(tmp_path, scope)


def copy_store(store, destination, *excluded_names):
    return sg.Store(shutil.copytree(store.path, destination, ignore=shutil.ignore_patterns(*excluded_names)))


def assert_revoked(store, token):
    with pytest.raises(sg.TokenError, match="has been revoked"):
        sg.Verifier(store).verify(token)


def test_keygen_rotates_keys_and_keeps_private_keys_out_of_store(issuer, tmp_path):
    old_token = issuer.issue("fixture")
    new_key_id = issuer.keygen()
    new_token = issuer.issue("fixture")
    assert {path.stat().st_mode & 0o077 for path in [issuer.keys, *issuer.keys.iterdir()]} == {0}
    assert not any(b"PRIVATE KEY" in path.read_bytes() for path in issuer.store.path.rglob("*") if path.is_file())
    shutil.rmtree(issuer.keys)
    verifier = sg.Verifier(copy_store(issuer.store, tmp_path / "copy"))
    assert verifier.verify(old_token).key_id != verifier.verify(new_token).key_id == new_key_id
    with pytest.raises(sg.TokenError, match="inside the store"):
        sg.Issuer(issuer.store, issuer.store.path / "keys")


def test_revoke_rejects_values_that_identify_no_token_of_the_store(issuer, scope, tmp_path):
    claims = sg.Verifier(issuer.store).verify(issuer.issue("fixture"))
    other_store_token = create_issuer(tmp_path / "other", scope).issue("fixture")
    for invalid_value in (claims.key_id, claims.id[:-1], other_store_token, None, claims):
        with pytest.raises(sg.ScopeGuardError):
            issuer.revoke(invalid_value)
    assert issuer.revoke(claims.id) == claims.id


def test_revocation_survives_copy_without_revoked_directory(issuer, tmp_path):
    revoked_token, later_revoked_token, valid_token = (issuer.issue("fixture") for _ in range(3))
    issuer.revoke(revoked_token)
    store_copy = copy_store(issuer.store, tmp_path / "copy", ".revoked")
    assert_revoked(store_copy, revoked_token)
    sg.Issuer(store_copy, issuer.keys).revoke(later_revoked_token)  # creates .revoked/ again
    assert_revoked(store_copy, revoked_token)
    assert_revoked(store_copy, later_revoked_token)
    assert sg.Verifier(store_copy).verify(valid_token)


def test_copy_without_hidden_directories_accepts_no_token(issuer, tmp_path):
    with pytest.raises(sg.TokenError, match="key that this store does not have"):
        sg.Verifier(copy_store(issuer.store, tmp_path / "copy", ".*")).verify(issuer.issue("fixture"))


@pytest.mark.parametrize(
    "run_operation",
    [sg.Issuer.keygen, lambda issuer: issuer.issue("fixture"), lambda issuer: issuer.revoke("0" * 32)],
    ids=["keygen", "issue", "revoke"],
)
def test_issuer_replicates_existing_revocations(issuer, tmp_path, run_operation):
    shutil.copytree(FIXTURE_DIRECTORY / "scopes", issuer.store.path, dirs_exist_ok=True)
    assert_revoked(issuer.store, FIXTURE_TOKENS["revoked"])
    run_operation(issuer)
    store_copy = copy_store(issuer.store, tmp_path / "copy", ".revoked")
    assert_revoked(store_copy, FIXTURE_TOKENS["revoked"])
    assert sg.Verifier(store_copy).verify(FIXTURE_TOKENS["token"])


def test_read_only_store_allows_issue_and_rejects_revoke(issuer, monkeypatch, caplog):
    def raise_read_only(descriptor):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    shutil.copytree(FIXTURE_DIRECTORY / "scopes", issuer.store.path, dirs_exist_ok=True)
    monkeypatch.setattr(os, "fsync", raise_read_only)
    token = issuer.issue("fixture")
    assert sg.Verifier(issuer.store).verify(token)
    assert "Cannot copy revocations" in caplog.text
    with pytest.raises(sg.StoreError, match="Read-only"):
        issuer.revoke(token)


def test_unreadable_revocations_reject_every_token(issuer):
    token = issuer.issue("fixture")
    (issuer.store.path / ".revoked").touch()
    with pytest.raises(sg.TokenError, match="cannot be read"):
        sg.Verifier(issuer.store).verify(token)


@pytest.mark.parametrize(
    ("subject", "expected_subject"), [(42, "42"), (UUID(int=1), "00000000-0000-0000-0000-000000000001"), ("é", "é")]
)
def test_issue_stores_subject_as_string(issuer, subject, expected_subject):
    assert sg.Verifier(issuer.store).verify(issuer.issue("fixture", subject=subject)).subject == expected_subject


@pytest.mark.parametrize("subject", [None, True, 4.2, b"alice", ["alice"], pytest.param("x" * 64_000, id="too long")])
def test_issue_rejects_invalid_subject(issuer, subject):
    with pytest.raises(sg.TokenError, match="subject"):
        issuer.issue("fixture", subject=subject)


@pytest.mark.parametrize(
    "lifetime", [3600, "1h", None, datetime(2100, 1, 1), timedelta(0), timedelta(seconds=0.5), timedelta(days=-1)]
)
def test_issue_rejects_invalid_lifetime(issuer, lifetime):
    with pytest.raises(sg.TokenError, match="got lifetime="):
        issuer.issue("fixture", lifetime=lifetime)


@pytest.mark.parametrize("constructor", [sg.Issuer, sg.Verifier])
@pytest.mark.parametrize("parameter_name", ["issuer", "audience"])
@pytest.mark.parametrize("value", [42, None, "", b"api", ["api"]])
def test_constructors_reject_invalid_issuer_or_audience(tmp_path, constructor, parameter_name, value):
    with pytest.raises(sg.TokenError, match=f"got {parameter_name}="):
        constructor(sg.Store(tmp_path), **{parameter_name: value})


def test_issue_rejects_mismatched_key_pair(issuer):
    (old_key_path,) = issuer.keys.iterdir()
    shutil.copy(old_key_path, issuer.keys / f"{issuer.keygen()}.pem")
    with pytest.raises(sg.TokenError, match="key pair"):
        issuer.issue("fixture")


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])
@given(
    subject=st.text() | st.integers() | st.uuids(),
    options=st.fixed_dictionaries({"issuer": st.text(min_size=1), "audience": st.text(min_size=1)}),
    lifetime=st.timedeltas(min_value=timedelta(minutes=1)),
)
def test_every_issued_token_verifies(issuer, subject, options, lifetime):
    token = sg.Issuer(issuer.store, issuer.keys, **options).issue("fixture", subject=subject, lifetime=lifetime)
    assert sg.Verifier(issuer.store, **options).verify(token).subject == str(subject)


def test_verify_accepts_issuer_clock_that_is_ahead(issuer, monkeypatch):
    future_time = time.time() + 60
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: future_time)
        token = issuer.issue("fixture")
    assert jwt.decode(token, options={"verify_signature": False})["iat"] > time.time()
    assert sg.Verifier(issuer.store).verify(token).subject == "default"


def test_trust_system_is_a_signed_claim_that_other_tokens_lack(issuer):
    verifier = sg.Verifier(issuer.store)
    plain_token = issuer.issue("fixture")
    trusted_token = issuer.issue("fixture", trust_system=True)
    assert "trust_system" not in jwt.decode(plain_token, options={"verify_signature": False})
    assert not verifier.verify(plain_token).trust_system
    assert verifier.verify(trusted_token).trust_system
    with pytest.raises(sg.TokenError, match="signature"):
        verifier.verify(f"{trusted_token.rpartition('.')[0]}.{plain_token.rpartition('.')[2]}")
    with pytest.raises(sg.TokenError, match="trust_system='false'"):
        issuer.issue("fixture", trust_system="false")
