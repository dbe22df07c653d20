"""The claims of a policy token."""

import re
from dataclasses import dataclass
from typing import Any, Self

import jwt

from scopeguard.errors import TokenError

ALGORITHM = "EdDSA"
DEFAULT_ISSUER = "scopeguard"
DEFAULT_AUDIENCE = "scopeguard"
MAX_TOKEN_CHARS = 64_000
# Both ids are used in file names.
KEY_ID_PATTERN = re.compile(r"[0-9a-f]{24}")
TOKEN_ID_PATTERN = re.compile(r"[0-9a-f]{32}")


@dataclass(frozen=True)
class Claims:
    """The decoded content of a token.

    Attributes:
        scopes: The granted (ref, digest) pairs.
        expires: A Unix timestamp.
        trust_system: Whether a server passes the holder's system and tool messages on unchecked.
    """

    scopes: tuple[tuple[str, str], ...]
    issuer: str
    audience: str
    subject: str
    expires: int
    id: str
    key_id: str
    trust_system: bool = False

    @classmethod
    def decode_unverified(cls, token: object) -> Self:
        """Return the claims of `token` without verifying its signature. Raise `TokenError` if it is malformed."""
        if not token:
            raise TokenError("A policy token is required.")
        try:
            if not isinstance(token, str) or len(token) > MAX_TOKEN_CHARS:
                raise ValueError
            decoded_token = jwt.decode_complete(token, options={"verify_signature": False})
            payload: dict[str, Any] = decoded_token["payload"]
            claims = cls(
                scopes=tuple((str(ref), str(digest)) for ref, digest in payload["scopes"].items()),
                issuer=payload["iss"],
                audience=payload["aud"],
                subject=payload["sub"],
                expires=int(payload["exp"]),
                id=payload["jti"],
                key_id=decoded_token["header"]["kid"],
                trust_system=payload.get("trust_system") is True,
            )
            has_valid_ids = TOKEN_ID_PATTERN.fullmatch(claims.id) and KEY_ID_PATTERN.fullmatch(claims.key_id)
            if not (claims.scopes and has_valid_ids):
                raise ValueError
        except (jwt.PyJWTError, KeyError, TypeError, ValueError, AttributeError, OverflowError):
            raise TokenError("The policy token is malformed.") from None
        return claims


def validate_string_claim(parameter_name: str, value: object) -> str:
    """Return `value` if it is a non-empty string. Otherwise raise a `TokenError` that names `parameter_name`."""
    if not isinstance(value, str) or not value:
        raise TokenError(f"{parameter_name} must be a non-empty string; got {parameter_name}={value!r:.60}.")
    return value
