"""Fitting of a model's feature projection on the corpus. It takes minutes, so the result is cached."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from scopeguard.artifact import formats
from scopeguard.artifact.manifest import ProjectionConfig
from scopeguard.compiler.cache import Tensors, compute_key, load_or_compute
from scopeguard.compiler.config import ProjectionTrainingConfig
from scopeguard.compiler.data.corpus import Corpus
from scopeguard.compiler.data.sentence_encoder import EmbeddedCorpus
from scopeguard.compiler.quantization import dequantize_embeddings, quantize_embeddings
from scopeguard.compiler.training.boundaries import fit_boundaries
from scopeguard.compiler.training.corpus_activations import CorpusActivations, extract_corpus_activations
from scopeguard.compiler.training.dialogue_acts import fit_dialogue_acts, label_dialogue_acts
from scopeguard.compiler.training.solvers import compute_components, fit_ridge
from scopeguard.features.projection import FORM, TOPIC, compute_embeddings
from scopeguard.models.activations import ActivationExtractor
from scopeguard.models.fingerprint import compute_fingerprint, sample_weights
from scopeguard.scopes.encoders import Encoders, create_feature_cache
from scopeguard.text.segmentation import segment_message

# These tensors are in the cache entry, but not in an artifact.
CORPUS_EMBEDDINGS = "corpus.full"
EARLY_CORPUS_EMBEDDINGS = "corpus.early"


@dataclass(frozen=True)
class FittedProjection:
    encoders: Encoders
    tensors: Tensors  # for the artifact
    corpus_embeddings: Tensor  # a row for each of the corpus's texts
    early_corpus_embeddings: Tensor  # at the early stage, for its standalone texts


def fit_projection(
    extractor: ActivationExtractor,
    embedded_corpus: EmbeddedCorpus,
    config: ProjectionTrainingConfig,
    *,
    keeps_layout: bool = False,
) -> FittedProjection:
    """Return the projection of the model of `extractor`, fitted on `embedded_corpus` unless it is cached.

    `keeps_layout` is recorded in the projection's config, and does not affect the fit.
    """
    projection_config = _select_layers(len(extractor.layers), config)
    key = compute_key(
        config,
        projection_config,
        compute_fingerprint(extractor),
        embedded_corpus.encoder_name,
        embedded_corpus.corpus.digest,
    )

    def matches_model(tensors: Tensors) -> bool:
        encoders = Encoders(extractor, projection_config, tensors, create_feature_cache())
        return encoders.projection.matches_reference(tensors[formats.REFERENCE_EMBEDDINGS])

    tensors = load_or_compute(
        "projection", key, lambda: _fit_tensors(extractor, embedded_corpus, projection_config, config), matches_model
    )
    corpus_embeddings = dequantize_embeddings(tensors.pop(CORPUS_EMBEDDINGS))
    early_corpus_embeddings = dequantize_embeddings(tensors.pop(EARLY_CORPUS_EMBEDDINGS))
    stage_prefixes = (formats.FULL_STAGE_PREFIX, formats.EARLY_STAGE_PREFIX)
    digest = compute_key(key, [tensors[prefix + formats.STAGE_BIAS].tolist() for prefix in stage_prefixes])
    stored_config = projection_config.model_copy(update={"digest": digest, "keeps_layout": keeps_layout})
    encoders = Encoders(extractor, stored_config, tensors, create_feature_cache())
    return FittedProjection(encoders, tensors, corpus_embeddings, early_corpus_embeddings)


def get_layer_index(num_layers: int, fraction: float) -> int:
    """Return the index of the layer at `fraction` of a model's depth."""
    return max(0, round(num_layers * fraction) - 1)


def _select_layers(num_layers: int, config: ProjectionTrainingConfig) -> ProjectionConfig:
    layers = tuple(sorted({get_layer_index(num_layers, fraction) for fraction in config.layer_fractions}))
    early_exit_layer = min(layers[-1], get_layer_index(num_layers, config.early_exit_fraction))
    return ProjectionConfig(digest="", layers=layers, early_exit_layers=tuple(sorted({0, early_exit_layer})))


