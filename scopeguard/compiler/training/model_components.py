"""The parts of a classifier that depend on the model but not on a policy."""

from dataclasses import dataclass

import torch
from torch import Tensor

from scopeguard.artifact.formats import EARLY_EXIT_PROBE, GATE_PROBE
from scopeguard.classifiers.learned.config import ENCODER_PROBE, ENCODER_REFERENCE, PRIORITY_PROBE, LearnedConfig
from scopeguard.compiler.cache import Tensors, compute_key, load_or_compute
from scopeguard.compiler.config import CompilerConfig
from scopeguard.compiler.data.corpus import Corpus, load_corpus, load_priority_sections
from scopeguard.compiler.data.sentence_encoder import EmbeddedCorpus
from scopeguard.compiler.quantization import dequantize_embeddings, quantize_embeddings
from scopeguard.compiler.training.context_probe import fit_context_probe
from scopeguard.compiler.training.intents import fit_act_network, fit_priority_probe
from scopeguard.compiler.training.projection import fit_projection
from scopeguard.features.projection import REFERENCE_TEXTS
from scopeguard.models.activations import ActivationExtractor
from scopeguard.models.sentence_encoder import load_sentence_encoder
from scopeguard.scopes.encoders import Encoders


@dataclass(frozen=True)
class ModelComponents:
    encoders: Encoders
    config: LearnedConfig  # with placeholders for the fields that a scope's calibration sets
    tensors: Tensors  # of the projection, the context probe, and what is fitted for the sentence encoder
    corpus_embeddings: dict[str, Tensor]  # by probe name; the rows are `corpus.texts`, or its `standalone_texts`


def fit_model_components(
    extractor: ActivationExtractor, embedded_corpus: EmbeddedCorpus, config: CompilerConfig, *, keeps_layout: bool
) -> ModelComponents:
    """Return the components for the model of `extractor`, from the cache or fitted on `embedded_corpus`."""
    corpus = embedded_corpus.corpus
    projection = fit_projection(extractor, embedded_corpus, config.projection, keeps_layout=keeps_layout)
    context_config, context_tensors = fit_context_probe(projection, corpus, config.context_probe)
    tensors = projection.tensors | context_tensors
    sentence_embeddings = torch.zeros(len(corpus.standalone_texts), 1)
    if config.inference_encoder:
        encoder_tensors = _embed_corpus(load_corpus(), config.inference_encoder, extractor.device)
        tensors |= _fit_intents(load_corpus(), config.inference_encoder, extractor.device, config)
        rows = load_corpus().get_indices(corpus.standalone_texts)
        sentence_embeddings = dequantize_embeddings(encoder_tensors["embeddings"][rows])
        tensors[ENCODER_REFERENCE] = encoder_tensors["reference"]
    learned_config = LearnedConfig(
        context=context_config,
        sentence_encoder=config.inference_encoder,
        priority_probe_sharpness=config.priority_probe.sharpness,
        probe_sharpness=config.scope_probes.sharpness,
        encoder_probe_sharpness=config.scope_probes.encoder_sharpness,
    )
    corpus_embeddings = {
        GATE_PROBE: projection.corpus_embeddings,
        EARLY_EXIT_PROBE: projection.early_corpus_embeddings,
        ENCODER_PROBE: sentence_embeddings,
    }
    return ModelComponents(projection.encoders, learned_config, tensors, corpus_embeddings)


def _embed_corpus(corpus: Corpus, encoder_name: str, device: torch.device) -> Tensors:
    def compute_tensors() -> Tensors:
        encoder = load_sentence_encoder(encoder_name, device)
        embeddings = encoder.embed_texts([text.lower() for text in corpus.standalone_texts])
        return {"embeddings": quantize_embeddings(embeddings), "reference": encoder.embed_texts(REFERENCE_TEXTS)}

    return load_or_compute("inference-encoder", compute_key(encoder_name, corpus.standalone_texts), compute_tensors)


def _fit_intents(corpus: Corpus, encoder_name: str, device: torch.device, config: CompilerConfig) -> Tensors:
    act_config = config.projection.dialogue_acts

    def compute_tensors() -> Tensors:
        encoder = load_sentence_encoder(encoder_name, device)
        network = fit_act_network(encoder, corpus, act_config, config.act_network)
        probe = fit_priority_probe(encoder, corpus, config.priority_probe)
        return network.to_tensors() | probe.to_tensors(PRIORITY_PROBE)

    configs = (act_config, config.act_network, config.priority_probe)
    key = compute_key(encoder_name, corpus.digest, load_priority_sections(), configs)
    return load_or_compute("intents", key, compute_tensors)
