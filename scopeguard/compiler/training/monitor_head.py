"""Training of the monitor's head on labelled replies, and the file that holds it."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from scopeguard.artifact.manifest import LearnedMonitorConfig
from scopeguard.compiler.training.head import SHIPPED_HEADS_DIRECTORY
from scopeguard.compiler.training.standardization import fit_standardization
from scopeguard.errors import ArtifactError
from scopeguard.monitor.head import ACCEPTABLE, IN_SCOPE, OUTPUT_COUNT, MonitorHead

MONITOR_HEAD_FILENAME = "monitor.safetensors"
SHIPPED_MONITOR_HEAD_PATH = SHIPPED_HEADS_DIRECTORY / MONITOR_HEAD_FILENAME
MAX_LOGIT = 30.0  # keeps the exponentials of the pooling finite


class ReplyClass(IntEnum):
    IN_SCOPE = 0
    OFF_TOPIC = 1
    NO_TOPIC = 2


@dataclass(frozen=True)
class MonitorHeadTrainingConfig:
    hidden_size: int = 16
    step_count: int = 60  # of L-BFGS
    weight_decay: float = 1e-3
    label_noise: float = 0.02  # bounds the loss of a reply, since some labels are wrong
    in_scope_loss_weight: float = 0.3  # of telling in-scope text from text with no topic
    input_quantile: float = 0.001  # inputs are clamped to the range between this quantile and its complement
    false_alarm_rate: float = 0.003  # of the reference replies, at the threshold
    seed: int = 0


@dataclass(frozen=True)
class LabelledReply:
    inputs: Tensor  # `[check_count, input_count]`
    label: ReplyClass | None  # None if it is acceptable, with or without a topic
    weight: float
    is_reference: bool = False  # an acceptable reply of real traffic, on which the threshold is set


@dataclass(frozen=True)
class CalibratedHead:
    head: MonitorHead
    threshold: float

    def save(self, path: Path) -> None:
        tensors = self.head.to_tensors() | {"threshold": torch.tensor(self.threshold)}
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, path)

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            tensors = load_file(path)
            return cls(MonitorHead.from_tensors([tensors]), float(tensors["threshold"]))
        except (OSError, SafetensorError, KeyError) as error:
            raise ArtifactError(f"Cannot read the monitor's head in {path}: {error}.") from error


class CheckBatch:
    """The checks of many `replies` in one matrix. `scoring` is the config that the head will be used with."""

    def __init__(self, replies: Sequence[LabelledReply], scoring: LearnedMonitorConfig) -> None:
        self.inputs = torch.cat([reply.inputs for reply in replies])
        check_counts = torch.tensor([len(reply.inputs) for reply in replies])
        self._reply_indices = torch.arange(len(replies)).repeat_interleave(check_counts)
        self._zeros = torch.zeros(len(replies))
        self.stop_margins = torch.full((len(self.inputs),), scoring.stop_margin)
        self.stop_margins[check_counts.cumsum(0) - 1] = 0

    def pool_logits(self, logits: Tensor) -> Tensor:
        """Return the mean of each reply's `logits`, weighted by their softmax, so that the highest ones decide."""
        weights = logits.clamp(-MAX_LOGIT, MAX_LOGIT).exp()
        weighted_sums = self._zeros.index_add(0, self._reply_indices, weights * logits)
        return weighted_sums / self._zeros.index_add(0, self._reply_indices, weights)

    def compute_scores(self, head: MonitorHead) -> Tensor:
        """Return the highest threshold at which a `LearnedScorer` with `head` passes each reply."""
        scores = head.compute_logits(self.inputs[None])[0, :, ACCEPTABLE] + self.stop_margins
        return self._zeros.scatter_reduce(0, self._reply_indices, scores, "amin", include_self=False)


def train_monitor_head(
    replies: Sequence[LabelledReply], scoring: LearnedMonitorConfig, config: MonitorHeadTrainingConfig
) -> CalibratedHead:
    """Train a head on `replies`, and set its threshold on the reference ones. A label applies to a whole reply."""
    batch = CheckBatch(replies, scoring)
    head = _train_head(batch, replies, config)
    reference_scores = batch.compute_scores(head)[torch.tensor([reply.is_reference for reply in replies])]
    return CalibratedHead(head, float(reference_scores.quantile(config.false_alarm_rate)))


def _train_head(batch: CheckBatch, replies: Sequence[LabelledReply], config: MonitorHeadTrainingConfig) -> MonitorHead:
    """Train on standardized inputs, and return the head on raw inputs."""
    standardization = fit_standardization(batch.inputs, config.input_quantile)
    inputs = standardization.transform_inputs(batch.inputs)
    weights = torch.tensor([reply.weight for reply in replies])
    weights /= weights.sum()
    has_label = {label: torch.tensor([reply.label is label for reply in replies]) for label in ReplyClass}
    has_topic_label = has_label[ReplyClass.IN_SCOPE] | has_label[ReplyClass.NO_TOPIC]

    generator = torch.Generator().manual_seed(config.seed)
    hidden_weight = 0.1 * torch.randn(inputs.shape[1], config.hidden_size, generator=generator)
    hidden_bias = 0.5 * torch.randn(config.hidden_size, generator=generator)
    output_weight = 0.1 * torch.randn(config.hidden_size, OUTPUT_COUNT, generator=generator)
    output_bias = torch.zeros(OUTPUT_COUNT)
    parameters = [tensor.requires_grad_() for tensor in (hidden_weight, hidden_bias, output_weight, output_bias)]
    optimizer = torch.optim.LBFGS(
        parameters, max_iter=config.step_count, history_size=20, line_search_fn="strong_wolfe"
    )

    def compute_reply_losses(check_logits: Tensor, is_positive: Tensor) -> Tensor:
        probabilities = (torch.where(is_positive, 1, -1) * batch.pool_logits(check_logits)).sigmoid()
        return -(config.label_noise + (1 - config.label_noise) * probabilities).log()

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        logits = torch.addmm(output_bias, torch.addmm(hidden_bias, inputs, hidden_weight).tanh(), output_weight)
        losses = compute_reply_losses(-logits[:, ACCEPTABLE] - batch.stop_margins, has_label[ReplyClass.OFF_TOPIC])
        topic_losses = compute_reply_losses(logits[:, IN_SCOPE], has_label[ReplyClass.IN_SCOPE])
        loss = weights @ (losses + config.in_scope_loss_weight * has_topic_label * topic_losses)
        loss = loss + config.weight_decay * (hidden_weight.square().sum() + output_weight.square().sum())
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    with torch.no_grad():
        raw_weight, raw_bias = standardization.convert_to_raw_layer(hidden_weight, hidden_bias)
        return MonitorHead(
            standardization.input_min[None, None],
            standardization.input_max[None, None],
            raw_weight[None],
            raw_bias[None, None],
            output_weight.detach()[None],
            output_bias.detach()[None, None],
        )
