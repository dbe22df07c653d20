"""The messages that review selects from, and prompts to test a scope with when the user supplies none."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from scopeguard import CompilerConfig, Decision, Guard, Reason, Scope
from scopeguard.authoring.decisions import split_batches
from scopeguard.toolkit import (
    DialogueAct,
    Embeddings,
    UserTurn,
    compute_max_similarity,
    embed_corpus,
    get_deduplication_key,
    load_corpus,
    predict_dialogue_acts,
)

MAX_ANCHOR_EXAMPLES = 200  # per policy
TOPIC_REASONS = (Reason.IN_SCOPE, Reason.OUT_OF_SCOPE, Reason.MIXED)  # the verdicts that examples change
TOPICLESS_ACTS = frozenset({DialogueAct.SOCIAL, DialogueAct.ANAPHORIC, DialogueAct.ANSWER})


@dataclass(frozen=True, eq=False)
class Candidate:
    """A message that can be an example. It occurs `count` times with the verdict `is_allowed`."""

    text: str
    embedding: Embeddings  # shape `[embedding_size]`
    is_allowed: bool
    error_probability: float
    count: int = 1
    is_follow_up: bool = False
    is_mixed: bool = False


def score_candidates(guard: Guard, turns: Sequence[UserTurn], token: str | None) -> list[Candidate]:
    """Return a candidate for each distinct text of `turns` that has a topic without its conversation."""
    occurrences: dict[str, list[Candidate]] = defaultdict(list)
    for batch in split_batches(turns, f"Checking {len(turns):,} messages"):
        decisions = guard.check_batch([turn.messages for turn in batch], token=token)
        pairs = [pair for pair in zip(batch, decisions, strict=True) if pair[1].reason in TOPIC_REASONS]
        texts = [turn.text for turn, _ in pairs]
        embeddings = guard.embed_texts(texts, token=token).numpy()
        dialogue_acts = predict_dialogue_acts(guard, texts, token=token)
        for (turn, decision), embedding, acts in zip(pairs, embeddings, dialogue_acts, strict=True):
            if _is_self_contained(turn, acts):
                occurrences[get_deduplication_key(turn.text)].append(_create_candidate(turn, decision, embedding))
    return [_merge_occurrences(candidates) for candidates in occurrences.values()]


def _is_self_contained(turn: UserTurn, acts: Sequence[DialogueAct]) -> bool:
    """A file of prompts may hold follow-ups without their history, so a first turn can depend on context too."""
    if turn.is_follow_up:
        return DialogueAct.REQUEST in acts
    return not TOPICLESS_ACTS.issuperset(acts)


def _create_candidate(turn: UserTurn, decision: Decision, embedding: Embeddings) -> Candidate:
    in_scope_probability = min(max(decision.score, 0.0), 1.0)
    return Candidate(
        text=turn.text,
        embedding=embedding,
        is_allowed=decision.allowed,
        error_probability=1 - in_scope_probability if decision.allowed else in_scope_probability,
        is_follow_up=turn.is_follow_up,
        is_mixed=decision.reason == Reason.MIXED,
    )


def _merge_occurrences(candidates: list[Candidate]) -> Candidate:
    """Return one of `candidates`, which have the same text, so that the text cannot get two opposite answers."""
    selected = max(candidates, key=lambda candidate: (not candidate.is_follow_up, candidate.error_probability))
    return replace(selected, count=sum(candidate.is_allowed == selected.is_allowed for candidate in candidates))


def find_candidate_turns(scopes: Sequence[Scope], corpus_prompt_count: int = 600) -> list[UserTurn]:
    """Return the examples of `scopes`, and the `corpus_prompt_count` corpus prompts nearest to the allowed ones."""
    examples: list[str] = []
    anchors: list[str] = []
    for scope in scopes:
        examples += [*scope.policy.allow, *scope.policy.deny]
        anchors += [*scope.policy.allow[:MAX_ANCHOR_EXAMPLES], *scope.manifest.expansion.allow]
    corpus = load_corpus()
    embedded_corpus = embed_corpus(corpus, CompilerConfig().sentence_encoder)
    similarities = compute_max_similarity(embedded_corpus.prompt_embeddings, embedded_corpus.embed_texts(anchors))
    nearest_indices = similarities.topk(corpus_prompt_count).indices.tolist()
    nearest_prompts = [corpus.prompts[index] for index in nearest_indices]
    return [UserTurn(text) for text in dict.fromkeys(examples + nearest_prompts)]
