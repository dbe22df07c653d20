"""The effect of a policy's listed examples, which overrule the decision head for text that is equal or close."""

import torch
from torch import Tensor

from scopeguard.classifiers.learned.config import ENCODER_PROBE, EXAMPLE_LABELS, LearnedConfig
from scopeguard.policy.schema import same_prompt
from scopeguard.scopes.loader import LoadedScope


class ExampleMatcher:
    def __init__(self, scope: LoadedScope, config: LearnedConfig) -> None:
        policy = scope.manifest.policy
        self._verdicts = dict.fromkeys(map(same_prompt, policy.allow), True)
        self._verdicts |= dict.fromkeys(map(same_prompt, policy.deny), False)
        labels = scope.tensors[EXAMPLE_LABELS]
        self._labels = labels[labels != 0].float()
        self._embeddings = scope.tensors[f"{ENCODER_PROBE}.support"][labels != 0].float()
        self._similarity_range = config.paraphrase_similarity_range

    def get_listed_verdict(self, text: str) -> bool | None:
        """Return whether `text` is listed under `allow` or `deny`, apart from case and spacing. None if neither."""
        return self._verdicts.get(same_prompt(text))

    def compute_weights(self, sentence_embeddings: Tensor) -> Tensor:
        """Return how closely each row paraphrases its nearest example: up to 1 if that is allowed, -1 if denied."""
        if not len(self._labels):
            return torch.zeros(len(sentence_embeddings))
        similarities, indices = (sentence_embeddings @ self._embeddings.T).max(1)
        low, high = self._similarity_range
        return ((similarities - low) / (high - low)).clamp(0, 1) * self._labels[indices]


def move_logits(logits: Tensor, weights: Tensor, threshold: float, margin: float) -> Tensor:
    """Move in-scope `logits` toward `threshold` plus or minus `margin`, by the sign and the size of `weights`.

    A logit that is already beyond its target stays.
    """
    directions = weights.sign()
    shortfalls = (margin - directions * (logits - threshold)).clamp(min=0)
    return logits + weights * shortfalls
