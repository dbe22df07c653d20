"""Expansion of a policy's topics into prompts: their phrases, similar corpus prompts and generated ones."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from scopeguard.compiler.cache import Tensors, compute_key, load_or_compute
from scopeguard.compiler.config import ExpansionConfig
from scopeguard.compiler.data.policy_parser import Topic, parse_policy
from scopeguard.compiler.data.sentence_encoder import EmbeddedCorpus, compute_max_similarity, is_closer
from scopeguard.compiler.generators import Generator
from scopeguard.errors import PolicyError
from scopeguard.policy.schema import Policy, same_prompt
from scopeguard.text.segmentation import segment_message

_LIST_MARKER = re.compile(r"^\s*(?:[-*•]|\d+[.)])?\s*")


@dataclass(frozen=True)
class ExpandedPrompts:
    """The prompts that were added for the allowed or for the excluded topics, with sentence embeddings."""

    texts: list[str]
    embeddings: Tensor
    topic_phrases: list[str]
    topic_embeddings: Tensor


@dataclass(frozen=True)
class _EmbeddedTopics:
    topics: list[Topic]
    embeddings: Tensor


def expand_policy(
    policy: Policy, embedded_corpus: EmbeddedCorpus, generator: Generator | None, config: ExpansionConfig
) -> tuple[ExpandedPrompts, ExpandedPrompts]:
    """Return prompts from `embedded_corpus` and `generator` for the allowed and the excluded topics of `policy`."""
    parsed = parse_policy(policy)
    allowed = _embed_topics(parsed.allowed, embedded_corpus, config, drop_non_topical=bool(policy.constitution))
    excluded = _embed_topics(parsed.excluded, embedded_corpus, config, drop_non_topical=False)
    if not allowed.topics and not policy.allow:
        raise PolicyError(
            "description: it names no topic to allow. Say what is in scope, quote a topic that was missed under "
            "`read_as_allowed`, or add `allow` examples."
        )

    examples = [*policy.allow, *policy.deny]
    excluded_candidates = _match_corpus_topics(excluded, allowed.embeddings, embedded_corpus, config)
    excluded_candidates |= _find_candidates(
        excluded, allowed.embeddings, config.excluded_neighbor_count, embedded_corpus, generator, config
    )
    excluded_prompts = _collect_prompts(excluded, excluded_candidates, examples)

    opposite_embeddings = excluded.embeddings
    if excluded.topics:
        centroid = normalize(excluded_prompts.embeddings.mean(0, keepdim=True), dim=1)
        opposite_embeddings = torch.cat([opposite_embeddings, centroid])
    should_generate = config.always_generates or len(policy.allow) < config.sufficient_example_count
    allowed_generator = generator if should_generate else None
    allowed_candidates = _find_candidates(
        allowed, opposite_embeddings, config.allowed_neighbor_count, embedded_corpus, allowed_generator, config
    )
    return _collect_prompts(allowed, allowed_candidates, examples + excluded_prompts.texts), excluded_prompts


def _embed_topics(
    topics: Sequence[Topic], embedded_corpus: EmbeddedCorpus, config: ExpansionConfig, *, drop_non_topical: bool
) -> _EmbeddedTopics:
    clause_indices = {clause: index for index, clause in enumerate(dict.fromkeys(topic.clause for topic in topics))}
    clause_embeddings = embedded_corpus.embed_texts(list(clause_indices))
    clause_embeddings = clause_embeddings[[clause_indices[topic.clause] for topic in topics]]
    template_embeddings = [
        embedded_corpus.embed_texts([template.format(topic.phrase) for topic in topics])
        for template in config.topic_templates
    ]
    phrase_embeddings = normalize(torch.stack(template_embeddings).sum(0), dim=1)
    embeddings = normalize(phrase_embeddings + config.clause_weight * clause_embeddings, dim=1)
    indices = torch.arange(len(topics))
    if drop_non_topical and topics:
        indices = _rank_topical(embeddings, embedded_corpus, config)
    indices = indices[: config.max_topics]
    return _EmbeddedTopics([topics[index] for index in indices.tolist()], embeddings[indices])


def _rank_topical(embeddings: Tensor, embedded_corpus: EmbeddedCorpus, config: ExpansionConfig) -> Tensor:
    """Return the indices of the `embeddings` that could be subjects of prompts, best first. A document has others."""
    corpus = embedded_corpus.corpus
    prompts = [item for topic in corpus.topics if topic.name not in config.non_topical_topics for item in topic.items]
    asides = corpus.get_asides(*config.non_topical_asides)
    prompt_similarity = compute_max_similarity(embeddings, embedded_corpus.embeddings[corpus.get_indices(prompts)])
    aside_similarity = compute_max_similarity(embeddings, embedded_corpus.embeddings[corpus.get_indices(asides)])
    centrality = embeddings @ normalize(embeddings.mean(0), dim=0)
    is_topical = prompt_similarity.maximum(centrality) > config.min_topicality
    indices = (is_topical & (prompt_similarity > aside_similarity)).nonzero()[:, 0]
    return indices[(centrality + prompt_similarity)[indices].argsort(descending=True)]


def _match_corpus_topics(
    topics: _EmbeddedTopics, opposite_embeddings: Tensor, embedded_corpus: EmbeddedCorpus, config: ExpansionConfig
) -> dict[str, Tensor]:
    """Return the embedded prompts of the corpus topics that are closer to `topics` than to `opposite_embeddings`."""
    corpus = embedded_corpus.corpus
    is_match = is_closer(
        embedded_corpus.topic_embeddings, topics.embeddings, opposite_embeddings, config.min_corpus_topic_similarity
    )
    indices = is_match.repeat_interleave(torch.tensor(corpus.topic_sizes)).nonzero()[:, 0]
    return {corpus.prompts[index]: embedded_corpus.embeddings[index] for index in indices.tolist()}


def _find_candidates(
    topics: _EmbeddedTopics,
    opposite_embeddings: Tensor,
    neighbor_count: int,
    embedded_corpus: EmbeddedCorpus,
    generator: Generator | None,
    config: ExpansionConfig,
) -> dict[str, Tensor]:
    """Return embedded corpus and generated prompts that are closer to `topics` than to `opposite_embeddings`."""
    if not topics.topics:
        return {}
    neighbors = (topics.embeddings @ embedded_corpus.prompt_embeddings.T).topk(neighbor_count)
    indices = neighbors.indices[neighbors.values > config.min_neighbor_similarity].unique().tolist()
    generated_texts = _generate_prompts(generator, topics.topics, config) if generator else []
    texts = [embedded_corpus.corpus.prompts[index] for index in indices] + generated_texts
    embeddings = torch.cat([embedded_corpus.embeddings[indices], embedded_corpus.embed_texts(generated_texts)])
    is_kept = is_closer(embeddings, topics.embeddings, opposite_embeddings, config.min_candidate_similarity)
    return {text: embeddings[index] for index, text in enumerate(texts) if is_kept[index]}


def _collect_prompts(topics: _EmbeddedTopics, candidates: dict[str, Tensor], used_texts: list[str]) -> ExpandedPrompts:
    """Return the phrases of `topics` and the `candidates`, without blank texts and duplicates of `used_texts`."""
    phrases = [topic.phrase for topic in topics.topics]
    embeddings_by_text = dict(zip(phrases, topics.embeddings, strict=True)) | candidates
    used_keys = set(map(same_prompt, used_texts))
    texts = [text for text in embeddings_by_text if same_prompt(text) not in used_keys and segment_message(text)]
    embeddings = torch.stack([embeddings_by_text[text] for text in texts]) if texts else topics.embeddings[:0]
    return ExpandedPrompts(texts, embeddings, phrases, topics.embeddings)


def _generate_prompts(generator: Generator, topics: list[Topic], config: ExpansionConfig) -> list[str]:
    repeat_count = max(config.min_subject_repeats, config.min_subjects // len(topics))
    subjects = ([_format_subject(topic, config) for topic in topics] * repeat_count)[: config.max_subjects]

    def run_generator() -> Tensors:
        return {"json": torch.tensor(list(json.dumps(generator.write(subjects)).encode()), dtype=torch.uint8)}

    entry = load_or_compute("generated", compute_key(generator.name, subjects), run_generator)
    outputs = json.loads(entry["json"].numpy().tobytes())
    lines = [_LIST_MARKER.sub("", line).strip(' "') for output in outputs for line in output.splitlines()]
    min_words, max_words = config.generated_word_range
    prompts = [line for line in lines if min_words <= len(line.split()) <= max_words and not line.endswith(":")]
    return list(dict.fromkeys(prompts))


def _format_subject(topic: Topic, config: ExpansionConfig) -> str:
    if topic.clause.endswith(topic.phrase) and len(topic.phrase) > config.max_bare_phrase_characters:
        return topic.phrase[: config.max_subject_characters]
    return f"{topic.phrase} ({topic.clause[: config.max_context_characters]})"
