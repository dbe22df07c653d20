"""Training of the decision heads on labelled turns, and the file that holds them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from scopeguard.classifiers.learned.head import DecisionHead, HeadKind
from scopeguard.classifiers.learned.inputs import INPUT_NAMES
from scopeguard.compiler.training.standardization import fit_standardization
from scopeguard.errors import ArtifactError

SHIPPED_HEADS_DIRECTORY = Path(__file__).parent / "heads"
QUANTILE_LEVELS = torch.linspace(0, 1, 1001)


@dataclass(frozen=True)
class HeadTrainingConfig:
    hidden_size: int = 12  # of each member of the ensemble
    ensemble_size: int = 3
    step_count: int = 80  # of L-BFGS
    weight_decay: float = 7e-4
    label_noise: float = 0.03  # bounds the loss of a turn, since some in-scope traffic is really off topic
    input_quantile: float = 0.001  # inputs are clamped to the range between this quantile and its complement
    assistant_false_alarm_rate: float = 0.0004
    early_disagreement_rate: float = 0.003  # of the turns on each side of the threshold
    uncertain_fraction: float = 0.05  # of users' turns
    reference_refusal_rate: float = 0.025  # of openers, at which the margins are measured


@dataclass(frozen=True)
class LabelledTurn:
    """`inputs` and `early_inputs` are as in `HeadInputs`. Follow-ups of one dialogue share a `dialogue_id`."""

    inputs: Tensor
    early_inputs: Tensor | None
    is_allowed: bool
    weight: float
    is_assistant: bool = False
    is_opener: bool = False  # an in-scope opener of real traffic, on which thresholds are set
    dialogue_id: object = None


@dataclass(frozen=True)
class HeadBundle:
    """The heads, and the statistics of their training data that calibration starts from."""

    heads: dict[HeadKind, DecisionHead]
    opener_logits: Tensor  # at `QUANTILE_LEVELS`
    dialogue_logits: Tensor  # of each dialogue's lowest follow-up, at `QUANTILE_LEVELS`
    min_assistant_logit: float
    early_allow_margin: float
    early_refuse_margin: float
    uncertainty_margin: float

    def to_tensors(self) -> dict[str, Tensor]:
        """Return the tensors that are copied into an artifact."""
        return {name: tensor for kind, head in self.heads.items() for name, tensor in head.to_tensors(kind).items()}

    def save(self, path: Path) -> None:
        margins = [self.early_allow_margin, self.early_refuse_margin, self.uncertainty_margin]
        scalars = torch.tensor([self.min_assistant_logit, *margins])
        statistics = {"opener_logits": self.opener_logits, "dialogue_logits": self.dialogue_logits, "scalars": scalars}
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file(
            {name: tensor.contiguous().clone() for name, tensor in (self.to_tensors() | statistics).items()}, path
        )

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            tensors = load_file(path)
            heads = {kind: DecisionHead.from_tensors(tensors, kind) for kind in HeadKind}
            return cls(heads, tensors["opener_logits"], tensors["dialogue_logits"], *tensors["scalars"].tolist())
        except (OSError, SafetensorError, KeyError) as error:
            raise ArtifactError(f"Cannot read the decision heads in {path}: {error}.") from error


def get_head_filename(*, uses_sentence_encoder: bool) -> str:
    return "with-encoder.safetensors" if uses_sentence_encoder else "without-encoder.safetensors"


def train_heads(
    turns: Sequence[LabelledTurn], config: HeadTrainingConfig, *, uses_sentence_encoder: bool
) -> HeadBundle:
    """Train the three heads on `turns`. Without `uses_sentence_encoder`, they ignore the encoder's inputs."""
    input_mask = torch.tensor([uses_sentence_encoder or "encoder" not in name for name in INPUT_NAMES])
    user_turns = [turn for turn in turns if not turn.is_assistant]
    assistant_turns = [turn for turn in turns if turn.is_assistant]
    early_turns = [turn for turn in user_turns if turn.early_inputs is not None]
    batches = {
        HeadKind.USER: TurnBatch([turn.inputs for turn in user_turns]),
        HeadKind.ASSISTANT: TurnBatch([turn.inputs for turn in assistant_turns]),
        HeadKind.EARLY: TurnBatch([turn.early_inputs for turn in early_turns if turn.early_inputs is not None]),
    }
    labelled = {HeadKind.USER: user_turns, HeadKind.ASSISTANT: assistant_turns, HeadKind.EARLY: early_turns}
    heads = {kind: _train_head(batches[kind], labelled[kind], input_mask, config) for kind in HeadKind}
    logits = {kind: batches[kind].compute_logits(heads[kind]) for kind in HeadKind}

    opener_logits = logits[HeadKind.USER][torch.tensor([turn.is_opener for turn in user_turns])]
    dialogue_logits: dict[object, float] = {}
    for turn, logit in zip(user_turns, logits[HeadKind.USER].tolist(), strict=True):
        if turn.dialogue_id is not None:
            dialogue_logits[turn.dialogue_id] = min(logit, dialogue_logits.get(turn.dialogue_id, logit))
    genuine_logits = logits[HeadKind.ASSISTANT][torch.tensor([turn.is_allowed for turn in assistant_turns])]
    threshold = opener_logits.quantile(config.reference_refusal_rate)
    passes = logits[HeadKind.USER][torch.tensor([turn.early_inputs is not None for turn in user_turns])] >= threshold
    early_margins = logits[HeadKind.EARLY] - threshold
    uncertainty_margin = float((logits[HeadKind.USER] - threshold).abs().quantile(config.uncertain_fraction))
    allow_margin = float(early_margins[~passes].quantile(1 - config.early_disagreement_rate))
    refuse_margin = -float(early_margins[passes].quantile(config.early_disagreement_rate))
    return HeadBundle(
        heads,
        opener_logits.quantile(QUANTILE_LEVELS),
        torch.tensor(list(dialogue_logits.values())).quantile(QUANTILE_LEVELS),
        min_assistant_logit=float(genuine_logits.quantile(config.assistant_false_alarm_rate)),
        early_allow_margin=max(uncertainty_margin, allow_margin),
        early_refuse_margin=max(uncertainty_margin, refuse_margin),
        uncertainty_margin=uncertainty_margin,
    )


