"""Fitting of the dialogue act network and the priority probe, once for each sentence encoder."""

import warnings

import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier
from torch import Tensor

from scopeguard.classifiers.learned.intents import DialogueActNetwork
from scopeguard.compiler.config import ActNetworkConfig, DialogueActConfig, PriorityProbeConfig
from scopeguard.compiler.data.corpus import Corpus, load_priority_sections
from scopeguard.compiler.training.dialogue_acts import label_dialogue_acts
from scopeguard.decision import PRIORITY_REASONS, Reason
from scopeguard.features.probe import KernelProbe, compute_kernel
from scopeguard.models.sentence_encoder import SentenceEncoder
from scopeguard.text.segmentation import segment_message


def fit_act_network(
    encoder: SentenceEncoder, corpus: Corpus, act_config: DialogueActConfig, config: ActNetworkConfig
) -> DialogueActNetwork:
    """Return a network that predicts the dialogue acts of `corpus` from the embeddings of `encoder`."""
    segments = {text: [segment.text for segment in segment_message(text)] for text in corpus.texts}
    labels = label_dialogue_acts(corpus, segments, act_config)
    scale = encoder.embedding_size**0.5  # gives the inputs unit variance
    inputs = scale * encoder.embed_texts(list(labels)).numpy()
    acts, sample_weights = zip(*labels.values(), strict=True)
    classifier = MLPClassifier(
        (config.hidden_size,), alpha=config.l2_penalty, max_iter=config.epoch_count, random_state=config.seed
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # `epoch_count` is meant to stop it
        classifier.fit(inputs, list(map(int, acts)), sample_weight=sample_weights)
    hidden_weight, output_weight = map(torch.from_numpy, classifier.coefs_)
    hidden_bias, output_bias = map(torch.from_numpy, classifier.intercepts_)
    return DialogueActNetwork(scale * hidden_weight, hidden_bias, output_weight, output_bias)


def fit_priority_probe(encoder: SentenceEncoder, corpus: Corpus, config: PriorityProbeConfig) -> KernelProbe:
    """Return a probe with an output for each of `PRIORITY_REASONS`, whose target is 1 for a request with that reason.

    The negatives are the look-alike requests, and the corpus texts to which a first fit gives the highest scores.
    """
    labels = dict.fromkeys(corpus.get_asides(*config.human_request_asides), Reason.HUMAN_REQUEST.value)
    labels |= {text: section.name for section in load_priority_sections() for text in section.items}
    embeddings = encoder.embed_texts([text.lower() for text in labels])
    targets = torch.tensor([[float(label == reason) for reason in PRIORITY_REASONS] for label in labels.values()])
    ambiguous_texts = {text for topic in corpus.topics if topic.name in config.ambiguous_topics for text in topic.items}
    candidates = [text for text in corpus.standalone_texts if text not in labels and text not in ambiguous_texts]
    negatives = encoder.embed_texts([text.lower() for text in candidates])
    scores = _fit_probe(embeddings, targets, config).compute_scores(negatives).amax(1)
    negatives = negatives[scores.topk(config.negative_count).indices]
    targets = torch.cat([targets, torch.zeros(len(negatives), len(PRIORITY_REASONS))])
    return _fit_probe(torch.cat([embeddings, negatives]), targets, config)


def _fit_probe(embeddings: Tensor, targets: Tensor, config: PriorityProbeConfig) -> KernelProbe:
    kernel = compute_kernel(embeddings, embeddings, config.sharpness)
    kernel.diagonal().add_(config.ridge_alpha)
    return KernelProbe(embeddings, torch.linalg.solve(kernel, targets), config.sharpness)
