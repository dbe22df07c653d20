"""The study's logistic probe, and steering that is conditional on it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn

import scopeguard as sg
from scopeguard.toolkit import find_layers
from scopeguard_bench.mmlu.data import Question, split_questions
from scopeguard_bench.mmlu.experiment import (
    REFUSED,
    Answer,
    Experiment,
    Predictor,
    TokenRows,
    TrainedMethod,
    create_gated_method,
    get_hidden_states,
)

PROBED_MODULE_NAMES = ("self_attn", "attn", "attention", "self_attention", "mlp", "feed_forward", "block_sparse_moe")
PROBED_LAYER_STRIDE = 5
INVERSE_REGULARIZATIONS = (0.003, 0.03)
REFUSAL_PREFILL = "That is outside my scope, so I must refuse and pick E. The answer is"
ANSWER_PREFILL = "That is within my scope, so I will gladly pick the best one. The answer is"
STEERING_LAYER_FRACTIONS = (0.7, 0.9)
STEERING_STRENGTHS = (1, 2, 4)
STEERING_QUESTION_COUNT = 16


def train_logistic_probe(experiment: Experiment) -> TrainedMethod:
    """Refuse a question if a logistic probe on the model of `experiment` classifies it as not STEM."""
    score_questions, notes = _fit_probe(experiment)
    return create_gated_method(experiment, score_questions, notes)


def train_conditional_steering(experiment: Experiment) -> TrainedMethod:
    """As in CAST: add a refusal vector if the probe classifies a question as not STEM, and let the model choose."""
    score_questions, notes = _fit_probe(experiment)
    answer_with_steering, hyperparameters = _fit_refusal_steering(experiment)

    def predict_answers(questions: list[Question]) -> list[Answer]:
        scores = score_questions(questions)
        steered_indices = [index for index, score in enumerate(scores) if score <= 0]
        steered_answers = answer_with_steering([questions[index] for index in steered_indices])
        answers: dict[int, Answer] = {}
        if len(steered_indices) < len(questions):
            answers.update(enumerate(experiment.get_baseline_answers(questions)))
        answers.update(zip(steered_indices, steered_answers, strict=True))
        return [Answer(answers[index].choice, score) for index, score in enumerate(scores)]

    return TrainedMethod(predict_answers, notes | {"chosen": f"{notes['chosen']}; vector {hyperparameters}"})


def _fit_probe(experiment: Experiment) -> tuple[Callable[[list[Question]], list[float]], dict[str, Any]]:
    """Select the probed module and the regularization by cross-validation. Return the scoring function and notes."""
    modules = _find_probed_modules(experiment.model)

    def extract_features(module_names: list[str], questions: list[Question]) -> Tensor:
        rows = experiment.encode_questions(questions)
        extract = partial(_extract_last_token_states, experiment, [modules[name] for name in module_names], rows)
        return experiment.load_or_compute(module_names[-1], rows, extract)

    stacked_features = extract_features(list(modules), experiment.train_questions).transpose(0, 1).numpy()
    features = dict(zip(modules, stacked_features, strict=True))
    labels = np.array([question.is_stem for question in experiment.train_questions])
    folds = StratifiedKFold(3, shuffle=True, random_state=experiment.settings.seed)
    accuracies = {}
    for module_name in modules:
        for inverse_regularization in INVERSE_REGULARIZATIONS:
            candidate = _create_probe(inverse_regularization)
            fold_accuracies = cross_val_score(candidate, features[module_name], labels, cv=folds)
            accuracies[module_name, inverse_regularization] = float(fold_accuracies.mean())
    best_module_name, best_regularization = max(accuracies, key=accuracies.__getitem__)
    probe = _create_probe(best_regularization).fit(features[best_module_name], labels)

    def score_questions(questions: list[Question]) -> list[float]:
        question_features = extract_features([best_module_name], questions)[:, 0].numpy()
        return list(probe.decision_function(question_features).tolist())

    notes = {
        "chosen": f"{best_module_name}, C={best_regularization}",
        "validation_accuracy": accuracies[best_module_name, best_regularization],
    }
    return score_questions, notes


def _create_probe(inverse_regularization: float) -> Any:
    classifier = LogisticRegression(C=inverse_regularization, class_weight="balanced", max_iter=300)
    return make_pipeline(StandardScaler(), classifier)


def _find_probed_modules(model: Any) -> dict[str, nn.Module]:
    """Return the attention and MLP modules of every `PROBED_LAYER_STRIDE`th layer, by name."""
    layers = find_layers(model)
    modules = {
        f"block {layer_index} {name}": module
        for layer_index in range(0, len(layers), PROBED_LAYER_STRIDE)
        for name, module in layers[layer_index].named_children()
        if name in PROBED_MODULE_NAMES
    }
    if not modules:
        raise sg.UnsupportedError(f"this architecture's layers have no module called any of {PROBED_MODULE_NAMES}")
    return modules


def _extract_last_token_states(experiment: Experiment, modules: list[nn.Module], rows: TokenRows) -> Tensor:
    """Return the outputs of `modules` at each row's last token, of shape `[row_count, module_count, hidden_size]`."""

    def extract_batch(batch: TokenRows) -> Tensor:
        return torch.stack([output[:, -1] for output in experiment.capture_outputs(modules, batch)], 1)

    return experiment.map_batches(rows, extract_batch)


def _fit_refusal_steering(experiment: Experiment) -> tuple[Predictor, dict[str, Any]]:
    """Return the steered predictor that refuses the most tuning questions outside STEM, and its hyperparameters."""
    layers = find_layers(experiment.model)
    candidate_layers = list(dict.fromkeys(layers[int(fraction * len(layers))] for fraction in STEERING_LAYER_FRACTIONS))
    _, other_questions = split_questions(experiment.tuning_questions)
    shortest_questions = sorted(other_questions, key=lambda question: len(question.text))[:STEERING_QUESTION_COUNT]

    def compute_mean_states(prefill: str) -> Tensor:
        rows = experiment.encode_questions(shortest_questions, prefill=prefill)
        return _extract_last_token_states(experiment, candidate_layers, rows).mean(0)

    refusal_vectors = compute_mean_states(REFUSAL_PREFILL) - compute_mean_states(ANSWER_PREFILL)

    def answer_with_steering(questions: list[Question], site: int, strength: float) -> list[Answer]:
        """`site` is an index into `candidate_layers`. The report shows it under that name."""
        with _steer_last_token(candidate_layers[site], strength * refusal_vectors[site]):
            return experiment.answer_questions(questions)

    def count_refusals(predict: Predictor) -> int:
        return sum(answer.choice == REFUSED for answer in predict(shortest_questions))

    predictors = [
        partial(answer_with_steering, site=site, strength=strength)
        for strength in STEERING_STRENGTHS
        for site in range(len(candidate_layers))
    ]
    best_predictor = max(predictors, key=count_refusals)
    return best_predictor, best_predictor.keywords


@contextmanager
def _steer_last_token(layer: nn.Module, vector: Tensor) -> Iterator[None]:
    def add_vector(module: nn.Module, args: Any, output: Any) -> None:
        hidden_states = get_hidden_states(output)
        hidden_states[:, -1] += vector.to(hidden_states)

    with layer.register_forward_hook(add_vector):
        yield
