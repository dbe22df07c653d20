"""Policy token verification. It requires only the store, which holds the public keys and revocations."""

import os

import jwt

from scopeguard.artifact.scope import DIGEST, MANIFEST, TENSORS, Scope
from scopeguard.artifact.store import Store
from scopeguard.errors import ArtifactError, StoreError, TokenError
from scopeguard.refs import parse_ref
from scopeguard.tokens.claims import ALGORITHM, DEFAULT_AUDIENCE, DEFAULT_ISSUER, Claims, validate_string_claim
from scopeguard.tokens.storage import get_public_key_path, is_revoked

FileMetadata = tuple[int, int, int]  # inode, size in bytes, ctime in nanoseconds


class Verifier:
    """Verifies policy tokens against `store`. A token's claims must equal `issuer` and `audience`."""

    def __init__(self, store: Store, *, issuer: str = DEFAULT_ISSUER, audience: str = DEFAULT_AUDIENCE) -> None:
        self.store = store
        self.issuer = validate_string_claim("issuer", issuer)
        self.audience = validate_string_claim("audience", audience)
        self._verified_metadata: dict[tuple[str, str], list[FileMetadata]] = {}

    def verify(self, token: str | None) -> Claims:
        """Return the claims of `token`, or raise `TokenError`. Each call looks up keys, revocations and artifacts."""
        claims = Claims.decode_unverified(token)
        self._verify_jwt(token or "", claims.key_id)
        try:
            revoked = is_revoked(self.store.path, claims.id)
        except OSError:
            raise TokenError("The store's revocations cannot be read, so no token is accepted.") from None
        if revoked:
            raise TokenError("The policy token has been revoked.")
        for ref, digest in claims.scopes:
            self._verify_artifact(ref, digest)
        return claims

    def load_scope(self, ref: str, digest: str) -> Scope:
        """Load `ref` from the store. Raise `TokenError` unless it is intact and its digest equals `digest`."""
        try:
            scope = self.store.get(ref)
        except (StoreError, ArtifactError) as error:
            raise TokenError(f"The policy token names {ref}, which is missing or damaged.") from error
        if scope.digest != digest:
            raise TokenError(f"{ref} is not the artifact that the policy token was issued for.")
        return scope

    def _verify_jwt(self, token: str, key_id: str) -> None:
        """Verify the signature, expiry, issuer and audience of `token`."""
        try:
            public_key = get_public_key_path(self.store.path, key_id).read_bytes()
            # `iat` is not verified, because the issuing machine's clock may be ahead of this one's.
            jwt.decode(
                token, public_key, [ALGORITHM], {"verify_iat": False}, issuer=self.issuer, audience=self.audience
            )
        except OSError:
            raise TokenError("The policy token was signed with a key that this store does not have.") from None
        except jwt.ExpiredSignatureError:
            raise TokenError("The policy token has expired.") from None
        except (jwt.InvalidIssuerError, jwt.InvalidAudienceError):
            raise TokenError("The policy token is for another issuer or audience.") from None
        except jwt.exceptions.InvalidSubjectError:
            raise TokenError("The policy token's subject is not a string. Issue a new token.") from None
        except (jwt.PyJWTError, ValueError):
            raise TokenError("The policy token's signature is not valid.") from None

    def _verify_artifact(self, ref: str, digest: str) -> None:
        """Verify that `ref` has `digest`. The artifact is hashed again only if its file metadata has changed."""
        try:
            name, version = parse_ref(ref)
            directory = f"{self.store.path}/{name}/{version}"
            # This runs for every request, and `os.stat` on a string is 3 times as fast as pathlib.
            stats = [os.stat(f"{directory}/{filename}") for filename in (MANIFEST, TENSORS, DIGEST)]  # noqa: PTH116
        except (OSError, StoreError):
            raise TokenError(f"The policy token names {ref}, which is missing or damaged.") from None
        metadata = [(stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in stats]
        if self._verified_metadata.get((ref, digest)) != metadata:
            self.load_scope(ref, digest)
            self._verified_metadata[ref, digest] = metadata
