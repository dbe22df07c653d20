"""The forward pass over the corpus, from which the projection is fitted."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from scopeguard.artifact.manifest import ProjectionConfig
from scopeguard.compiler.config import ProjectionTrainingConfig
from scopeguard.compiler.data.corpus import Corpus
from scopeguard.compiler.progress import track_progress
from scopeguard.compiler.training.boundaries import BoundaryExample, create_run_ons
from scopeguard.errors import ModelError
from scopeguard.models.activations import ActivationExtractor

NOT_FINITE_MESSAGE = "The model's activations are not finite. Try bfloat16 or float32."


@dataclass(frozen=True)
class CorpusActivations:
    layers: list[int]
    token_weights: Tensor  # by token id; the last entry applies to all higher ids
    segment_indices: dict[str, int]  # into the next two tensors
    segment_sums: Tensor  # weighted sums over tokens, `[segment_count, len(layers), hidden_size]`
    segment_weights: Tensor  # the sums of the token weights, `[segment_count, 1]`
    boundary_examples: dict[int, list[BoundaryExample]]  # for the last layer of each stage

    def pool_segments(self, groups: Sequence[Sequence[str]], layers: Sequence[int]) -> Tensor:
        """Return the weighted mean activations at `layers` of each of `groups` of segments, concatenated."""
        sums = self.segment_sums[:, [self.layers.index(layer) for layer in layers]].flatten(1)
        indices = torch.tensor([self.segment_indices[segment] for group in groups for segment in group])
        offsets = torch.tensor([0, *map(len, groups)]).cumsum(0)[:-1]
        group_weights = embedding_bag(indices, self.segment_weights, offsets, mode="sum")
        return embedding_bag(indices, sums, offsets, mode="sum").div_(group_weights)


def extract_corpus_activations(
    extractor: ActivationExtractor,
    corpus: Corpus,
    segments: Mapping[str, Sequence[str]],
    projection_config: ProjectionConfig,
    config: ProjectionTrainingConfig,
) -> CorpusActivations:
    """Run `extractor` on the `segments` of each text of `corpus`, at the layers of `projection_config`."""
    distinct_segments = list(dict.fromkeys(segment for text in corpus.texts for segment in segments[text]))
    segment_count = len(distinct_segments)
    run_ons = create_run_ons(extractor, corpus, segments, config.boundaries)
    boundary_indices = dict(enumerate(run_ons.values(), segment_count))
    rows = [encoding.ids for encoding in extractor.tokenize([*distinct_segments, *run_ons])]
    token_weights = _compute_token_weights(rows[:segment_count], config.half_weight_frequency)

    stages = (projection_config.layers, projection_config.early_exit_layers)
    layers = sorted({layer for stage in stages for layer in stage})
    segment_sums = torch.zeros(segment_count, len(layers), extractor.hidden_size)
    segment_weights = torch.zeros(segment_count, 1)
    boundary_examples: dict[int, list[BoundaryExample]] = {stage[-1]: [] for stage in stages}
    results = extractor.extract_features(
        rows, layers, Tensor.cpu, projection_config.chunk_size, projection_config.chunk_overlap
    )
    for index, concatenated in track_progress(results, len(rows), "Reading the corpus (once per model)"):
        activations = concatenated.view(len(concatenated), len(layers), -1)
        if index < segment_count:
            weights = token_weights[rows[index]].float()
            segment_sums[index] = torch.tensordot(weights, activations, 1)
            segment_weights[index] = weights.sum()
        if index in boundary_indices or index % config.boundaries.negative_stride == 0:
            for layer, examples in boundary_examples.items():
                layer_activations = activations[:, layers.index(layer)].clone()
                examples.append(BoundaryExample(layer_activations, boundary_indices.get(index)))
    if not segment_sums.isfinite().all():
        raise ModelError(NOT_FINITE_MESSAGE)
    segment_indices = {segment: index for index, segment in enumerate(distinct_segments)}
    return CorpusActivations(layers, token_weights, segment_indices, segment_sums, segment_weights, boundary_examples)


def _compute_token_weights(rows: Sequence[Sequence[int]], half_weight_frequency: float) -> Tensor:
    """Return smooth inverse frequency weights, in the precision of the artifact."""
    counts = torch.bincount(torch.tensor([token_id for row in rows for token_id in row]))
    weights = half_weight_frequency / (half_weight_frequency + counts / counts.sum())
    return pad(weights, (0, 1), value=1.0).half()
