"""The labels that a clause of a policy's text can get, and the quotations with which a policy corrects them."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Literal

ClauseLabel = Literal["allowed", "excluded", "uncertain", "fact", "conduct"]
IN_SCOPE_LABELS = ("allowed", "fact")


@lru_cache(maxsize=4096)
def get_quotation_key(text: str) -> tuple[str, ...]:
    """Return the case-folded runs of letters and digits in `text`."""
    return tuple(re.findall(r"[^\W_]+", text.casefold()))


def index_quotations(quotations_by_label: Mapping[ClauseLabel, Sequence[str]]) -> dict[str, ClauseLabel]:
    """Return the label of each quotation. Raise ValueError for one that has no word or two labels."""
    labels: dict[str, ClauseLabel] = {}
    labels_by_key: dict[tuple[str, ...], ClauseLabel] = {}
    for label, quotations in quotations_by_label.items():
        for quotation in quotations:
            key = get_quotation_key(quotation)
            if not key:
                raise ValueError(f"read_as_{label}: {quotation[:80]!r} contains no word")
            if labels_by_key.setdefault(key, label) != label:
                raise ValueError(f"read_as_{labels_by_key[key]}, read_as_{label}: {quotation[:80]!r} is under both")
            labels[quotation] = label
    return labels
