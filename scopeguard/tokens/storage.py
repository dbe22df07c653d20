"""The public keys and revocation records in a store.

Each revocation is recorded twice: as `.revoked/ID` and as `.keys/ID.revoked`. No token verifies without `.keys/`, so a
copy of the store that accepts tokens also has their revocations. Either record revokes the token.
"""

from pathlib import Path

from scopeguard.disk import write_atomically
from scopeguard.tokens.claims import TOKEN_ID_PATTERN

PUBLIC_KEY_DIRECTORY = ".keys"
REVOCATION_DIRECTORY = ".revoked"


def get_public_key_path(store_path: Path, key_id: str) -> Path:
    """Return the path of the public key `key_id` in the store at `store_path`."""
    return store_path / PUBLIC_KEY_DIRECTORY / f"{key_id}.pem"


def list_key_ids(store_path: Path) -> list[str]:
    """Return the ids of the public keys in the store at `store_path`, newest first."""
    return sorted((path.stem for path in (store_path / PUBLIC_KEY_DIRECTORY).glob("*.pem")), reverse=True)


def is_revoked(store_path: Path, token_id: str) -> bool:
    """Return whether the store at `store_path` has revoked `token_id`. Raise `OSError` if the lookup fails."""
    for path in _get_revocation_paths(store_path, token_id):
        try:
            path.lstat()  # `exists` would report some I/O errors as False
        except FileNotFoundError:
            continue
        return True
    return False


def write_revocation(store_path: Path, token_id: str) -> None:
    """Write whichever revocation records of `token_id` the store at `store_path` lacks."""
    for path in _get_revocation_paths(store_path, token_id):
        if not path.exists():
            write_atomically(path, b"")


def replicate_revocations(store_path: Path) -> None:
    """Add the record in `.keys/` for each revocation that the store at `store_path` has only in `.revoked/`."""
    for path in (store_path / REVOCATION_DIRECTORY).glob("*"):
        if TOKEN_ID_PATTERN.fullmatch(path.name):
            write_revocation(store_path, path.name)


def _get_revocation_paths(store_path: Path, token_id: str) -> tuple[Path, Path]:
    return (
        store_path.joinpath(PUBLIC_KEY_DIRECTORY, f"{token_id}.revoked"),
        store_path.joinpath(REVOCATION_DIRECTORY, token_id),
    )
