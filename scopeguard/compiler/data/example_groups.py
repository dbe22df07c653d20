"""Grouping of near-duplicate examples, which cross-validation must hold out together."""

from collections.abc import Sequence
from itertools import takewhile

import torch
from sklearn.feature_extraction.text import CountVectorizer
from torch import Tensor


def group_near_duplicates(texts: Sequence[str], min_word_overlap: float) -> Tensor:
    """Return a group index for each of `texts`.

    A text joins the first group whose first text shares `min_word_overlap` of their words, as in filled-in templates.
    """
    group_indices = torch.full((len(texts),), -1)
    if not texts:
        return group_indices
    words = CountVectorizer(binary=True, token_pattern=r"\w+|[^\w\s]").fit_transform(texts).tocsc()
    rows = words.tocsr()
    word_counts = torch.tensor(rows.getnnz(axis=1))
    group_count = 0
    for index in range(len(texts)):
        if group_indices[index] < 0:
            shared_counts = torch.tensor(words[:, rows[index].indices].getnnz(axis=1))
            overlaps = shared_counts / (word_counts + word_counts[index] - shared_counts)
            group_indices[(overlaps >= min_word_overlap) & (group_indices < 0)] = group_count
            group_count += 1
    return group_indices


def split_template(texts: Sequence[str]) -> tuple[str, list[str], str]:
    """Return the words that start all of `texts`, the rest of each text, and the words that end all of them."""
    rows = [text.rstrip(".?!").split() for text in texts]
    prefix = _find_common_prefix(rows)
    suffix = _find_common_prefix([row[len(prefix) :][::-1] for row in rows])[::-1]
    slots = [" ".join(row[len(prefix) : len(row) - len(suffix)]) for row in rows]
    return " ".join(prefix), slots, " ".join(suffix)


def _find_common_prefix(rows: list[list[str]]) -> list[str]:
    return [words[0] for words in takewhile(lambda words: len(set(words)) == 1, zip(*rows, strict=False))]
