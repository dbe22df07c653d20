"""The feature projection: an affine map from a token's activations to features. It does not depend on a policy.

Token features are summed, with weights, into the features of a segment or a message. Their columns are named below.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import linear, normalize

from scopeguard.models.activations import ActivationExtractor

TOPIC = slice(0, 128)  # predicts the sentence encoder's embedding
FORM = slice(128, 384)  # the principal components of the activations, whitened
DIALOGUE_ACTS = slice(384, -3)
BOUNDARY = slice(-3, None)  # evidence that a new request starts after, at, or before the token
EMBEDDING_SIZE = FORM.stop
BOUNDARY_MARGIN = 2  # tokens at each end of a segment that cannot be a boundary
REFERENCE_TEXTS = (
    "my parcel has still not arrived",
    "explain how glaciers carve valleys",
    "write a limerick about a goat",
    "why does this loop never end?",
)
MIN_REFERENCE_COSINE = 0.98


def is_finite(tensor: Tensor) -> bool:
    return bool(tensor.sum().isfinite())


def compute_embeddings(features: Tensor) -> Tensor:
    """Return the unit vectors that probes compare, with shape `[..., EMBEDDING_SIZE]`."""
    halves = [normalize(features[..., TOPIC], dim=-1), normalize(features[..., FORM], dim=-1)]
    return torch.cat(halves, -1).mul(0.5**0.5)


def compute_boundary_logits(features: Tensor) -> Tensor:
    """Return each token's log-odds of starting a new request. Not valid within `BOUNDARY_MARGIN` of either end."""
    evidence = features[:, BOUNDARY]
    return evidence[:, 0].roll(1) + evidence[:, 1] + evidence[:, 2].roll(-1)


@dataclass(frozen=True, eq=False)
class ProjectionStage:
    """The map from the activations at `layers` to token features."""

    layers: tuple[int, ...]
    weight: Tensor
    bias: Tensor
    dialogue_act_bias: Tensor

    def project_activations(self, activations: Tensor) -> Tensor:
        """Return the features of `activations` on the CPU."""
        return linear(activations.to(self.bias.device), self.weight, self.bias).cpu()

    def compute_dialogue_act_logits(self, features: Tensor) -> Tensor:
        """Return the log-odds of each dialogue act against all the others."""
        scale = features[..., FORM].norm(dim=-1, keepdim=True)
        logits: Tensor = features[..., DIALOGUE_ACTS] / scale + self.dialogue_act_bias
        return logits.softmax(-1).logit(1e-6)


@dataclass(frozen=True, eq=False)
class FeatureProjection:
    """The projection for one model. `full_stage` needs half of the model's layers, and `early_stage` the first few."""

    extractor: ActivationExtractor
    full_stage: ProjectionStage
    early_stage: ProjectionStage
    token_weights: Tensor  # by token id; the last entry applies to all higher ids
    chunk_size: int
    chunk_overlap: int

    def get_token_weights(self, token_ids: Sequence[int] | Tensor) -> Tensor:
        """Return the weight of each token in a sum. Frequent tokens have small weights."""
        indices = torch.as_tensor(token_ids, dtype=torch.long).cpu().clamp(max=len(self.token_weights) - 1)
        return self.token_weights[indices]

    def compute_token_features(
        self, rows: Sequence[Sequence[int]], stage: ProjectionStage, chunk_size: int | None = None
    ) -> list[Tensor]:
        """Return unweighted features of shape `[token_count, feature_size]` for each of `rows` of token ids."""
        features = dict(
            self.extractor.extract_features(
                rows, stage.layers, stage.project_activations, chunk_size or self.chunk_size, self.chunk_overlap
            )
        )
        return [features[index] for index in range(len(rows))]

    def embed_reference_texts(self) -> Tensor:
        rows = [encoding.ids for encoding in self.extractor.tokenize(REFERENCE_TEXTS)]
        token_features = self.compute_token_features(rows, self.full_stage)
        return compute_embeddings(torch.stack([features.mean(0) for features in token_features]))

    def matches_reference(self, reference_embeddings: Tensor) -> bool:
        """Return whether the model, perhaps quantized or adapted, still gives `reference_embeddings`."""
        return bool((self.embed_reference_texts() * reference_embeddings).sum(1).mean() >= MIN_REFERENCE_COSINE)
