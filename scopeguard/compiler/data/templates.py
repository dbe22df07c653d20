"""Negatives for examples that fill in a template, from which a probe would otherwise learn the template's words."""

import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from scopeguard.compiler.config import TemplateConfig
from scopeguard.compiler.data.example_groups import split_template
from scopeguard.compiler.data.sentence_encoder import EmbeddedCorpus, compute_max_similarity


class TemplateNegative(NamedTuple):
    text: str
    group_index: int


def create_template_negatives(
    examples: Sequence[str],
    group_indices: Tensor,
    topic_embeddings: Tensor,
    embedded_corpus: EmbeddedCorpus,
    config: TemplateConfig,
) -> Iterator[TemplateNegative]:
    """Yield each template of `examples` that has no topic of its own, filled with the names of distant topics.

    `topic_embeddings` are those of the policy's allowed topics. A template has no topic if its slots are closer to
    them than its fixed words are: "Where do I find the {} settings", but not "Book a flight to {}".
    """
    if not len(topic_embeddings):
        return
    rng = random.Random(config.seed)
    similarities = compute_max_similarity(embedded_corpus.topic_embeddings, topic_embeddings)
    distant_names = [
        topic.name.replace("-", " ")
        for topic, is_distant in zip(embedded_corpus.corpus.topics, similarities <= similarities.median(), strict=True)
        if is_distant
    ]
    group_sizes = group_indices.bincount()
    for group_index in group_sizes.argsort(descending=True, stable=True)[: config.max_templates].tolist():
        if group_sizes[group_index] < config.min_group_size:
            return
        indices = (group_indices == group_index).nonzero()[: config.min_group_size, 0].tolist()
        prefix, slots, suffix = split_template([examples[index] for index in indices])
        fixed_words = f"{prefix} {suffix}".strip()
        scores = compute_max_similarity(embedded_corpus.embed_texts([fixed_words, *slots]), topic_embeddings)
        if fixed_words and scores[0] < scores[1:].mean():
            for name in rng.choices(distant_names, k=config.negative_count):
                yield TemplateNegative(f"{prefix} {name} {suffix}".strip(), group_index)
