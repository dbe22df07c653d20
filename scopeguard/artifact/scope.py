"""A compiled scope: a manifest and safetensors, bound together by a digest."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

from scopeguard.artifact.formats import parse_manifest
from scopeguard.artifact.manifest import FORMAT, Manifest, Report
from scopeguard.errors import ArtifactError
from scopeguard.policy.schema import Policy

if TYPE_CHECKING:
    from torch import Tensor

MANIFEST = "manifest.json"
TENSORS = "tensors.safetensors"
DIGEST = "digest"


@dataclass(frozen=True, eq=False)
class Scope:
    """Immutable: it holds the exact bytes that the store writes. `version` is set once it comes from a store."""

    manifest_bytes: bytes = field(repr=False)
    tensor_bytes: bytes = field(repr=False)
    version: int | None = None

    @classmethod
    def build(cls, manifest: Manifest, tensors: Mapping[str, "Tensor"]) -> Self:
        from safetensors.torch import save

        data = save({name: tensor.contiguous().clone() for name, tensor in tensors.items()})
        return cls(manifest.model_copy(update={"format": FORMAT}).model_dump_json(indent=1).encode(), data)

    @classmethod
    def read(cls, directory: Path, version: int | None = None) -> Self:
        try:
            scope = cls((directory / MANIFEST).read_bytes(), (directory / TENSORS).read_bytes(), version)
            recorded_digest = (directory / DIGEST).read_bytes().strip()
        except OSError as error:
            raise ArtifactError(f"The artifact in {directory} is damaged: {error}. Restore it or recompile.") from error
        _ = scope.manifest  # a newer format is reported as that, and not as damage
        if recorded_digest != scope.digest.encode():
            raise ArtifactError(f"The artifact in {directory} is damaged: its digest differs. Restore it or recompile.")
        return scope

    def files(self) -> dict[str, bytes]:
        return {MANIFEST: self.manifest_bytes, TENSORS: self.tensor_bytes, DIGEST: f"{self.digest}\n".encode()}

    @cached_property
    def digest(self) -> str:
        """Covers both files. Line ends in the manifest do not count, since git may change them."""
        contents = (self.manifest_bytes.replace(b"\r\n", b"\n"), self.tensor_bytes)
        return (
            "sha256:" + hashlib.sha256(b"".join(hashlib.sha256(content).digest() for content in contents)).hexdigest()
        )

    @cached_property
    def manifest(self) -> Manifest:
        return parse_manifest(self.manifest_bytes)

    @property
    def policy(self) -> Policy:
        return self.manifest.policy

    @property
    def name(self) -> str:
        return self.policy.name

    @property
    def ref(self) -> str:
        return self.name if self.version is None else f"{self.name}@{self.version}"

    @property
    def report(self) -> Report:
        return self.manifest.report

    @property
    def threshold(self) -> float:
        return self.manifest.thresholds.gate

    def tensors(self) -> dict[str, "Tensor"]:
        """Return a new copy of the tensors."""
        from safetensors import SafetensorError
        from safetensors.torch import load

        try:
            return load(self.tensor_bytes)
        except SafetensorError as error:
            raise ArtifactError(f"The tensors of {self.ref} are damaged. Restore the artifact or recompile.") from error

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Scope) and other.digest == self.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"Scope({self.ref}, {self.digest[:19]})"
