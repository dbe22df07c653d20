"""Fitting of a scope's three probes: on full-stage features, early-stage features and sentence embeddings."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from scopeguard.artifact.formats import EARLY_EXIT_PROBE, GATE_PROBE
from scopeguard.artifact.manifest import ProjectionConfig
from scopeguard.classifiers.base import Turn
from scopeguard.classifiers.learned.config import ENCODER_PROBE, EXAMPLE_LABELS, DialogueAct, LearnedConfig
from scopeguard.classifiers.learned.encoding import TurnEncoder, TurnFeatures
from scopeguard.compiler.cache import Tensors
from scopeguard.compiler.config import CompilerConfig, ScopeProbeConfig
from scopeguard.compiler.data.training_set import TrainingSet
from scopeguard.compiler.data.typing_noise import add_typing_noise
from scopeguard.compiler.training.corpus_activations import NOT_FINITE_MESSAGE
from scopeguard.compiler.training.kernel_ridge import NO_FOLD, KernelRidgeFit, fit_kernel_ridge
from scopeguard.compiler.training.model_components import ModelComponents
from scopeguard.errors import ModelError, PolicyError
from scopeguard.policy.schema import Policy, same_prompt
from scopeguard.scopes.encoders import has_layout
from scopeguard.text.segmentation import segment_message

MAX_BATCH_TEXTS = 1000


@dataclass(frozen=True)
class ScopeProbes:
    """The probes of one scope, with what calibration and the monitor need of their training."""

    config: LearnedConfig  # not yet calibrated
    tensors: Tensors  # everything that the classifier needs but the heads
    fits: dict[str, KernelRidgeFit]
    targets: Tensor  # for each support row
    is_negative: Tensor  # for each support row; an aside is not, though its target is 0
    folds: Tensor  # for each support row
    example_groups: Tensor  # for each of the policy's `allow` and then `deny` examples
    held_out_negatives: list[str]  # corpus prompts that are not support rows

    @property
    def positive_embeddings(self) -> Tensor:
        return self.fits[GATE_PROBE].probe.support[self.targets > 0]

    @property
    def negative_embeddings(self) -> Tensor:
        return self.fits[GATE_PROBE].probe.support[self.is_negative]

    def create_fold_tensors(self, fold: int) -> Tensors:
        """Return `tensors` as they would be without the support rows of `fold`. `NO_FOLD` removes only their labels."""
        if fold == NO_FOLD:
            return self.tensors | {EXAMPLE_LABELS: torch.zeros_like(self.tensors[EXAMPLE_LABELS])}
        weights = {f"{name}.weights": fit.fold_probe.weights[:, [fold]] for name, fit in self.fits.items()}
        return self.tensors | weights | {EXAMPLE_LABELS: self.tensors[EXAMPLE_LABELS] * (self.folds != fold)}


class _TextRow(NamedTuple):
    text: str
    target: float
    fold: int
    ridge_scale: float = 1.0
    label: int = 0  # as in `EXAMPLE_LABELS`


def should_keep_layout(policy: Policy, config: ScopeProbeConfig) -> bool:
    """Return whether `policy` has enough laid-out examples to learn what case and line breaks say about its scope."""
    defaults = ProjectionConfig(digest="", layers=(), early_exit_layers=())
    layout_count = sum(has_layout(text, segment_message(text), defaults) for text in policy.allow + policy.deny)
    return layout_count >= config.min_layout_examples


def fit_scope_probes(training_set: TrainingSet, components: ModelComponents, config: CompilerConfig) -> ScopeProbes:
    """Fit the probes on the policy's examples, their expansions and the weakly labelled prompts of `training_set`."""
    settings = config.scope_probes
    policy = training_set.policy
    rng = random.Random(settings.seed)
    fold_count = config.kernel_ridge.fold_count
    example_groups = training_set.example_groups
    if components.encoders.config.keeps_layout:  # real forms and tickets share a template too
        example_groups = torch.arange(len(example_groups))
    rows = _create_text_rows(training_set, example_groups, config, rng)
    encoder = TurnEncoder(components.encoders, components.tensors, components.config)
    features = _encode_texts(encoder, [row.text for row in rows])
    rows = [_unlabel_mixed_denial(row, turn_features) for row, turn_features in zip(rows, features, strict=True)]
    rows += _create_clause_rows(rows[: len(policy.allow)], features, settings, rng)
    features += _encode_texts(encoder, [row.text for row in rows[len(features) :]])
    own_embeddings = _collect_embeddings(features, components)

    # The pool is the corpus's prompts, then the policy's background, then the corpus's asides.
    prompt_count = len(training_set.corpus.prompts)
    background = _collect_embeddings(_encode_texts(encoder, policy.background), components) if policy.background else {}
    aside_indices = training_set.corpus.get_indices(training_set.corpus.get_asides()[:: settings.aside_stride])
    pools = {
        name: torch.cat([embeddings[:prompt_count], background.get(name, embeddings[:0]), embeddings[aside_indices]])
        for name, embeddings in components.corpus_embeddings.items()
    }
    positives = training_set.weak_labels.positive_indices
    negatives, unused_negatives = _select_negatives(training_set, settings)
    asides = torch.arange(len(aside_indices)) + prompt_count + len(policy.background)
    pool_indices = torch.cat([positives, negatives, asides])
    group_sizes = torch.tensor([len(positives), len(negatives), len(asides)])

    pool_targets = torch.tensor([settings.weak_positive_target, 0.0, 0.0]).repeat_interleave(group_sizes)
    pool_targets[len(positives) :][: len(negatives)] = (
        settings.excluded_target * training_set.weak_labels.is_excluded[negatives]
    )
    targets = torch.cat([torch.tensor([row.target for row in rows]), pool_targets])
    folds = torch.cat([torch.tensor([row.fold for row in rows]), pool_indices % fold_count])
    is_negative = torch.cat(
        [targets[: len(rows)] < 0, torch.tensor([False, True, False]).repeat_interleave(group_sizes)]
    )
    weak_label_scale = max(1.0, min(len(policy.allow), len(policy.deny)) / settings.weak_label_example_count)
    own_scale = settings.layout_ridge_scale if components.encoders.config.keeps_layout else 1.0
    pool_scales = torch.tensor([weak_label_scale, weak_label_scale, 1.0]).repeat_interleave(group_sizes)
    ridge_scale = torch.cat([own_scale * torch.tensor([row.ridge_scale for row in rows]), pool_scales])

    fits = {}
    labels = torch.tensor([row.label for row in rows] + [0] * len(pool_indices), dtype=torch.int8)
    tensors = components.tensors | {EXAMPLE_LABELS: labels}
    for name, pool in pools.items():
        is_encoder = name == ENCODER_PROBE
        sharpness = components.config.encoder_probe_sharpness if is_encoder else components.config.probe_sharpness
        support = torch.cat([own_embeddings[name], pool[pool_indices]])
        fits[name] = fit_kernel_ridge(support, targets, folds, config.kernel_ridge, ridge_scale, sharpness)
        tensors |= fits[name].probe.to_tensors(name)

    learned_config = _measure_scores(training_set, components.config, fits, pools, folds, config)
    held_out_negatives = [
        training_set.corpus.prompts[index] for index in unused_negatives.tolist() if index < prompt_count
    ]
    return ScopeProbes(learned_config, tensors, fits, targets, is_negative, folds, example_groups, held_out_negatives)


