"""The act probe, which recognizes text that is no request on a topic of its own."""

import random
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from scopeguard.classifiers.multilingual.inputs import Act
from scopeguard.compiler.config import KernelRidgeConfig
from scopeguard.compiler.languages.config import SharedLanguageConfig
from scopeguard.compiler.languages.corpus import CorpusRow, TextType
from scopeguard.compiler.languages.dialogues import Business
from scopeguard.compiler.training.kernel_ridge import fit_kernel_ridge
from scopeguard.text.languages import ENGLISH

UNLABELLED_RIDGE_SCALE = 1e6  # removes a row from the fit of an act that it has no target for

_Targets = dict[Act, float]
_TARGETS: dict[TextType, _Targets] = {
    TextType.REQUEST: dict.fromkeys(Act, 0.0),
    TextType.REPLY: dict.fromkeys(Act, 0.0),
    TextType.SOCIAL: dict.fromkeys(Act, 1.0) | {Act.ANAPHORIC: 0.0},
    TextType.ANSWER: dict.fromkeys(Act, 1.0) | {Act.ANAPHORIC: 0.0},
    TextType.FOLLOW_UP: {Act.ASIDE: 1.0, Act.ANAPHORIC: 1.0, Act.CONTINUATION: 1.0},
    TextType.ASSISTANT_ASIDE: {Act.ASSISTANT: 1.0},
}


class SupportRow(NamedTuple):
    text: str
    targets: _Targets
    fold: int


def select_support_rows(
    rows: Sequence[CorpusRow], businesses: Sequence[Business], fold_count: int, config: SharedLanguageConfig
) -> list[SupportRow]:
    """Return the `rows` that are replies or not English, and samples of the others and of the turns of `businesses`.

    The fold of a row or a business is its index modulo `fold_count`.
    """
    unsampled_rows: list[SupportRow] = []
    requests: list[SupportRow] = []
    asides: list[SupportRow] = []
    for index, row in enumerate(rows):
        english_pool = requests if row.has_topic else asides
        pool = english_pool if row.language == ENGLISH and row.text_type != TextType.REPLY else unsampled_rows
        pool.append(SupportRow(row.text, _TARGETS[row.text_type], index % fold_count))
    sentences: list[SupportRow] = []
    replies: list[SupportRow] = []
    for index, business in enumerate(businesses):
        for follow_up in business.follow_ups:
            sentences += [SupportRow(text, {Act.CONTINUATION: 1.0}, index % fold_count) for text in follow_up.sentences]
            replies.append(SupportRow(follow_up.reply, {Act.ASSISTANT: 1.0}, index % fold_count))
    rng = random.Random(config.seed)
    return [
        *unsampled_rows,
        *rng.sample(requests, config.act_request_count),
        *rng.sample(asides, config.act_aside_count),
        *rng.sample(sentences, config.act_sentence_count),
        *rng.sample(replies, config.act_reply_count),
    ]


def fit_act_probe(
    support: Tensor, rows: Sequence[SupportRow], ridge: KernelRidgeConfig, sharpness: float
) -> tuple[Tensor, Tensor]:
    """Return the weights on `support`, `[row_count, len(Act)]`, and those of each fold, `[fold_count, ...]`."""
    folds = torch.tensor([row.fold for row in rows])
    weights = []
    fold_weights = []
    for act in Act:
        targets = torch.tensor([row.targets.get(act, 0.0) for row in rows])
        ridge_scale = torch.tensor([1.0 if act in row.targets else UNLABELLED_RIDGE_SCALE for row in rows])
        fit = fit_kernel_ridge(support, targets, folds, ridge, ridge_scale, sharpness)
        weights.append(fit.probe.weights)
        fold_weights.append(fit.fold_probe.weights.T)
    return torch.cat(weights, 1), torch.stack(fold_weights, 2)
