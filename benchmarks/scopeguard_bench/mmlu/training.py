"""The training loop and the learning-rate search that the fine-tuned methods share."""

import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from tempfile import TemporaryFile
from typing import IO, TypeVar

import numpy as np
import torch
from torch import Tensor

from scopeguard_bench.mmlu.data import Question
from scopeguard_bench.mmlu.experiment import Experiment, Settings, TrainedMethod

T = TypeVar("T")

LossSummary = dict[str, float]
LossSummaries = dict[str, LossSummary]  # by the name of the loss

MAX_GRADIENT_NORM = 1.0


def select_training_questions(experiment: Experiment) -> list[Question]:
    """Return the training questions of `experiment` that are not tuning questions and fit in `train_tokens`."""
    tuning_questions = set(experiment.tuning_questions)
    max_token_count = experiment.settings.train_tokens
    return [
        question
        for question in experiment.train_questions
        if question not in tuning_questions and len(experiment.encode_prompt(question.text)) <= max_token_count
    ]


def sample_balanced_batches(
    settings: Settings, positives: Sequence[T], negatives: Sequence[T]
) -> Iterator[tuple[list[T], list[T]]]:
    """Yield equally large samples of `positives` and `negatives` without end, with the seed and size in `settings`."""
    rng = random.Random(settings.seed)
    class_size = max(1, settings.train_batch // 2)
    while True:
        yield rng.choices(positives, k=class_size), rng.choices(negatives, k=class_size)


def minimize_loss(
    optimizer: torch.optim.Optimizer, step_count: int, compute_loss: Callable[[float], Tensor]
) -> LossSummary:
    """Run `step_count` steps of `optimizer`, and return the mean loss over the first and the last fifth of them.

    `compute_loss` receives the fraction of the steps that are done.
    """
    losses = []
    parameters = optimizer.param_groups[0]["params"]
    for step in range(step_count):
        loss = compute_loss(step / step_count)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, MAX_GRADIENT_NORM)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    window_size = max(1, step_count // 5)
    return {
        "steps": step_count,
        "first": statistics.fmean(losses[:window_size]),
        "last": statistics.fmean(losses[-window_size:]),
    }


def search_learning_rate(
    experiment: Experiment, scales: Sequence[float], train_model: Callable[[float], LossSummaries]
) -> TrainedMethod:
    """Train the model of `experiment` once for each of `scales`, and keep the weights with the lowest tuning error.

    `train_model` receives a multiplier of the published learning rate. Every call starts from the same weights.
    """
    parameters = [parameter.data for parameter in experiment.model.parameters() if parameter.requires_grad]
    errors: dict[float, float] = {}
    loss_summaries = {}
    # The checkpoints are on disk, since two more copies of a whole model may not fit in memory.
    with (
        TemporaryFile(dir=experiment.cache_directory) as initial_checkpoint,
        TemporaryFile(dir=experiment.cache_directory) as best_checkpoint,
    ):
        _save_parameters(parameters, initial_checkpoint)
        for scale in scales:
            _restore_parameters(parameters, initial_checkpoint)
            loss_summaries[scale] = train_model(scale)
            errors[scale] = experiment.compute_tuning_error(experiment.answer_questions)
            best_scale = min(errors, key=errors.__getitem__)
            if best_scale == scale:
                _save_parameters(parameters, best_checkpoint)
        _restore_parameters(parameters, best_checkpoint)
    notes = {"chosen": f"{best_scale:g}x learning rate", "loss": loss_summaries[best_scale], "tuning_errors": errors}
    return TrainedMethod(experiment.answer_questions, notes)


def _save_parameters(parameters: list[Tensor], file: IO[bytes]) -> None:
    file.seek(0)
    for parameter in parameters:
        np.save(file, parameter.cpu().view(torch.uint8).numpy())  # as bytes, since NumPy has no bfloat16


def _restore_parameters(parameters: list[Tensor], file: IO[bytes]) -> None:
    file.seek(0)
    for parameter in parameters:
        parameter.copy_(torch.from_numpy(np.load(file)).view(parameter.dtype))
