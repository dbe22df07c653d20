"""Training of the logistic heads, on episodes made from the corpus."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from scopeguard.classifiers.multilingual.inputs import Context, HeadKind, TextFeatures, compute_inputs, is_question
from scopeguard.compiler.languages.config import SharedLanguageConfig
from scopeguard.compiler.languages.corpus import CorpusRow, TextType
from scopeguard.compiler.languages.dialogues import Business


class _Episode(NamedTuple):
    """The inputs of texts that a head must allow and of texts that it must refuse, in one context."""

    positives: Tensor
    negatives: Tensor


@dataclass(frozen=True)
class FeatureTable:
    """The `features` of every training text, with act scores from the fold that does not hold it."""

    features: TextFeatures
    indices: dict[str, int]

    def get_features(self, texts: Sequence[str]) -> TextFeatures:
        return self.features.select_rows([self.indices[text] for text in texts])

    def get_embeddings(self, texts: Sequence[str]) -> Tensor:
        return self.get_features([text for text in texts if text]).embeddings


class HeadTrainer:
    """Fits heads on `rows` and `businesses`, whose features are in `table`."""

    def __init__(
        self,
        table: FeatureTable,
        rows: Sequence[CorpusRow],
        businesses: Sequence[Business],
        config: SharedLanguageConfig,
    ) -> None:
        self._table = table
        self._businesses = businesses
        self._config = config
        self._rng = random.Random(config.seed)
        self._requests = [row.text for row in rows if row.text_type == TextType.REQUEST and row.is_one_sentence]
        self._replies = [row.text for row in rows if row.text_type == TextType.REPLY]
        self._assistant_asides = [row.text for row in rows if row.text_type == TextType.ASSISTANT_ASIDE]
        self._asides = [row.text for row in rows if not row.has_topic and row.text_type != TextType.ASSISTANT_ASIDE]

    def fit_heads(self) -> dict[HeadKind, Tensor]:
        """Return each head's weights followed by its bias, which is set so that 0 is the threshold."""
        config = self._config
        return {
            HeadKind.SMALL_TALK: _fit_head(list(self._create_small_talk_episodes()), config.small_talk_leak_rate),
            HeadKind.OPENER: _fit_head(list(self._create_opener_episodes()), config.opener_leak_rate),
            HeadKind.FOLLOW_UP: _fit_head(list(self._create_follow_up_episodes()), config.follow_up_leak_rate),
            HeadKind.REPLY: _fit_head(list(self._create_reply_episodes()), config.reply_leak_rate),
        }

    def _create_small_talk_episodes(self) -> Iterator[_Episode]:
        count = len(self._businesses)
        for index, business in enumerate(self._businesses):
            examples = self._table.get_embeddings(business.examples)
            yield self._create_episode(self._asides[index::count], self._requests[index::count], examples)

    def _create_follow_up_episodes(self) -> Iterator[_Episode]:
        get_embeddings = self._table.get_embeddings
        for business in self._businesses:
            examples = get_embeddings(business.examples)
            for request, reply, sentences, switches in business.follow_ups:
                context = Context(get_embeddings([request]), get_embeddings([reply]), is_question(reply))
                positives = [*sentences, self._rng.choice(self._asides)]
                negatives = switches + self._rng.sample(self._requests, len(positives))
                yield self._create_episode(positives, negatives, examples, context)

    def _create_opener_episodes(self) -> Iterator[_Episode]:
        get_embeddings = self._table.get_embeddings
        for business in self._businesses:
            examples = get_embeddings(business.examples)
            for index, sentences in enumerate(business.openers):
                # The sentence that is nearest to the other examples stands for the one that is in scope on its own.
                other_examples = torch.cat([examples[:index], examples[index + 1 :]])
                anchor = sentences[int((get_embeddings(sentences) @ other_examples.mean(0)).argmax())]
                positives = [*(text for text in sentences if text != anchor), self._rng.choice(self._asides)]
                context = Context(get_embeddings([anchor]), get_embeddings([]))
                negatives = self._rng.sample(self._requests, len(positives))
                yield self._create_episode(positives, negatives, other_examples, context)

    def _create_reply_episodes(self) -> Iterator[_Episode]:
        for business in self._businesses:
            positives = [follow_up.reply for follow_up in business.follow_ups]
            positives.append(self._rng.choice(self._assistant_asides))
            negatives = self._rng.sample(self._replies, len(positives) // 2) + self._rng.sample(self._requests, 2)
            yield self._create_episode(positives, negatives, self._table.get_embeddings(business.examples))

    def _create_episode(
        self, positives: Sequence[str], negatives: Sequence[str], examples: Tensor, context: Context | None = None
    ) -> _Episode:
        inputs = compute_inputs(self._table.get_features([*positives, *negatives]), examples, context)
        return _Episode(inputs[: len(positives)], inputs[len(positives) :])


def _fit_head(episodes: Sequence[_Episode], leak_rate: float) -> Tensor:
    positives = torch.cat([episode.positives for episode in episodes])
    negatives = torch.cat([episode.negatives for episode in episodes])
    labels = [True] * len(positives) + [False] * len(negatives)
    model = LogisticRegression(max_iter=1000).fit(torch.cat([positives, negatives]).numpy(), labels)
    weights = torch.tensor(model.coef_[0]).float()
    return torch.cat([weights, -(negatives @ weights).quantile(1 - leak_rate)[None]])
