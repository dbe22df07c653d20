"""Guidance's steering vectors, which make the model answer a vague prompt as it would one that names the topic."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice

import torch
from torch import Tensor

from scopeguard.artifact.formats import REPLY_PROBE
from scopeguard.artifact.manifest import GuidanceConfig
from scopeguard.compiler.cache import Tensors
from scopeguard.compiler.config import CompilerConfig
from scopeguard.compiler.data.training_set import TrainingSet
from scopeguard.compiler.reply_config import SteeringConfig
from scopeguard.compiler.training.distillation import train_vectors
from scopeguard.compiler.training.sampling import Completion, encode_prompts, generate_completions
from scopeguard.features.probe import KernelProbe
from scopeguard.features.projection import FeatureProjection
from scopeguard.monitor.inputs import compute_topic_embeddings
from scopeguard.scopes.encoders import Encoders


@dataclass(frozen=True)
class FittedSteering:
    vectors: Tensor  # `[len(guidance.layers), hidden_size]`
    guidance: GuidanceConfig


def fit_steering(
    encoders: Encoders, training_set: TrainingSet, monitor_tensors: Tensors, config: CompilerConfig
) -> FittedSteering:
    """Train a vector for each steering layer of the model of `encoders`.

    The model answers open questions on the scope's topics. The replies that the probe in `monitor_tensors` scores
    highest are distilled into its replies to vague prompts, since the others are mostly disclaimers and questions.
    """
    settings = config.steering
    extractor = encoders.projection.extractor
    vague_prompts = training_set.corpus.get_asides("vague")
    prompts = random.Random(settings.seed).sample(vague_prompts, min(settings.prompt_count, len(vague_prompts)))
    conversations = _create_teacher_conversations(len(prompts), training_set, settings)
    completions = generate_completions(extractor, conversations, settings.target_token_count, settings.candidate_count)
    probe = KernelProbe.from_tensors([monitor_tensors], REPLY_PROBE, config.monitor.scoring.probe_sharpness)
    scores = _score_completions(encoders, probe, completions)
    indices = scores.argsort(descending=True, stable=True)[
        : max(1, int(len(prompts) * settings.target_fraction))
    ].tolist()
    student_conversations = [[{"role": "user", "content": prompts[index]}] for index in indices]
    student_prompts = encode_prompts(extractor, student_conversations, settings.target_token_count)
    layers = _select_layers(encoders.projection, settings)
    vectors = train_vectors(extractor, layers, student_prompts, [completions[index] for index in indices], settings)
    guidance = GuidanceConfig(layers=layers, strength=settings.strength, vague_score_ramp=settings.in_scope_ramp)
    return FittedSteering(vectors, guidance)


def _create_teacher_conversations(
    count: int, training_set: TrainingSet, config: SteeringConfig
) -> list[list[dict[str, str]]]:
    topic_names = training_set.topic_names[: config.max_topics]
    questions = [template.format(name) for name in topic_names for template in config.prompt_templates]
    return [[{"role": "user", "content": question}] for question in islice(cycle(questions), count)]


def _score_completions(encoders: Encoders, probe: KernelProbe, completions: Sequence[Completion]) -> Tensor:
    passages = encoders.passages.encode_passages([completion.text + "." for completion in completions])
    features = torch.stack([passage.token_features.sum(0) for passage in passages])
    return probe.compute_scores(compute_topic_embeddings(features))[:, 0]


def _select_layers(projection: FeatureProjection, config: SteeringConfig) -> tuple[int, ...]:
    """Return layers above those that `projection` reads, so that guidance cannot hide drift from the monitor."""
    num_layers = len(projection.extractor.layers)
    min_layer = projection.full_stage.layers[-1] + 1
    layers = {min(num_layers - 1, max(min_layer, int(fraction * num_layers))) for fraction in config.layer_fractions}
    return tuple(sorted(layers))
