"""A directory of scopes, laid out as `name/version/`. Versions are immutable."""

import errno
import json
import logging
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from scopeguard.artifact.formats import parse_manifest
from scopeguard.artifact.manifest import Manifest
from scopeguard.artifact.scope import MANIFEST, Scope
from scopeguard.disk import write_atomically
from scopeguard.errors import ArtifactError, StoreError
from scopeguard.refs import NAME, VERSION, parse_ref

CURRENT_VERSION_FILENAME = "current"

logger = logging.getLogger("scopeguard.store")


class Store:
    """The store at `path`, else at `SCOPEGUARD_STORE`, else in `./scopes`."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self.path = Path(path or os.environ.get("SCOPEGUARD_STORE") or "scopes").absolute()

    def put(self, scope: Scope) -> str:
        """Store `scope`, make it the current version of its name, and return its ref.

        If a stored version was compiled from the same inputs, that version is used instead.
        """
        with self._convert_write_errors():
            version = self._write_version(scope)
            self._write_current_version(scope.name, version)
        return f"{scope.name}@{version}"

    def roll_back(self, name: str, version: int | None = None) -> str:
        """Make `version` the current version of `name`, after verifying its digest, and return its ref.

        The default is the highest stored version below the current one. No version is deleted.
        """
        if not NAME.fullmatch(name):
            raise StoreError(f"{name!r} is not a scope name. Pass the name and the version as separate arguments.")
        if version is None:
            _, current_version = self._resolve_ref(name)
            earlier_versions = [stored for stored in self._list_versions(name) if stored < current_version]
            if not earlier_versions:
                raise StoreError(f"{name} has no version before its current version {current_version}.")
            version = earlier_versions[-1]
        ref = f"{name}@{version}"
        self.get(ref)
        with self._convert_write_errors():
            self._write_current_version(name, version)
        return ref

    def get(self, ref: str) -> Scope:
        """Return the scope that `ref` names, after verifying its digest. A bare name means the current version."""
        name, version = self._resolve_ref(ref)
        try:
            scope = Scope.read(self.path / name / str(version), version)
        except ArtifactError as error:
            raise ArtifactError(f"Cannot load {name}@{version}: {error}") from error
        if scope.name != name:
            raise ArtifactError(f"The artifact stored as {name}@{version} is a scope named {scope.name}.")
        return scope

    def manifest(self, ref: str) -> Manifest:
        """Return the manifest of `ref`, without reading the tensors or verifying the digest."""
        name, version = self._resolve_ref(ref)
        try:
            return parse_manifest((self.path / name / str(version) / MANIFEST).read_bytes())
        except OSError as error:
            raise ArtifactError(f"The artifact {ref} is damaged: {error}. Restore it or recompile.") from error

    def read_manifests(self) -> dict[str, Manifest]:
        """Return the manifest of every intact version, keyed by ref. Log a warning for each version that is skipped."""
        manifests = {}
        for ref in self.refs():
            try:
                # `get` verifies the digest: a damaged manifest may still parse, and name the wrong model.
                manifests[ref] = self.get(ref).manifest
            except ArtifactError as error:
                logger.warning("Skipping a version in the store %s. %s", self.path, error)
        return manifests

    def refs(self) -> list[str]:
        """Return the ref of every stored version, sorted by name and version."""
        names = sorted(directory.name for directory in self.path.glob("*") if NAME.fullmatch(directory.name))
        return [f"{name}@{version}" for name in names for version in self._list_versions(name)]

    def _list_versions(self, name: str) -> list[int]:
        return sorted(int(path.name) for path in (self.path / name).glob("*") if VERSION.fullmatch(path.name))

    def _resolve_ref(self, ref: str) -> tuple[str, int]:
        name, version = parse_ref(ref)
        versions = self._list_versions(name)
        if not versions:
            raise StoreError(f"{ref} is not in the store {self.path}. Compile it first.")
        if version is None:
            return name, self._read_current_version(name)
        if version not in versions:
            raise StoreError(f"{ref} is not in the store {self.path}. Its versions are {_format_versions(versions)}.")
        return name, version

    def _read_current_version(self, name: str) -> int:
        """Return the version in `name/current`. Falling back to the latest version would undo a rollback."""
        path = self.path / name / CURRENT_VERSION_FILENAME
        try:
            version = json.loads(path.read_bytes())  # accepts a byte order mark and surrounding whitespace
        except FileNotFoundError:
            versions = self._list_versions(name)
            if len(versions) == 1:  # the first `put` has not written the file yet, or was interrupted
                return versions[0]
            cause = "is missing"
        except OSError as error:
            cause = f"cannot be read ({error.strerror})"
        except (ValueError, RecursionError):
            cause = "does not contain exactly one version number"
        else:
            # Listed after the read, so that a version from a concurrent `put` is included.
            if type(version) is int and version in self._list_versions(name):
                return version
            cause = "does not name a stored version"
        raise StoreError(
            f"The current version of {name} is unknown: {path} {cause}. Write one of the stored versions "
            f"({_format_versions(self._list_versions(name))}) to that file, or use a ref of the form {name}@VERSION."
        )

    @contextmanager
    def _convert_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreError(f"Cannot write to the store {self.path}: {error.strerror}.") from error

    def _write_current_version(self, name: str, version: int) -> None:
        write_atomically(self.path / name / CURRENT_VERSION_FILENAME, f"{version}\n".encode())

    def _write_version(self, scope: Scope) -> int:
        """Return the version that matches `scope`, writing a new one if none does."""
        scope_directory = self.path / scope.name
        temporary_directory = scope_directory / f".draft-{secrets.token_hex(8)}"
        try:
            while True:
                versions = self._list_versions(scope.name)
                matching_version = self._find_matching_version(scope, versions)
                if matching_version is not None:
                    return matching_version
                if not temporary_directory.exists():
                    for filename, content in scope.files().items():
                        write_atomically(temporary_directory / filename, content)
                next_version = max(versions, default=0) + 1
                try:
                    temporary_directory.rename(scope_directory / str(next_version))
                    return next_version
                except OSError as error:
                    # These two mean that a concurrent writer created `next_version` first.
                    if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):
                        raise
        finally:
            shutil.rmtree(temporary_directory, ignore_errors=True)

    def _find_matching_version(self, scope: Scope, versions: list[int]) -> int | None:
        for version in reversed(versions):
            ref = f"{scope.name}@{version}"
            with suppress(ArtifactError):  # a damaged version never matches, so recompiling writes a new one
                if self.manifest(ref).inputs_digest == scope.manifest.inputs_digest:
                    return self.get(ref).version
        return None


def _format_versions(versions: list[int]) -> str:
    return ", ".join(map(str, versions))
