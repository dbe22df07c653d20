"""The reason for a refused request that is in a language that the policy lacks."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from scopeguard.classifiers.base import RequestClassifier, Turn, TurnContext
from scopeguard.decision import Reason, Verdict
from scopeguard.text.languages import identify_language


@dataclass(frozen=True)
class LanguageLabeller:
    """Changes only the reason of a refusal by `classifier`, so an allowed turn costs no language identification."""

    classifier: RequestClassifier
    languages: Collection[str]  # of the policy, apart from English

    def encode_turns(self, turns: Sequence[Turn]) -> list[tuple[Turn, Any]]:
        return list(zip(turns, self.classifier.encode_turns(turns), strict=True))

    def classify_turn(self, encoding: tuple[Turn, Any], context: TurnContext) -> Verdict:
        turn, inner_encoding = encoding
        verdict = self.classifier.classify_turn(inner_encoding, context)
        is_refused_request = turn.role == "user" and verdict.reason in (Reason.OUT_OF_SCOPE, Reason.MIXED)
        if is_refused_request and identify_language(turn.text, self.languages):
            return replace(verdict, reason=Reason.UNSUPPORTED_LANGUAGE)
        return verdict