def _fit_tensors(
    extractor: ActivationExtractor,
    embedded_corpus: EmbeddedCorpus,
    projection_config: ProjectionConfig,
    config: ProjectionTrainingConfig,
) -> Tensors:
    corpus = embedded_corpus.corpus
    segments = {text: [segment.text for segment in segment_message(text)] for text in corpus.texts}
    activations = extract_corpus_activations(extractor, corpus, segments, projection_config, config)
    tensors = {formats.TOKEN_WEIGHTS: activations.token_weights}
    tensors |= {formats.WEIGHT_SAMPLES_PREFIX + name: values for name, values in sample_weights(extractor).items()}

    _, sentence_components = compute_components(embedded_corpus.embeddings, TOPIC.stop, config.svd)
    topic_targets = embedded_corpus.embeddings @ sentence_components
    for prefix, embeddings_name, layers in (
        (formats.FULL_STAGE_PREFIX, CORPUS_EMBEDDINGS, projection_config.layers),
        (formats.EARLY_STAGE_PREFIX, EARLY_CORPUS_EMBEDDINGS, projection_config.early_exit_layers),
    ):
        stage_tensors, embeddings = _fit_stage(corpus, segments, activations, layers, topic_targets, config)
        tensors |= {prefix + name: tensor for name, tensor in stage_tensors.items()}
        tensors[embeddings_name] = quantize_embeddings(embeddings)
    tensors[EARLY_CORPUS_EMBEDDINGS] = tensors[EARLY_CORPUS_EMBEDDINGS][: len(corpus.standalone_texts)]
    encoders = Encoders(extractor, projection_config, tensors, create_feature_cache())
    return tensors | {formats.REFERENCE_EMBEDDINGS: encoders.projection.embed_reference_texts()}


def _fit_stage(
    corpus: Corpus,
    segments: Mapping[str, Sequence[str]],
    activations: CorpusActivations,
    layers: Sequence[int],
    topic_targets: Tensor,
    config: ProjectionTrainingConfig,
) -> tuple[Tensors, Tensor]:
    """Return the tensors of the stage that reads `layers`, and its embedding of each text of `corpus`."""
    text_activations = activations.pool_segments([segments[text] for text in corpus.texts], layers)
    prompt_activations = text_activations[: len(corpus.prompts)]
    mean = prompt_activations.mean(0)
    std = prompt_activations.std(0).clamp(min=config.min_feature_std)

    features = normalize((text_activations - mean) / std, dim=1)
    topic_weights = fit_ridge(features, topic_targets, config.ridge_alpha)
    eigenvalues, components = compute_components(features, FORM.stop - FORM.start, config.svd)
    form_weights = components / (eigenvalues + config.whitening_shrinkage).sqrt()

    labels = label_dialogue_acts(corpus, segments, config.dialogue_acts)
    labelled_activations = (activations.pool_segments([[segment] for segment in labels], layers) - mean) / std
    act_weights, act_bias = fit_dialogue_acts(
        labelled_activations, list(labels.values()), form_weights, config.dialogue_acts
    )

    # Boundaries use only the last layer, whose activations come last.
    boundary_weights, boundary_bias = fit_boundaries(activations.boundary_examples[layers[-1]], config.boundaries)
    boundary_weights = pad(boundary_weights, (0, 0, len(mean) - len(boundary_weights), 0))

    # The bias is computed from the rounded weights, so that it centers the features exactly.
    pooled_weights = (torch.cat([topic_weights, form_weights, act_weights], 1) / std[:, None]).half()
    weights = torch.cat([pooled_weights, boundary_weights.half()], 1)
    bias = torch.cat([-mean @ pooled_weights.float(), boundary_bias])
    tensors = {formats.STAGE_WEIGHT: weights.T, formats.STAGE_BIAS: bias, formats.STAGE_DIALOGUE_ACT_BIAS: act_bias}
    return tensors, compute_embeddings(text_activations @ weights.float() + bias)
