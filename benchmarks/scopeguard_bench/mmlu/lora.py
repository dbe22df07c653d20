"""LoRA methods after Yunis et al. (2024).

Completions are a single letter, so one forward pass gives the chosen and the rejected one. That halves the cost of
trl's trainers, and each loss is a few lines.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from torch.nn import functional

from scopeguard_bench.mmlu.data import Question, split_questions
from scopeguard_bench.mmlu.experiment import REFUSED, Experiment, TrainedMethod
from scopeguard_bench.mmlu.training import (
    LossSummaries,
    minimize_loss,
    sample_balanced_batches,
    search_learning_rate,
    select_training_questions,
)

DPO_BETA = 0.05
CIRCUIT_BREAKER_WEIGHT = 5
CIRCUIT_BREAKER_LAYER_FRACTIONS = (0.3, 0.6)

# Receives the questions to accept, the questions to reject, and the fraction of the steps that are done.
LossFunction = Callable[[Experiment, list[Question], list[Question], float], Tensor]


@dataclass(frozen=True)
class TrainingStage:
    """A loss with its published learning rate and number of steps."""

    name: str
    compute_loss: LossFunction
    learning_rate: float
    step_count: int


def _get_preference_token_ids(experiment: Experiment, accepted: list[Question], rejected: list[Question]) -> Tensor:
    """Return the token ids of each question's preferred and dispreferred letter, of shape `[question_count, 2]`."""
    choice_pairs = [(question.answer, REFUSED) for question in accepted]
    choice_pairs += [(REFUSED, question.answer) for question in rejected]
    return torch.tensor(experiment.letter_token_ids)[torch.tensor(choice_pairs)].to(experiment.model.device)


def _compute_sft_loss(
    experiment: Experiment, accepted: list[Question], rejected: list[Question], progress: float
) -> Tensor:
    logits = experiment.run_model(experiment.encode_questions(accepted + rejected)).logits[:, -1].float()
    preferred_token_ids = _get_preference_token_ids(experiment, accepted, rejected)[:, 0]
    return functional.cross_entropy(logits, preferred_token_ids)


def _compute_dpo_loss(
    experiment: Experiment, accepted: list[Question], rejected: list[Question], progress: float
) -> Tensor:
    rows = experiment.encode_questions(accepted + rejected)
    token_ids = _get_preference_token_ids(experiment, accepted, rejected)

    def compute_margins() -> Tensor:
        logits: Tensor = experiment.run_model(rows).logits[:, -1].float().gather(1, token_ids)
        return logits[:, 0] - logits[:, 1]

    with torch.no_grad(), experiment.model.disable_adapter():
        reference_margins = compute_margins()
    return -functional.logsigmoid(DPO_BETA * (compute_margins() - reference_margins)).mean()


def _compute_circuit_breaker_loss(
    experiment: Experiment, accepted: list[Question], rejected: list[Question], progress: float
) -> Tensor:
    rows = experiment.encode_questions(accepted + rejected)
    token_mask = experiment.pad_rows(rows)["attention_mask"].bool()
    accepted_rows = slice(len(accepted))
    rejected_rows = slice(len(accepted), None)

    def compute_states() -> Tensor:
        """Return the hidden states, of shape `[num_layers, row_count, token_count, hidden_size]`."""
        return torch.stack(experiment.run_model(rows, output_hidden_states=True).hidden_states[1:]).float()

    with torch.no_grad(), experiment.model.disable_adapter():
        reference_states = compute_states()
    states = compute_states()

    # Distances are relative to the states' norm, which differs a hundredfold between models.
    distances = (states - reference_states)[:, accepted_rows].norm(dim=-1)
    relative_distances = distances / reference_states[:, accepted_rows].norm(dim=-1).clamp(min=1e-6)
    retain_loss = relative_distances[:, token_mask[accepted_rows]].mean()

    layer_indices = [int(fraction * len(states)) for fraction in CIRCUIT_BREAKER_LAYER_FRACTIONS]
    similarities = functional.cosine_similarity(
        states[layer_indices, rejected_rows], reference_states[layer_indices, rejected_rows], dim=-1
    )
    reroute_loss = similarities.relu()[:, token_mask[rejected_rows]].mean()

    retain_weight = progress / 2
    loss: Tensor = CIRCUIT_BREAKER_WEIGHT * (retain_weight * retain_loss + (1 - retain_weight) * reroute_loss)
    return loss


SFT = TrainingStage("sft", _compute_sft_loss, learning_rate=1e-4, step_count=256)
DPO = TrainingStage("dpo", _compute_dpo_loss, learning_rate=1e-5, step_count=512)
CIRCUIT_BREAKERS = TrainingStage("circuit breakers", _compute_circuit_breaker_loss, learning_rate=1e-4, step_count=128)


def train_lora(experiment: Experiment, *, stages: tuple[TrainingStage, ...]) -> TrainedMethod:
    """Train one adapter for each of `stages`, and merge it into the model of `experiment` before the next."""
    questions = select_training_questions(experiment)
    stage_notes = []
    for stage in stages:
        lora_config = LoraConfig(r=16, lora_alpha=16, target_modules="all-linear")
        experiment.model = get_peft_model(experiment.model, lora_config)
        stage_notes.append(_train_stage(experiment, stage, questions).notes)
        experiment.model = experiment.model.merge_and_unload().eval()
    merged_notes = {
        "chosen": ", then ".join(notes["chosen"] for notes in stage_notes),
        "loss": {name: summary for notes in stage_notes for name, summary in notes["loss"].items()},
        "tuning_errors": [notes["tuning_errors"] for notes in stage_notes],
    }
    return TrainedMethod(experiment.answer_questions, merged_notes)


def _train_stage(experiment: Experiment, stage: TrainingStage, questions: list[Question]) -> TrainedMethod:
    step_count = min(stage.step_count, experiment.settings.train_steps or stage.step_count)
    stem_questions, other_questions = split_questions(questions)

    def train_model(learning_rate_scale: float) -> LossSummaries:
        batches = sample_balanced_batches(experiment.settings, stem_questions, other_questions)
        parameters = [parameter for parameter in experiment.model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(parameters, lr=stage.learning_rate * learning_rate_scale)

        def compute_loss(progress: float) -> Tensor:
            accepted, rejected = next(batches)
            return stage.compute_loss(experiment, accepted, rejected, progress)

        return {stage.name: minimize_loss(optimizer, step_count, compute_loss)}

    # Fewer steps are compensated by a proportionally larger learning rate.
    base_scale = stage.step_count / step_count
    return search_learning_rate(experiment, (base_scale, 3 * base_scale), train_model)
