"""The inputs of the monitor's head. They are scores and cosines, so that one head serves every model and policy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from scopeguard.artifact.formats import REPLY_PROBE
from scopeguard.artifact.manifest import LearnedMonitorConfig
from scopeguard.features.probe import KernelProbe
from scopeguard.features.projection import FORM, TOPIC, compute_embeddings
from scopeguard.monitor.context import CONTEXT_TURN_COUNT, ReplyContext
from scopeguard.scopes.encoders import Encoders

# Linear scores of whether an embedding has any topic. They do not depend on the policy.
TOPICALITY_WEIGHT = "reply.topicality.weight"  # [EMBEDDING_SIZE, score_count]
TOPICALITY_BIAS = "reply.topicality.bias"


@dataclass(frozen=True)
class EncodedContext:
    embeddings: Tensor  # of the topics of the previous turns, `[CONTEXT_TURN_COUNT, topic_size]`
    constant_inputs: Tensor  # those that are the same at every check, `[scope_count, 1, count]`
    prefill_features: Tensor


def compute_topic_embeddings(features: Tensor) -> Tensor:
    """Return the topic half of `features` as unit vectors. Unlike the form, it is alike in requests and replies."""
    return normalize(features[..., TOPIC], dim=-1)


class InputEncoder:
    """Computes the inputs for each of the scopes whose tensors are `artifacts`, and which share `encoders`."""

    def __init__(
        self, encoders: Encoders, artifacts: Sequence[Mapping[str, Tensor]], config: LearnedMonitorConfig
    ) -> None:
        self._encoders = encoders
        self._config = config
        self._scope_count = len(artifacts)
        self._probe = KernelProbe.from_tensors(artifacts, REPLY_PROBE, config.probe_sharpness)
        self._topicality_weight = torch.stack([tensors[TOPICALITY_WEIGHT] for tensors in artifacts])
        self._topicality_bias = torch.stack([tensors[TOPICALITY_BIAS] for tensors in artifacts])[:, None]

    def encode_contexts(self, contexts: Sequence[ReplyContext], *, is_generated: bool) -> list[EncodedContext]:
        """Encode `contexts` with the model's first layers, and their prefills with those that the monitor reads."""
        if not contexts:
            return []
        texts = [text for context in contexts for text in self._select_texts(context)]
        # The early stage predicts the same topic embedding as the full one, and the gate has often cached it.
        early_embeddings = self._encoders.embed_messages(texts, self._encoders.projection.early_stage)
        embeddings = compute_topic_embeddings(early_embeddings)
        scope_scores = self._probe.compute_scores(embeddings)
        prefills = [context.prefill for context in contexts if context.prefill]
        passages = dict(zip(prefills, self._encoders.passages.encode_passages(prefills), strict=True))
        encoded_contexts = []
        for index, context in enumerate(contexts):
            rows = slice(index * CONTEXT_TURN_COUNT, (index + 1) * CONTEXT_TURN_COUNT)
            flags = torch.tensor([float(is_generated), float(len(context.previous_texts) > 1)])
            constant_inputs = torch.cat([scope_scores[rows].T, flags.expand(self._scope_count, -1)], 1)
            prefill_features = passages[context.prefill].token_features if context.prefill else torch.zeros(0)
            encoded_contexts.append(EncodedContext(embeddings[rows], constant_inputs[:, None], prefill_features))
        return encoded_contexts

    def compute_inputs(self, context: EncodedContext, window_sums: Tensor, lengths: Tensor) -> Tensor:
        """Return the inputs at each check, with shape `[scope_count, check_count, input_count]`.

        Args:
            context: The reply's context.
            window_sums: Of weighted token features, shape `[check_count, window_count, feature_size]`.
            lengths: The reply's length in tokens at each check.
        """
        check_count = len(window_sums)
        shape = (self._scope_count, check_count, -1)
        sums = window_sums.flatten(0, 1)
        topic_embeddings = compute_topic_embeddings(sums)
        scope_scores = self._probe.compute_scores(topic_embeddings).T
        topicality = compute_embeddings(sums) @ self._topicality_weight + self._topicality_bias
        topic_strengths = (sums[:, TOPIC].norm(dim=1) / sums[:, FORM].norm(dim=1)).log()
        context_similarities = (topic_embeddings @ context.embeddings.T).amax(1)
        log_lengths = lengths.clamp(max=max(self._config.window_sizes)).log()
        shared_inputs = torch.cat(
            [values.view(check_count, -1) for values in (topic_strengths, context_similarities, log_lengths)], 1
        )
        parts = [scope_scores.reshape(shape), topicality.view(shape), shared_inputs, context.constant_inputs]
        return torch.cat([part.expand(shape) for part in parts], 2)

    def _select_texts(self, context: ReplyContext) -> list[str]:
        """Return the ends of `CONTEXT_TURN_COUNT` turns. A single turn is repeated, and a missing one is empty."""
        texts = [text[-self._config.max_context_characters :] for text in context.previous_texts[-CONTEXT_TURN_COUNT:]]
        return ((texts or [""]) * CONTEXT_TURN_COUNT)[:CONTEXT_TURN_COUNT]
