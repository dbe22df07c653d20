"""A classifier with uncertain and priority verdicts, and a judge that records its calls."""

import threading
from dataclasses import replace

import scopeguard as sg
from scopeguard.artifact.manifest import ClassifierRecord
from support.keyword_classifier import BANKING_KEYWORDS, KeywordClassifier
from support.scopes import replace_manifest

UNCERTAIN_REFUSED = "Maybe I need an overdraft."
UNCERTAIN_ALLOWED = "Maybe show me a card trick."
HUMAN_REQUEST = "Get me a human."


class UncertainClassifier(KeywordClassifier):
    """A turn with "maybe" is uncertain, and a user's turn with "human" is a priority request."""

    def classify_turn(self, encoding, context):
        role, sentences = encoding
        text = " ".join(sentence[0] for sentence in sentences)
        verdict = super().classify_turn(encoding, context)
        if role == "user" and "human" in text:
            verdict = sg.Verdict(sg.Reason.HUMAN_REQUEST, 0.0)
        if "maybe" in text:
            return replace(verdict, margin=verdict.margin / 100, state=0, is_uncertain=True)
        return verdict


sg.register_classifier("uncertain", UncertainClassifier)


def use_uncertain_classifier(scope, keywords=BANKING_KEYWORDS):
    classifier = ClassifierRecord(type="uncertain", config={"keywords": keywords})
    return replace_manifest(scope, classifier=classifier, inputs_digest=repr((keywords, scope.digest)))


class RecordingJudge:
    """Returns or raises `answer`. It blocks while `release_event` is clear."""

    def __init__(self, answer=True):
        self.answer = answer
        self.requests = []
        self.release_event = threading.Event()
        self.release_event.set()

    def __call__(self, request):
        self.requests.append(request)
        self.release_event.wait(30)
        if isinstance(self.answer, Exception):
            raise self.answer
        return self.answer
