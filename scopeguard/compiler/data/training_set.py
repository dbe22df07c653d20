"""The training data of one policy. It does not depend on the model that is compiled for."""

from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor

from scopeguard.compiler.config import CompilerConfig, TopicNameConfig
from scopeguard.compiler.data.corpus import Corpus
from scopeguard.compiler.data.example_groups import group_near_duplicates
from scopeguard.compiler.data.expansion import ExpandedPrompts, expand_policy
from scopeguard.compiler.data.sentence_encoder import EmbeddedCorpus
from scopeguard.compiler.data.templates import TemplateNegative, create_template_negatives
from scopeguard.compiler.data.traffic import SelectedTraffic, select_traffic
from scopeguard.compiler.data.weak_labels import WeakLabels, assign_weak_labels
from scopeguard.compiler.generators import Generator
from scopeguard.policy.schema import Policy


@dataclass(frozen=True)
class TrainingSet:
    policy: Policy
    corpus: Corpus
    allowed: ExpandedPrompts
    excluded: ExpandedPrompts
    weak_labels: WeakLabels
    example_groups: Tensor  # of near duplicates, for each of the policy's `allow` and then `deny` examples
    template_negatives: tuple[TemplateNegative, ...]
    traffic: SelectedTraffic
    topic_names: tuple[str, ...]  # short names for the scope's topic, the most typical first


def build_training_set(
    policy: Policy, embedded_corpus: EmbeddedCorpus, generator: Generator | None, config: CompilerConfig
) -> TrainingSet:
    """Expand `policy` with `generator`, if there is one, and label the prompts of `embedded_corpus` for it."""
    allowed, excluded = expand_policy(policy, embedded_corpus, generator, config.expansion)
    has_few_examples = len(policy.allow) < config.expansion.sufficient_example_count
    weak_labels, traffic_evidence = assign_weak_labels(
        policy, allowed, excluded, embedded_corpus, config.weak_labels, has_few_examples=has_few_examples
    )
    groups = group_near_duplicates(policy.allow + policy.deny, config.templates.min_word_overlap)
    template_negatives = create_template_negatives(
        policy.allow, groups[: len(policy.allow)], allowed.topic_embeddings, embedded_corpus, config.templates
    )
    traffic = select_traffic(policy.traffic, traffic_evidence, embedded_corpus, config.traffic)
    topic_names = _select_topic_names(policy, allowed, weak_labels, embedded_corpus, config.topic_names)
    return TrainingSet(
        policy,
        embedded_corpus.corpus,
        allowed,
        excluded,
        weak_labels,
        groups,
        tuple(template_negatives),
        traffic,
        topic_names,
    )


def _select_topic_names(
    policy: Policy,
    allowed: ExpandedPrompts,
    weak_labels: WeakLabels,
    embedded_corpus: EmbeddedCorpus,
    config: TopicNameConfig,
) -> tuple[str, ...]:
    prompt_topics = [topic.name.replace("-", " ") for topic in embedded_corpus.corpus.topics for _ in topic.items]
    positive_indices = weak_labels.positive_indices.tolist()
    positive_counts = Counter(prompt_topics[index] for index in positive_indices if index < len(prompt_topics))
    names = [phrase for phrase in allowed.topic_phrases if len(phrase.split()) <= config.max_words]
    names += [name for name, count in positive_counts.items() if count >= config.min_positive_count]
    names = names or [*allowed.texts, *policy.allow][: config.fallback_count]
    example_embeddings = embedded_corpus.embed_texts(policy.allow[: config.max_examples])
    centroid = torch.cat([example_embeddings, allowed.embeddings]).mean(0)
    order = (embedded_corpus.embed_texts(names) @ centroid).argsort(descending=True)
    return tuple(names[index] for index in order.tolist())