def _measure_scores(
    training_set: TrainingSet,
    learned_config: LearnedConfig,
    fits: dict[str, KernelRidgeFit],
    pools: dict[str, Tensor],
    folds: Tensor,
    config: CompilerConfig,
) -> LearnedConfig:
    """Return `learned_config` with the fields that describe the held-out scores of the probes in `fits`."""
    settings = config.scope_probes
    policy = training_set.policy
    negatives = training_set.weak_labels.negative_indices
    negatives = negatives[:: 1 + len(negatives) // settings.max_measured_negatives]
    example_rows = torch.arange(len(policy.allow))
    expansion_rows = torch.arange(len(training_set.allowed.texts)) + len(policy.allow) + len(policy.deny)
    example_weight = len(example_rows) / (len(example_rows) + settings.expansion_example_count)

    def compute_median(fit: KernelRidgeFit, rows: Tensor) -> float:
        if not len(rows):
            return settings.default_example_score
        return float(fit.compute_held_out_scores(fit.probe.support[rows], folds[rows]).quantile(0.5))

    negative_scores = {}
    score_ranges = {}
    for name, fit in fits.items():
        negative_scores[name] = fit.compute_held_out_scores(
            pools[name][negatives], negatives % config.kernel_ridge.fold_count
        )
        negative_score = float(negative_scores[name].quantile(0.5))
        example_score = example_weight * compute_median(fit, example_rows)
        example_score += (1 - example_weight) * compute_median(fit, expansion_rows)
        score_ranges[name] = (negative_score, max(example_score, negative_score + settings.min_score_range))
    topic_probes = (GATE_PROBE, ENCODER_PROBE) if learned_config.sentence_encoder else (GATE_PROBE,)
    topic_scores = torch.stack([negative_scores[name] for name in topic_probes]).mean(0)
    min_topic_score = max(float(topic_scores.quantile(settings.topic_score_quantile)), settings.min_topic_score)
    return learned_config.model_copy(update={"score_ranges": score_ranges, "min_topic_score": min_topic_score})


def _create_text_rows(
    training_set: TrainingSet, example_groups: Tensor, config: CompilerConfig, rng: random.Random
) -> list[_TextRow]:
    """Return the examples, then the expansions, then all other texts. `explain` relies on this order."""
    settings = config.scope_probes
    policy = training_set.policy
    denied_target = settings.denied_target / (1 + len(policy.deny) / settings.denied_half_count)
    fold_count = config.kernel_ridge.fold_count
    examples = [(text, 1.0, 1) for text in policy.allow] + [(text, denied_target, -1) for text in policy.deny]
    # The examples that fill in one template share their weight, or the probe would learn the template's words.
    ridge_scales = (example_groups.bincount() / settings.max_group_weight).clamp(min=1).tolist()
    rows = [
        _TextRow(text, target, group % fold_count, ridge_scales[group], label)
        for (text, target, label), group in zip(examples, example_groups.tolist(), strict=True)
    ]
    noisy_copies = [
        row._replace(text=add_typing_noise(row.text, rng, settings.typing_noise), label=0)
        for row in rng.sample(rows, min(len(rows), settings.max_noisy_copies))
        if len(row.text) < settings.max_noisy_characters
    ]
    expansions = [(text, settings.expansion_target) for text in training_set.allowed.texts]
    expansions += [(text, settings.excluded_target) for text in training_set.excluded.texts]
    listed_keys = {same_prompt(text) for text, _, _ in examples}  # a copy in another fold would not be held out
    unlisted_traffic = [text for text in training_set.traffic.texts if same_prompt(text) not in listed_keys]
    expansions += [(text, settings.traffic_target) for text in unlisted_traffic]
    rows += [_TextRow(text, target, index % fold_count) for index, (text, target) in enumerate(expansions)]
    rows += [_TextRow(text, 0.0, group % fold_count) for text, group in training_set.template_negatives]
    return rows + [row for row in noisy_copies if segment_message(row.text)]


def _unlabel_mixed_denial(row: _TextRow, features: TurnFeatures) -> _TextRow:
    """A denied example with several requests may hold one that is in scope, whose paraphrases must not follow it."""
    request_count = int((features.dialogue_act_logits[:, DialogueAct.REQUEST] > 0).sum())
    return row._replace(label=0) if row.label < 0 and request_count > 1 else row


def _create_clause_rows(
    allowed_rows: list[_TextRow], features: list[TurnFeatures], settings: ScopeProbeConfig, rng: random.Random
) -> list[_TextRow]:
    """Return the requests inside the allowed examples that have several clauses, since clauses are scored too."""
    rows = [
        row._replace(text=clause.text, target=settings.clause_target)
        for row, turn_features in zip(allowed_rows, features, strict=False)
        for clause, act_logits in zip(turn_features.clauses, turn_features.dialogue_act_logits, strict=True)
        if len(turn_features.clauses) > 1 and act_logits[DialogueAct.REQUEST] > 0 and segment_message(clause.text)
    ]
    return rng.sample(rows, min(len(rows), settings.max_clauses))


def _select_negatives(training_set: TrainingSet, settings: ScopeProbeConfig) -> tuple[Tensor, Tensor]:
    """Return the pool's negatives that become support rows, and the others.

    A prompt near the examples may be an intent that they miss, so nearness alone does not select it. The prompts that
    the policy rules out are selected, and otherwise those that come first in an order that all scopes share.
    """
    weak_labels = training_set.weak_labels
    candidates = weak_labels.negative_indices
    is_ruled_out = weak_labels.is_denied[candidates]
    ruled_out = candidates[is_ruled_out][: settings.max_ruled_out_negatives]
    shuffled = torch.randperm(len(weak_labels.is_denied), generator=torch.Generator().manual_seed(settings.seed))
    others = shuffled[torch.isin(shuffled, candidates) & ~torch.isin(shuffled, ruled_out)]
    count = min(settings.random_negative_count, int(settings.max_negative_fraction * len(others)))
    return torch.cat([ruled_out, others[:count]]), others[count:].flip(0)


def _encode_texts(encoder: TurnEncoder, texts: Sequence[str]) -> list[TurnFeatures]:
    for text in texts:
        if not segment_message(text):
            raise PolicyError(f"The example {text!a} has no readable text.")
    features = []
    for start in range(0, len(texts), MAX_BATCH_TEXTS):
        features += encoder.encode_turns([Turn("user", text) for text in texts[start : start + MAX_BATCH_TEXTS]])
    if not all(turn_features.is_finite for turn_features in features):
        raise ModelError(NOT_FINITE_MESSAGE)
    return features


def _collect_embeddings(features: list[TurnFeatures], components: ModelComponents) -> dict[str, Tensor]:
    """Return, by probe name, an embedding of each turn."""
    texts = [turn_features.turn.text for turn_features in features]
    return {
        GATE_PROBE: torch.stack([turn_features.latent_embeddings[-1] for turn_features in features]),
        EARLY_EXIT_PROBE: components.encoders.embed_messages(texts, components.encoders.projection.early_stage),
        ENCODER_PROBE: torch.stack([turn_features.sentence_embeddings[-1] for turn_features in features]),
    }
