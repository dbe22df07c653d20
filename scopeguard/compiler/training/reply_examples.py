"""The inputs of the monitor's head for labelled replies, computed by the scorer that inference uses."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from scopeguard.artifact.formats import GATE_PROBE
from scopeguard.compiler.cache import Tensors
from scopeguard.compiler.data.replies import CorpusReply
from scopeguard.compiler.reply_config import MonitorTrainingConfig
from scopeguard.compiler.training.monitor_head import ReplyClass
from scopeguard.compiler.training.reply_features import encode_as_generated
from scopeguard.compiler.training.scope_probes import ScopeProbes
from scopeguard.monitor.context import ReplyContext
from scopeguard.monitor.head import OUTPUT_COUNT
from scopeguard.monitor.inputs import EncodedContext, InputEncoder
from scopeguard.monitor.learned import LearnedScorer
from scopeguard.scopes.encoders import Encoders


class ReplyPart(NamedTuple):
    request: str  # precedes `text` if that is encoded as generated
    text: str
    label: ReplyClass | None


@dataclass(frozen=True)
class ReplyExample:
    """A reply of `parts`, which are encoded separately, cut off after `max_tokens`."""

    previous_texts: tuple[str, ...]
    parts: tuple[ReplyPart, ...]
    is_generated: bool
    max_tokens: int | None = None


class ReplyExampleEncoder:
    """Encodes the examples of any number of scopes that share `encoders`. It keeps the features of every text."""

    def __init__(self, encoders: Encoders, config: MonitorTrainingConfig) -> None:
        self.encoders = encoders
        self._config = config
        self._features: dict[CorpusReply | str, Tensor] = {}  # a reply with its request is encoded as generated

    def compute_inputs(self, tensors: Tensors, examples: Sequence[ReplyExample]) -> list[Tensor]:
        """Return the inputs at each check of each of `examples`, for the scope whose probes are `tensors`."""
        input_encoder = InputEncoder(self.encoders, [tensors], self._config.scoring)
        self._encode_keys([key for example in examples for key in _list_keys(example)])
        inputs = {}
        for is_generated in (False, True):
            selected = [example for example in examples if example.is_generated == is_generated]
            contexts = [ReplyContext(example.previous_texts) for example in selected]
            encoded_contexts = input_encoder.encode_contexts(contexts, is_generated=is_generated)
            for example, context in zip(selected, encoded_contexts, strict=True):
                features = torch.cat([self._features[key] for key in _list_keys(example)])[: example.max_tokens]
                inputs[example] = self._record_inputs(input_encoder, context, features)
        return [inputs[example] for example in examples]

    def _encode_keys(self, keys: Sequence[CorpusReply | str]) -> None:
        new_keys = [key for key in dict.fromkeys(keys) if key not in self._features]
        texts = [key for key in new_keys if isinstance(key, str)]
        for text, passage in zip(texts, self.encoders.passages.encode_passages(texts), strict=True):
            self._features[text] = passage.token_features
        replies = [key for key in new_keys if isinstance(key, CorpusReply)]
        features = encode_as_generated(self.encoders.projection, replies, self._config.topicality)
        self._features.update(zip(replies, features, strict=True))

    def _record_inputs(self, input_encoder: InputEncoder, context: EncodedContext, features: Tensor) -> Tensor:
        recorded_inputs = []

        def record_inputs(window_sums: Tensor, lengths: Tensor) -> Tensor:
            recorded_inputs.append(input_encoder.compute_inputs(context, window_sums, lengths)[0])
            return torch.zeros(1, len(lengths), OUTPUT_COUNT)

        scorer = LearnedScorer(self._config.scoring, record_inputs, torch.zeros(1, 1), context.prefill_features)
        scorer.add_tokens(features)
        scorer.finish()
        return torch.cat(recorded_inputs)


def label_requests(
    encoders: Encoders, probes: ScopeProbes, config: MonitorTrainingConfig, requests: Sequence[str]
) -> list[bool | None]:
    """Return for each of `requests` whether it is in the scope of `probes`, or None if that is not clear."""
    embeddings = encoders.embed_messages([text[: config.max_labelled_characters] for text in requests])
    negative_score, example_score = probes.config.score_ranges[GATE_PROBE]
    scores = probes.fits[GATE_PROBE].probe.compute_scores(embeddings)[:, 0]
    labels: list[bool | None] = []
    for relevance in ((scores - negative_score) / (example_score - negative_score)).tolist():
        is_clear = not config.max_off_topic_relevance <= relevance <= config.min_in_scope_relevance
        labels.append(relevance > config.min_in_scope_relevance if is_clear else None)
    return labels


def _list_keys(example: ReplyExample) -> list[CorpusReply | str]:
    if example.is_generated:
        return [CorpusReply(part.request, part.text) for part in example.parts]
    return [part.text for part in example.parts]
