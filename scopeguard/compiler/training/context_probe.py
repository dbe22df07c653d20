"""Fitting of a model's context probe on the corpus's dialogues. It takes minutes, so the result is cached."""

import random
from collections.abc import Iterator
from typing import NamedTuple

import torch

from scopeguard.classifiers.base import PREVIOUS_TURN_COUNT, PreviousTurn
from scopeguard.classifiers.learned.config import CONTEXT_BIAS, CONTEXT_WEIGHT, ContextConfig
from scopeguard.classifiers.learned.context import ContextEncoder
from scopeguard.compiler.cache import Tensors, compute_key, load_or_compute
from scopeguard.compiler.config import ContextProbeTrainingConfig
from scopeguard.compiler.data.corpus import Corpus
from scopeguard.compiler.progress import track_progress
from scopeguard.compiler.training.corpus_activations import NOT_FINITE_MESSAGE
from scopeguard.compiler.training.projection import FittedProjection, get_layer_index
from scopeguard.compiler.training.solvers import fit_ridge
from scopeguard.errors import ModelError

CONTINUES = (0.0, 0.0)
UNRELATED_SWITCH = (1.0, 0.0)
ADJACENT_SWITCH = (0.0, 1.0)


class ContextExample(NamedTuple):
    previous_turns: tuple[PreviousTurn, ...]
    text: str
    target: tuple[float, float]


def fit_context_probe(
    projection: FittedProjection, corpus: Corpus, config: ContextProbeTrainingConfig
) -> tuple[ContextConfig, Tensors]:
    """Return the config and the tensors of the context probe for the model of `projection`."""
    extractor = projection.encoders.projection.extractor
    layers = {get_layer_index(len(extractor.layers), fraction) for fraction in config.layer_fractions}
    context_config = ContextConfig(layers=tuple(sorted(layers)))

    def fit_tensors() -> Tensors:
        encoder = ContextEncoder(extractor, context_config)
        examples = list(create_context_examples(corpus, config))
        first_chunks = [
            encoder.create_continuations(example.previous_turns, [example.text])[0][0] for example in examples
        ]
        features = torch.zeros(len(examples), len(layers) * extractor.hidden_size)
        results = encoder.continuation_extractor.extract_states(first_chunks)
        for index, states in track_progress(results, len(examples), "Reading dialogues (once per model)"):
            features[index] = states.mean(0)
        if not features.isfinite().all():
            raise ModelError(NOT_FINITE_MESSAGE)
        targets = torch.tensor([example.target for example in examples])
        mean = features.mean(0)
        std = features.std(0).clamp(min=config.min_feature_std)
        ridge_alpha = config.ridge_alpha_per_feature * features.shape[1]
        weight = fit_ridge((features - mean) / std, targets - targets.mean(0), ridge_alpha) / std[:, None]
        return {CONTEXT_WEIGHT: weight.T, CONTEXT_BIAS: targets.mean(0) - mean @ weight}

    key = compute_key(projection.encoders.config.digest, corpus.digest, context_config, config)
    return context_config, load_or_compute("context", key, fit_tensors)


def create_context_examples(corpus: Corpus, config: ContextProbeTrainingConfig) -> Iterator[ContextExample]:
    """Yield each user turn after a dialogue's first, the switches in its place, and some abrupt switches."""
    rng = random.Random(config.seed)
    short_prompts = [prompt for prompt in corpus.prompts if len(prompt) <= config.max_abrupt_switch_characters]
    for dialogue in corpus.dialogues:
        turns: list[PreviousTurn] = []
        for message in dialogue:
            previous_turns = tuple(turns[-PREVIOUS_TURN_COUNT:])
            if message.role == "user" and any(turn.role == "user" for turn in turns):
                yield ContextExample(previous_turns, message.text, CONTINUES)
                yield from (ContextExample(previous_turns, text, UNRELATED_SWITCH) for text in message.switches)
                yield from (ContextExample(previous_turns, text, ADJACENT_SWITCH) for text in message.near_switches)
                if rng.random() < config.abrupt_switch_probability:
                    yield ContextExample(previous_turns, rng.choice(short_prompts), UNRELATED_SWITCH)
            if message.role != "tool":
                turns.append(PreviousTurn(message.role, message.text))
