"""Key generation, and issuing and revoking policy tokens."""

import logging
import os
import secrets
import time
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any
from uuid import UUID

import jwt
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat
from platformdirs import user_data_path

from scopeguard.artifact.store import Store
from scopeguard.disk import write_atomically
from scopeguard.errors import StoreError, TokenError
from scopeguard.tokens.claims import (
    ALGORITHM,
    DEFAULT_AUDIENCE,
    DEFAULT_ISSUER,
    MAX_TOKEN_CHARS,
    TOKEN_ID_PATTERN,
    Claims,
    validate_string_claim,
)
from scopeguard.tokens.storage import get_public_key_path, list_key_ids, replicate_revocations, write_revocation

MIN_LIFETIME = timedelta(seconds=1)  # the resolution of the `exp` claim

logger = logging.getLogger("scopeguard.tokens")


class Issuer:
    """Issues and revokes the policy tokens of `store`.

    `keys` is the private key directory, which must be outside the store. It defaults to `SCOPEGUARD_KEYS`, else to
    `scopeguard/keys` in the user's data directory. `issuer` and `audience` must equal those of the `Verifier`.
    """

    def __init__(
        self,
        store: Store,
        keys: str | os.PathLike[str] | None = None,
        *,
        issuer: str = DEFAULT_ISSUER,
        audience: str = DEFAULT_AUDIENCE,
    ) -> None:
        self.store = store
        self.issuer = validate_string_claim("issuer", issuer)
        self.audience = validate_string_claim("audience", audience)
        self.keys = Path(keys or os.environ.get("SCOPEGUARD_KEYS") or user_data_path("scopeguard") / "keys").absolute()
        if self.keys.resolve().is_relative_to(store.path.resolve()):
            raise TokenError(
                f"Private keys may not be inside the store. Set SCOPEGUARD_KEYS to a directory outside {store.path}."
            )

    def keygen(self) -> str:
        """Generate a key pair and return its id. New tokens use the newest key, and older keys still verify."""
        private_key = Ed25519PrivateKey.generate()
        key_id = f"{time.time_ns():016x}{secrets.token_hex(4)}"  # sorts by creation time
        private_pem = private_key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        public_pem = private_key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
        try:
            self.keys.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomically(self._get_private_key_path(key_id), private_pem, mode=0o600)
            write_atomically(get_public_key_path(self.store.path, key_id), public_pem)
        except OSError as error:
            raise StoreError(f"Cannot write the key: {error}.") from error
        self._replicate_revocations()
        return key_id

    def issue(
        self,
        refs: str | Sequence[str],
        *,
        subject: str | int | UUID = "default",
        lifetime: timedelta = timedelta(days=30),
        trust_system: bool = False,
    ) -> str:
        """Return a token that grants `refs`. A bare name is pinned to its current version.

        `subject` identifies the holder in the decision log, and is stored as a string. `lifetime` is the time until
        the token expires, at least one second. With `trust_system`, a server passes the holder's system and tool
        messages on unchecked.
        """
        if isinstance(subject, bool) or not isinstance(subject, str | int | UUID):
            raise TokenError(f"subject must be a string, an integer or a UUID; got subject={subject!r:.60}.")
        if not isinstance(lifetime, timedelta) or lifetime < MIN_LIFETIME:
            raise TokenError(f"lifetime must be a timedelta of at least 1 second; got lifetime={lifetime!r:.60}.")
        if not isinstance(trust_system, bool):
            raise TokenError(f"trust_system must be True or False; got trust_system={trust_system!r:.60}.")
        if not isinstance(subject, str):
            subject = str(subject)
        if isinstance(refs, str):
            refs = [refs]
        digests_by_ref = {scope.ref: scope.digest for scope in map(self.store.get, refs)}
        if not digests_by_ref:
            raise TokenError("A policy token must name at least one scope.")
        self._replicate_revocations()
        issued_at = int(time.time())
        payload = {
            "iss": self.issuer,
            "aud": self.audience,
            "sub": subject,
            "jti": secrets.token_hex(16),
            "scopes": digests_by_ref,
            "iat": issued_at,
            "exp": issued_at + int(lifetime.total_seconds()),
        }
        if trust_system:
            payload["trust_system"] = True
        token = self._sign_payload(payload)
        if len(token) > MAX_TOKEN_CHARS:
            raise TokenError(
                f"The token would have {len(token):,} characters; the limit is {MAX_TOKEN_CHARS:,}. "
                "Use fewer refs, or a shorter subject, issuer or audience."
            )
        return token

    def revoke(self, token_or_id: str) -> str:
        """Permanently revoke `token_or_id`, a token or its `id` claim, and return the id."""
        key_ids = list_key_ids(self.store.path)
        if isinstance(token_or_id, str) and TOKEN_ID_PATTERN.fullmatch(token_or_id):
            token_id = token_or_id
            has_public_key = bool(key_ids)
        elif isinstance(token_or_id, str) and "." in token_or_id:
            claims = Claims.decode_unverified(token_or_id)
            token_id = claims.id
            has_public_key = claims.key_id in key_ids
        else:
            raise TokenError("Expected a complete policy token, or its `id` of 32 hexadecimal characters.")
        if not has_public_key:
            raise StoreError(f"The store {self.store.path} has no key for this token. Use the store that verifies it.")
        try:
            write_revocation(self.store.path, token_id)
        except OSError as error:
            raise StoreError(f"Cannot write the revocation: {error}. Revoke the token again.") from error
        self._replicate_revocations()
        return token_id

    def _get_private_key_path(self, key_id: str) -> Path:
        return self.keys / f"{key_id}.pem"

    def _find_signing_key_id(self) -> str:
        """Return the id of the store's newest public key whose private key is in `self.keys`."""
        for key_id in list_key_ids(self.store.path):
            if self._get_private_key_path(key_id).exists():
                return key_id
        raise TokenError(f"{self.keys} has no private key for this store. Run: scopeguard token keygen")

    def _sign_payload(self, payload: dict[str, Any]) -> str:
        """Return `payload` as a signed token, after checking the signature against the store's public key."""
        key_id = self._find_signing_key_id()
        private_key_path = self._get_private_key_path(key_id)
        public_key_path = get_public_key_path(self.store.path, key_id)
        try:
            token = jwt.encode(payload, private_key_path.read_bytes(), ALGORITHM, headers={"kid": key_id})
            jwt.PyJWS().decode(token, public_key_path.read_bytes(), [ALGORITHM])
        except (OSError, ValueError, jwt.PyJWTError) as error:
            raise TokenError(
                f"Cannot sign: {private_key_path} and {public_key_path} are not a readable key pair. "
                "Run: scopeguard token keygen"
            ) from error
        return token

    def _replicate_revocations(self) -> None:
        """Complete the store's revocation records. A failure is not fatal: `issue` works on a read-only store."""
        try:
            replicate_revocations(self.store.path)
        except OSError as error:
            logger.warning("Cannot copy revocations to .keys/ (%s). Include .revoked/ in copies of the store.", error)
