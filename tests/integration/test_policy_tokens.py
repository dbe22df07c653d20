import shutil

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from support.generation import decode_replies, encode_conversations, forbid_forward_passes
from support.keyword_classifier import with_each_classifier
from support.messages import BANKING_REQUEST, COOKING_REQUEST, POEM_REQUEST
from support.scopes import create_issuer, replace_policy

import scopeguard as sg

pytestmark = with_each_classifier


@pytest.fixture
def isolated_issuer(tmp_path, banking_scope):
    return create_issuer(tmp_path, banking_scope)


def test_generate_accepts_one_token_per_row(token_guarded_model, issuer, tokenizer, banking_scope, cooking_scope):
    banking_token = issuer.issue("banking")
    cooking_token = issuer.issue("cooking@1")
    combined_token = issuer.issue(["banking", "cooking"])
    inputs = encode_conversations(
        tokenizer, [BANKING_REQUEST, BANKING_REQUEST, COOKING_REQUEST, COOKING_REQUEST, POEM_REQUEST]
    )
    tokens = [banking_token, cooking_token, banking_token, combined_token, combined_token]
    texts = decode_replies(tokenizer, inputs, token_guarded_model.generate(**inputs, token=tokens, max_new_tokens=8))
    refusals = (banking_scope.policy.refusal, cooking_scope.policy.refusal)
    assert [text in refusals for text in texts] == [False, True, True, False, True]
    assert (texts[2], texts[1]) == refusals
    assert token_guarded_model.check(COOKING_REQUEST, token=combined_token).scope == "cooking@1"
    assert "".join(token_guarded_model.stream(COOKING_REQUEST, token=banking_token)) == banking_scope.policy.refusal


def test_new_version_does_not_affect_existing_token(model, tokenizer, isolated_issuer, cooking_scope):
    guard = sg.Guard(model, tokenizer, isolated_issuer.store)
    old_token = isolated_issuer.issue("banking")
    assert isolated_issuer.store.put(replace_policy(cooking_scope, name="banking")) == "banking@2"
    assert guard.check(BANKING_REQUEST, token=old_token).reason == "in_scope"
    assert guard.check(BANKING_REQUEST, token=isolated_issuer.issue("banking")).reason == "out_of_scope"


def reencode_token(token, key, algorithm, **changed_claims):
    decoded_token = jwt.decode_complete(token, options={"verify_signature": False})
    headers = {"kid": decoded_token["header"]["kid"]}
    return jwt.encode(decoded_token["payload"] | changed_claims, key, algorithm, headers=headers)


def replace_payload(token):
    header, _, signature = token.split(".")
    payload = reencode_token(token, None, "none", sub="x").split(".")[1]
    return f"{header}.{payload}.{signature}"


def read_private_key(issuer):
    return max(issuer.keys.iterdir()).read_bytes()


INVALID_TOKEN_FACTORIES = {
    "missing": lambda issuer, token: None,
    "malformed": lambda issuer, token: "not.a.token",
    "expired": lambda issuer, token: reencode_token(token, read_private_key(issuer), "EdDSA", exp=1),
    "integer subject": lambda issuer, token: reencode_token(token, read_private_key(issuer), "EdDSA", sub=42),
    "modified payload": lambda issuer, token: replace_payload(token),
    "unsigned": lambda issuer, token: reencode_token(token, None, "none"),
    "hmac": lambda issuer, token: reencode_token(token, "k" * 32, "HS256"),
    "other key": lambda issuer, token: reencode_token(token, Ed25519PrivateKey.generate(), "EdDSA"),
    "other audience": lambda issuer, token: sg.Issuer(issuer.store, issuer.keys, audience="x").issue("banking"),
    "revoked": lambda issuer, token: issuer.revoke(token) and token,
    "path as id": lambda issuer, token: reencode_token(token, None, "none", jti="../../x"),
}


@pytest.mark.parametrize("create_invalid_token", INVALID_TOKEN_FACTORIES.values(), ids=INVALID_TOKEN_FACTORIES)
def test_invalid_token_raises_before_model_runs(token_guarded_model, issuer, model, tokenizer, create_invalid_token):
    valid_token = issuer.issue("banking")
    assert token_guarded_model.check(BANKING_REQUEST, token=valid_token).reason == "in_scope"
    invalid_token = create_invalid_token(issuer, valid_token)
    calls = [
        lambda: token_guarded_model.check(BANKING_REQUEST, token=invalid_token),
        lambda: token_guarded_model.chat(BANKING_REQUEST, token=invalid_token),
        lambda: token_guarded_model.stream(BANKING_REQUEST, token=invalid_token),
        lambda: token_guarded_model.generate(
            **encode_conversations(tokenizer, [BANKING_REQUEST] * 2), token=[issuer.issue("banking"), invalid_token]
        ),
    ]
    with forbid_forward_passes(model):
        for call in calls:
            with pytest.raises(sg.TokenError) as error_info:
                call()
            assert str(invalid_token) not in str(error_info.value)


def test_replaced_artifact_invalidates_token(model, tokenizer, isolated_issuer, cooking_scope):
    guard = sg.Guard(model, tokenizer, isolated_issuer.store)
    token = isolated_issuer.issue("banking")
    assert guard.check(BANKING_REQUEST, token=token).reason == "in_scope"
    shutil.rmtree(isolated_issuer.store.path / "banking")
    assert isolated_issuer.store.put(replace_policy(cooking_scope, name="banking")) == "banking@1"
    with pytest.raises(sg.TokenError, match="not the artifact"):
        guard.check(COOKING_REQUEST, token=token)


def test_guard_with_fixed_scope_rejects_token(guarded_model, issuer):
    with pytest.raises(sg.TokenError, match="fixed scope"):
        guarded_model.check(BANKING_REQUEST, token=issuer.issue("cooking"))
