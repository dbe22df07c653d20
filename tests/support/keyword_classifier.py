"""A second request classifier. It uses only the public API, and shows that nothing else depends on the first."""

import re

import pytest

import scopeguard as sg
from scopeguard.artifact.manifest import ClassifierRecord
from support.scopes import replace_manifest

BANKING_KEYWORDS = ["account", "accounts", "balance", "card", "transfer"]
COOKING_KEYWORDS = ["chicken", "recipe", "roast"]
SMALL_TALK_WORDS = {"hello", "thanks", "tips"}
ANAPHORIC_WORDS = {"above", "again", "more", "that"}

# Runs a test once for each value of the `classifier_type` fixture.
with_each_classifier = pytest.mark.parametrize("classifier_type", ["compiled", "keyword"])


class KeywordClassifier:
    """A sentence is in a scope if it has one of the scope's `keywords`."""

    def __init__(self, group, *, early_exit):
        self._keywords = [set(scope.manifest.classifier.config["keywords"]) for scope in group.scopes]
        self._allows_small_talk = group.allows_small_talk

    def encode_turns(self, turns):
        return [(turn.role, list(re.finditer(r"[^.?!\s][^.?!]*[.?!]*", turn.text.lower()))) for turn in turns]

    def classify_turn(self, encoding, context):
        role, sentences = encoding
        if role == "assistant":
            return sg.Verdict(sg.Reason.IN_SCOPE, 0.0)
        word_sets = [set(re.findall(r"\w+", sentence[0])) for sentence in sentences]
        scope_indices = [self._find_scope_index(words) for words in word_sets]
        if any(index is not None for index in scope_indices):
            if None in scope_indices:
                return sg.Verdict(sg.Reason.MIXED, -1.0, span=sentences[scope_indices.index(None)].span())
            return sg.Verdict(sg.Reason.IN_SCOPE, 1.0, scope_indices[0], state=scope_indices[0])
        span = sentences[0].span() if sentences else None
        if self._allows_small_talk and all(words & SMALL_TALK_WORDS for words in word_sets):
            return sg.Verdict(sg.Reason.SMALL_TALK, 0.0)
        if all(words & ANAPHORIC_WORDS for words in word_sets):
            if context.follows_refusal:
                return sg.Verdict(sg.Reason.FOLLOWS_REFUSAL, -1.0, span=span)
            if context.state is not None:
                return sg.Verdict(sg.Reason.FOLLOW_UP, 0.0, context.state)
        return sg.Verdict(sg.Reason.OUT_OF_SCOPE, -1.0, span=span)

    def _find_scope_index(self, words):
        return next((index for index, keywords in enumerate(self._keywords) if words & keywords), None)


sg.register_classifier("keyword", KeywordClassifier)


def use_keyword_classifier(scope, keywords):
    """Return a copy of `scope` whose manifest names the keyword classifier."""
    return replace_manifest(scope, classifier=ClassifierRecord(type="keyword", config={"keywords": keywords}))
