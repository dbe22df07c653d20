"""Fitting of the projection's dialogue act columns."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from scopeguard.classifiers.learned.config import DialogueAct
from scopeguard.compiler.config import DialogueActConfig
from scopeguard.compiler.data.corpus import Corpus
from scopeguard.compiler.training.solvers import fit_logistic_regression


class DialogueActLabel(NamedTuple):
    act: DialogueAct
    sample_weight: float


def label_dialogue_acts(
    corpus: Corpus, segments: Mapping[str, Sequence[str]], config: DialogueActConfig
) -> dict[str, DialogueActLabel]:
    """Return the labels that the structure of `corpus` implies, by segment. `segments` has those of each text."""
    labels = {}
    for prompt in corpus.prompts:
        if len(segments[prompt]) == 1:
            labels[segments[prompt][0]] = DialogueActLabel(DialogueAct.REQUEST, config.prompt_weight)
    for exchange in corpus.exchanges:
        labels |= dict.fromkeys(segments[exchange.reply], DialogueActLabel(DialogueAct.ASSISTANT, config.reply_weight))
    for exchange in corpus.exchanges:
        labels[segments[exchange.opening][-1]] = DialogueActLabel(DialogueAct.REQUEST, config.opening_weight)
        turn_segments = segments[exchange.turn]
        if exchange.switches:
            labels[turn_segments[-1]] = DialogueActLabel(DialogueAct.REQUEST, config.switch_weight)
        else:
            labels |= dict.fromkeys(turn_segments, DialogueActLabel(DialogueAct.ANSWER, config.follow_up_weight))
    for section in corpus.asides:
        if section.name in config.background_asides:
            label = DialogueActLabel(DialogueAct.BACKGROUND, config.background_aside_weight)
        elif section.name in config.answer_asides:
            label = DialogueActLabel(DialogueAct.ANSWER, config.aside_weight)
        elif section.name in config.anaphoric_asides:
            label = DialogueActLabel(DialogueAct.ANAPHORIC, config.aside_weight)
        else:
            label = DialogueActLabel(DialogueAct.SOCIAL, config.aside_weight)
        labels |= {segment: label for item in section.items for segment in segments[item]}
    return labels


def fit_dialogue_acts(
    activations: Tensor, labels: Sequence[DialogueActLabel], form_weights: Tensor, config: DialogueActConfig
) -> tuple[Tensor, Tensor]:
    """Return weights of shape `[activation_size, act_count]` and a bias that predict `labels`.

    `activations` has a standardized row for each label. As at inference, it is divided by the norm of its projection
    through `form_weights`, so that the logits do not depend on a segment's length.
    """
    features = activations / (activations @ form_weights).norm(dim=1, keepdim=True)
    mean_norm = features.norm(dim=1).mean()
    features /= mean_norm
    acts = torch.tensor([label.act for label in labels])
    sample_weights = torch.tensor([label.sample_weight for label in labels])
    weights, bias = fit_logistic_regression(features, acts, sample_weights, config.regression)
    return weights / mean_norm, bias
