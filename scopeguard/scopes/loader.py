"""Checking of a scope against a model, and unpacking of its tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from weakref import WeakValueDictionary

from torch import Tensor

from scopeguard.artifact import formats
from scopeguard.artifact.manifest import Manifest
from scopeguard.artifact.scope import Scope
from scopeguard.errors import ArtifactError, ModelMismatchError
from scopeguard.lru_cache import LruCache
from scopeguard.models.activations import ActivationExtractor
from scopeguard.models.fingerprint import compute_tokenizer_digest, find_differing_weights, lacks_adapter
from scopeguard.scopes.encoders import Encoders

# The prefixes of the names of the large tensors that only `Encoders` needs.
ENCODER_TENSORS = (
    formats.FULL_STAGE_PREFIX,
    formats.EARLY_STAGE_PREFIX,
    formats.WEIGHT_SAMPLES_PREFIX,
    formats.TOKEN_WEIGHTS,
    formats.KNOWN_WORDS,
)


@dataclass(frozen=True, eq=False)
class LoadedScope:
    ref: str
    digest: str
    manifest: Manifest
    encoders: Encoders
    tensors: dict[str, Tensor]  # without the projection's large ones, which `encoders` holds once for all scopes
    steering_vectors: dict[int, Tensor]  # by layer index

    def list_english_examples(self, *, is_allowed: bool) -> list[str]:
        """Return the policy's `allow` or `deny` examples that the English probes were fitted on, in order."""
        examples = self.manifest.policy.allow if is_allowed else self.manifest.policy.deny
        languages = self.manifest.languages
        if languages is None:
            return list(examples)
        native_indices = set(languages.allow_indices if is_allowed else languages.deny_indices)
        return [text for index, text in enumerate(examples) if index not in native_indices]


@contextmanager
def report_malformed_artifact(ref: str) -> Iterator[None]:
    """Convert the errors that missing or misshapen contents of the artifact `ref` cause to `ArtifactError`."""
    try:
        yield
    except (KeyError, IndexError, RuntimeError, ValueError, TypeError) as error:
        raise ArtifactError(f"The tensors of {ref} do not match its manifest. Recompile it.") from error


class ScopeLoader:
    """Loads scopes for the model of `extractor`. Each distinct projection is checked and held once."""

    def __init__(self, extractor: ActivationExtractor, feature_cache: LruCache) -> None:
        self._extractor = extractor
        self._feature_cache = feature_cache
        self._tokenizer_digest = compute_tokenizer_digest(extractor)
        self._encoders: WeakValueDictionary[int, Encoders] = WeakValueDictionary()

    def load_scope(self, scope: Scope) -> LoadedScope:
        """Return `scope` ready for inference. Raises `ModelMismatchError` if it was compiled for another model."""
        manifest = scope.manifest
        tensors = scope.tensors()
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise ArtifactError(f"{scope.ref} holds numbers that are not finite. Recompile it.")
        with report_malformed_artifact(scope.ref):
            # Keyed by content, so that an untrusted artifact cannot supply the projection of another scope.
            names = sorted(name for name in tensors if name.startswith(formats.PROJECTION_PREFIX))
            key = hash((manifest.projection, manifest.model, *(tensors[name].numpy().tobytes() for name in names)))
            encoders = self._encoders.get(key) or self._encoders.setdefault(key, self._load_encoders(scope, tensors))
            steering_vectors = {
                layer: tensors[formats.STEERING_VECTORS][index].view(self._extractor.hidden_size)
                for index, layer in enumerate(manifest.guidance.layers if manifest.guidance else ())
            }
        # Cloned, since the tensors of an artifact may share one buffer.
        own_tensors = {name: tensor.clone() for name, tensor in tensors.items() if not name.startswith(ENCODER_TENSORS)}
        return LoadedScope(scope.ref, scope.digest, manifest, encoders, own_tensors, steering_vectors)

    def _load_encoders(self, scope: Scope, tensors: dict[str, Tensor]) -> Encoders:
        encoders = Encoders(self._extractor, scope.manifest.projection, tensors, self._feature_cache)
        mismatch = self._describe_mismatch(scope.manifest, tensors, encoders)
        if mismatch:
            raise ModelMismatchError(
                f"Scope {scope.ref!r} was compiled for {scope.manifest.model.name or 'another model'}, and this model "
                f"{mismatch}. Recompile the policy with this model."
            )
        return encoders

    def _describe_mismatch(self, manifest: Manifest, tensors: dict[str, Tensor], encoders: Encoders) -> str | None:
        extractor = self._extractor
        expected = manifest.model
        weight_samples = {
            name.removeprefix(formats.WEIGHT_SAMPLES_PREFIX): values
            for name, values in tensors.items()
            if name.startswith(formats.WEIGHT_SAMPLES_PREFIX)
        }
        if expected.hidden_size != extractor.hidden_size:
            return f"has hidden_size={extractor.hidden_size}, not {expected.hidden_size}"
        if not manifest.required_num_layers <= len(extractor.layers) <= expected.num_layers:
            return f"has num_layers={len(extractor.layers)}, not {expected.num_layers}"
        if expected.tokenizer_digest != self._tokenizer_digest:
            return "has another tokenizer"
        if matrix_name := find_differing_weights(extractor, weight_samples):
            return f"has other weights in layers.{matrix_name}"
        if lacks_adapter(extractor, weight_samples):
            return "lacks its LoRA adapter (to load that, name the adapter's directory as the model)"
        if not encoders.projection.matches_reference(tensors[formats.REFERENCE_EMBEDDINGS]):
            return "gives other activations, as a quantized or adapted model may"
        return None
