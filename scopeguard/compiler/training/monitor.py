"""Fitting of the probes that the monitor's head reads: one for the scope, and those for whether text has a topic."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from scopeguard.artifact.formats import GATE_PROBE, REPLY_PROBE
from scopeguard.compiler.cache import Tensors, compute_key, load_or_compute
from scopeguard.compiler.config import CompilerConfig
from scopeguard.compiler.data.corpus import Corpus, load_corpus
from scopeguard.compiler.data.replies import CorpusReply, ReplyCorpus, load_reply_corpus
from scopeguard.compiler.reply_config import TopicalityConfig
from scopeguard.compiler.training.kernel_ridge import fit_kernel_ridge
from scopeguard.compiler.training.model_components import ModelComponents
from scopeguard.compiler.training.reply_features import encode_as_generated
from scopeguard.compiler.training.scope_probes import ScopeProbes
from scopeguard.compiler.training.solvers import fit_ridge
from scopeguard.features.probe import KernelProbe
from scopeguard.features.projection import compute_embeddings
from scopeguard.monitor.inputs import TOPICALITY_BIAS, TOPICALITY_WEIGHT, compute_topic_embeddings
from scopeguard.monitor.scorer import sum_windows
from scopeguard.scopes.encoders import Encoders


def fit_reply_probes(components: ModelComponents, probes: ScopeProbes, config: CompilerConfig) -> Tensors:
    """Return all of the monitor's tensors but its head. The model generates nothing for them."""
    settings = config.monitor.topicality
    reply_corpus = load_reply_corpus(config.corpus_fraction)
    corpus = load_corpus(config.corpus_fraction)
    key = compute_key(components.encoders.config.digest, corpus.digest, reply_corpus, settings)
    topicality = load_or_compute("replies", key, lambda: _fit_topicality(components, corpus, reply_corpus, settings))
    return topicality | _fit_scope_probe(probes, config).to_tensors(REPLY_PROBE)


def _fit_scope_probe(probes: ScopeProbes, config: CompilerConfig) -> KernelProbe:
    """Fit on the topics of the gate's training rows, scaled so that a typical held-out positive scores the same."""
    settings = config.monitor
    embeddings = compute_topic_embeddings(probes.fits[GATE_PROBE].probe.support)
    ridge_config = replace(config.kernel_ridge, ridge_alpha=settings.ridge_alpha)
    fit = fit_kernel_ridge(
        embeddings, probes.targets, probes.folds, ridge_config, sharpness=settings.scoring.probe_sharpness
    )
    is_positive = probes.targets > 0
    typical_score = fit.compute_held_out_scores(embeddings[is_positive], probes.folds[is_positive]).median()
    return replace(fit.probe, weights=fit.probe.weights / typical_score.clamp(min=settings.min_typical_score))


def _fit_topicality(
    components: ModelComponents, corpus: Corpus, reply_corpus: ReplyCorpus, config: TopicalityConfig
) -> Tensors:
    """Fit two linear scores: of answers against text with no topic, and of answers against the talk of a service."""
    answers = _embed_windows(components.encoders, reply_corpus.answers, config)
    no_topic = _embed_windows(components.encoders, reply_corpus.no_topic, config)
    corpus_embeddings = components.corpus_embeddings[GATE_PROBE]
    prompts = corpus_embeddings[: len(corpus.prompts)]
    asides = corpus_embeddings[corpus.get_indices(corpus.get_asides(*config.no_topic_asides))]
    service_turns = corpus_embeddings[corpus.get_indices(dict.fromkeys(item.reply for item in corpus.exchanges))]
    row_groups = (
        [
            (answers, 1.0, 1.0),
            (prompts, 1.0, config.request_weight),
            (no_topic, 0.0, 1.0),
            (asides, 0.0, config.request_weight),
        ],
        [(answers, 1.0, 1.0), (no_topic, 0.0, 1 - config.service_weight), (service_turns, 0.0, config.service_weight)],
    )
    weights = torch.stack([_fit_linear_score(groups, config.ridge_alpha) for groups in row_groups], 1)
    return {TOPICALITY_WEIGHT: weights[:-1], TOPICALITY_BIAS: weights[-1]}


def _fit_linear_score(groups: Sequence[tuple[Tensor, float, float]], ridge_alpha: float) -> Tensor:
    """Return the weights, then the bias. Each of `groups` has embeddings, their target, and their total weight."""
    rows = []
    targets = []
    for embeddings, target, total_weight in groups:
        scale = (total_weight / len(embeddings)) ** 0.5
        rows.append(pad(embeddings, (0, 1), value=1.0) * scale)
        targets.append(torch.full((len(embeddings),), target * scale))
    return fit_ridge(torch.cat(rows), torch.cat(targets), ridge_alpha).flatten()


def _embed_windows(encoders: Encoders, replies: Sequence[CorpusReply], config: TopicalityConfig) -> Tensor:
    """Return embeddings of the windows of `replies`, as `check_reply` has them and as `generate` does."""
    passages = encoders.passages.encode_passages([reply.text for reply in replies])
    all_features = [passage.token_features for passage in passages]
    all_features += encode_as_generated(encoders.projection, replies, config)
    window_sums = []
    for features in all_features:
        ends = [*range(config.window_stride, len(features), config.window_stride), len(features)]
        window_sums.append(sum_windows(features, ends, config.window_sizes).flatten(0, 1).unique(dim=0))
    return compute_embeddings(torch.cat(window_sums))
