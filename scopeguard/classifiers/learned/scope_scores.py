"""The scores that say how well text fits one scope."""

from collections.abc import Mapping

import torch
from torch import Tensor

from scopeguard.artifact.formats import EARLY_EXIT_PROBE, GATE_PROBE
from scopeguard.classifiers.learned.config import ENCODER_PROBE, LearnedConfig
from scopeguard.classifiers.learned.encoding import TurnFeatures
from scopeguard.features.probe import KernelProbe

SCOPE_SCORE_NAMES = ("probe", "encoder_probe")


class ScopeScorer:
    """Scores text with the probes in `tensors`."""

    def __init__(self, tensors: Mapping[str, Tensor], config: LearnedConfig) -> None:
        self._config = config
        self._probes = {}
        for name in (GATE_PROBE, EARLY_EXIT_PROBE, ENCODER_PROBE):
            sharpness = config.encoder_probe_sharpness if name == ENCODER_PROBE else config.probe_sharpness
            self._probes[name] = KernelProbe.load(tensors, name, sharpness)

    def compute_scores(self, features: TurnFeatures, latent_probe: str = GATE_PROBE) -> Tensor:
        """Return a row of `SCOPE_SCORE_NAMES` for each clause, and a last row for the whole turn."""
        latent_scores = self._probes[latent_probe].compute_scores(features.latent_embeddings)
        return torch.cat([latent_scores, self._probes[ENCODER_PROBE].compute_scores(features.sentence_embeddings)], 1)

    def get_score_ranges(self, latent_probe: str = GATE_PROBE) -> Tensor:
        """Return the typical score of a negative and of an example, as two rows of `SCOPE_SCORE_NAMES`."""
        return torch.tensor([self._config.score_ranges[name] for name in (latent_probe, ENCODER_PROBE)]).T

    def compute_topic_scores(self, scope_scores: Tensor) -> Tensor:
        """Return the mean of the probes' scores, which says whether text is in scope without any context."""
        probe_count = 2 if self._config.sentence_encoder else 1
        return scope_scores[:, :probe_count].mean(1)
