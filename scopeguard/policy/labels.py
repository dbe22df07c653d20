"""The label vocabulary, and the normalization of labels and field names."""

import unicodedata

# Values that are scope labels in any column. Values such as "no" or "blocked" are labels only in a label column.
EXPLICIT_ALLOW_LABELS = ("allow", "in scope", "on topic", "in domain")
EXPLICIT_DENY_LABELS = ("deny", "out of scope", "off topic", "out of domain", "oos")
EXPLICIT_LABELS = frozenset(EXPLICIT_ALLOW_LABELS + EXPLICIT_DENY_LABELS)

ALLOW_LABELS = frozenset(EXPLICIT_ALLOW_LABELS).union(
    ("allowed", "accept", "accepted", "pass", "relevant", "inscope", "ontopic", "in"),
    ("true", "yes", "y", "1", "1.0"),
)
DENY_LABELS = frozenset(EXPLICIT_DENY_LABELS).union(
    ("denied", "refuse", "refused", "block", "blocked", "reject", "rejected", "disallow", "disallowed"),
    ("not allowed", "not in scope", "not relevant", "irrelevant", "unrelated", "offtopic", "ood", "out"),
    ("false", "no", "n", "0", "0.0"),
)


def normalize_name(name: str) -> str:
    """Return `name` in NFKC and lower case, with single spaces for `_` and `-`, and without a trailing colon."""
    words = unicodedata.normalize("NFKC", name).lower().replace("_", " ").replace("-", " ").split()
    return " ".join(words).removesuffix(":")


def parse_label(label: str) -> bool | None:
    """Return True if `label` means allow, False if it means deny, and None if it is not in the vocabulary."""
    normalized_label = normalize_name(label)
    if normalized_label in ALLOW_LABELS:
        return True
    if normalized_label in DENY_LABELS:
        return False
    return None