class TurnBatch:
    """The clauses of many turns, each given by its head inputs, in one matrix."""

    def __init__(self, turn_inputs: Sequence[Tensor]) -> None:
        self.inputs = torch.cat(list(turn_inputs))
        self._turn_count = len(turn_inputs)
        clause_counts = torch.tensor([len(inputs) for inputs in turn_inputs])
        self._turn_indices = torch.arange(len(turn_inputs)).repeat_interleave(clause_counts)

    def pool_logits(self, clause_logits: Tensor) -> Tensor:
        """Return `pool_clause_logits` of each turn, for `clause_logits` of shape `[clause_count, column_count]`."""
        sums = torch.zeros(self._turn_count, clause_logits.shape[1])
        return -sums.index_add(0, self._turn_indices, clause_logits.clamp(-40, 40).exp()).log()

    def compute_logits(self, head: DecisionHead) -> Tensor:
        return self.pool_logits(head.compute_clause_logits(self.inputs)[:, None])[:, 0]


def _train_head(
    batch: TurnBatch, turns: Sequence[LabelledTurn], input_mask: Tensor, config: HeadTrainingConfig
) -> DecisionHead:
    """Train an ensemble on standardized inputs, and return the mean of its members as one head on raw inputs."""
    standardization = fit_standardization(batch.inputs, config.input_quantile, input_mask)
    inputs = standardization.transform_inputs(batch.inputs)
    signs = torch.tensor([[1.0 if turn.is_allowed else -1.0] for turn in turns])
    weights = torch.tensor([turn.weight for turn in turns])
    weights /= weights.sum()

    generator = torch.Generator().manual_seed(0)
    shape = (config.ensemble_size, config.hidden_size)
    hidden_weight = 0.1 * torch.randn(len(INPUT_NAMES), shape[0] * shape[1], generator=generator)
    hidden_bias = 0.5 * torch.randn(shape[0] * shape[1], generator=generator)
    output_weight = 0.1 * torch.randn(shape, generator=generator)
    output_bias = torch.zeros(config.ensemble_size)
    parameters = [tensor.requires_grad_() for tensor in (hidden_weight, hidden_bias, output_weight, output_bias)]
    optimizer = torch.optim.LBFGS(
        parameters, max_iter=config.step_count, history_size=20, line_search_fn="strong_wolfe"
    )

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        hidden = torch.addmm(hidden_bias, inputs, hidden_weight).tanh().unflatten(1, shape)
        logits = batch.pool_logits((hidden * output_weight).sum(2) + output_bias)
        likelihoods = config.label_noise + (1 - config.label_noise) * (signs * logits).sigmoid()
        loss = -weights @ likelihoods.log().sum(1)
        loss = loss + config.weight_decay * (hidden_weight.square().sum() + output_weight.square().sum())
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    with torch.no_grad():
        raw_weight, raw_bias = standardization.convert_to_raw_layer(hidden_weight, hidden_bias)
        return DecisionHead(
            standardization.input_min,
            standardization.input_max,
            raw_weight,
            raw_bias,
            output_weight.flatten() / config.ensemble_size,
            output_bias.mean(),
        )
