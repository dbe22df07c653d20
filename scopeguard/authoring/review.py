"""Review by cluster: which groups of similar messages to ask about, and in which order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from scopeguard import Guard, GuardedModel, InputError, Policy, get_guard
from scopeguard.authoring.answers import Answer, apply_answer, compute_message_digest
from scopeguard.authoring.candidates import Candidate, score_candidates
from scopeguard.authoring.config import ReviewConfig
from scopeguard.toolkit import (
    Embeddings,
    Indices,
    KeywordIndex,
    UserTurn,
    bisect_cluster,
    find_clusters,
    select_representatives,
)

__all__ = ["Answer", "Cluster", "ReviewConfig", "ReviewSession", "apply_answer", "start_review"]

DEFAULT_CONFIG = ReviewConfig()


@dataclass(frozen=True, eq=False)
class Cluster:
    """Similar messages on which the scope gives the same verdict, `is_allowed`.

    Attributes:
        texts: The distinct messages: `examples`, then the others from the most central.
        examples: The representative messages, which an answer adds to the policy.
        message_count: The number of messages, with repetitions.
        expected_error_count: How many of the verdicts are expected to be wrong.
        is_split: Whether the cluster is a part of one that the operator split.
        indices: The indices of the messages among the session's candidates.
        centroid: The mean of their embeddings.
    """

    is_allowed: bool
    keywords: tuple[str, ...]
    texts: tuple[str, ...] = field(repr=False)
    examples: tuple[str, ...]
    message_count: int
    expected_error_count: float
    is_split: bool
    indices: Indices = field(repr=False)
    centroid: Embeddings = field(repr=False)


@dataclass(frozen=True)
class _State:
    open_clusters: tuple[Cluster, ...]
    answers: tuple[Answer, ...] = ()


class ReviewSession:
    """Clusters `candidates`, and records answers on the clusters. `start_review` creates one for a guard.

    Args:
        candidates: The messages to review.
        embed_texts: Returns embeddings in the space of those of `candidates`.
        past_answers: The answers of earlier runs. A cluster that one of them settles is not selected.
        config: The hyperparameters.
    """

    def __init__(
        self,
        candidates: Sequence[Candidate],
        embed_texts: Callable[[Sequence[str]], Embeddings],
        past_answers: Sequence[Answer] = (),
        config: ReviewConfig = DEFAULT_CONFIG,
    ) -> None:
        self._candidates = candidates
        self._embed_texts = embed_texts
        self._config = config
        self._embeddings = np.array([candidate.embedding for candidate in candidates], dtype=np.float32)
        self._keyword_index = KeywordIndex([candidate.text for candidate in candidates])
        clusters = []
        for is_allowed in (False, True):
            indices = np.flatnonzero([candidate.is_allowed == is_allowed for candidate in candidates])
            clusters += [
                self._create_cluster(indices[part])
                for part in find_clusters(self._embeddings[indices], config.clustering)
            ]
        clusters.sort(key=lambda cluster: cluster.expected_error_count, reverse=True)
        for answer in past_answers:
            clusters = self._remove_settled_clusters(clusters, answer)
        self.message_count = sum(cluster.message_count for cluster in clusters)
        self._states = [_State(tuple(clusters))]

    @property
    def answers(self) -> tuple[Answer, ...]:
        """The answers of this session, in order."""
        return self._states[-1].answers

    @property
    def open_message_count(self) -> int:
        """How many of the `message_count` messages are in clusters that no answer has settled."""
        return sum(cluster.message_count for cluster in self._states[-1].open_clusters)

    def select_clusters(self, count: int | None = None) -> list[Cluster]:
        """Return up to `count` open clusters: the parts of split ones, then by descending `expected_error_count`."""
        return list(self._states[-1].open_clusters[:count])

    def record_answer(self, cluster: Cluster, label: bool | None) -> Answer:
        """Close `cluster` and return its answer. A `label` of True allows it, False denies it, and None skips it."""
        other_clusters = self._get_other_clusters(cluster)
        answer = Answer(
            label=label,
            was_allowed=cluster.is_allowed,
            examples=self._select_policy_examples(cluster, label),
            anchors=() if cluster.is_split else cluster.examples,
            message_digests=tuple(map(compute_message_digest, cluster.texts)),
        )
        open_clusters = self._remove_settled_clusters(other_clusters, answer)
        self._states.append(_State(tuple(open_clusters), (*self.answers, answer)))
        return answer

    def split_cluster(self, cluster: Cluster) -> list[Cluster]:
        """Replace `cluster`, which has at least two distinct messages, with two parts, and return them."""
        other_clusters = self._get_other_clusters(cluster)
        if len(cluster.texts) < 2:
            raise InputError("A cluster with one distinct message cannot be split.")
        halves = bisect_cluster(self._embeddings[cluster.indices])
        parts = [self._create_cluster(cluster.indices[half], is_split=True) for half in halves]
        parts.sort(key=lambda part: part.expected_error_count, reverse=True)
        self._states.append(_State((*parts, *other_clusters), self.answers))
        return parts

    def undo_action(self) -> bool:
        """Revert the last answer or split, and return whether there was one."""
        if len(self._states) == 1:
            return False
        self._states.pop()
        return True

    def get_examples(self, label: bool) -> list[str]:
        """Return the examples of the answers with `label`."""
        return [example for answer in self.answers if answer.label is label for example in answer.examples]

    def _get_other_clusters(self, cluster: Cluster) -> list[Cluster]:
        open_clusters = self._states[-1].open_clusters
        if cluster not in open_clusters:
            raise InputError("`cluster` is already settled or split. Pass a current result of `select_clusters`.")
        return [other_cluster for other_cluster in open_clusters if other_cluster is not cluster]

    def _create_cluster(self, indices: Indices, *, is_split: bool = False) -> Cluster:
        config = self._config
        centroid = self._embeddings[indices].mean(0)
        indices = indices[np.argsort(-(self._embeddings[indices] @ centroid), kind="stable")]
        members = [self._candidates[index] for index in indices]
        examples = self._select_examples(members)
        error_counts = [
            member.count * max(member.error_probability, config.min_error_probability) for member in members
        ]
        return Cluster(
            is_allowed=members[0].is_allowed,
            keywords=self._keyword_index.get_keywords(indices, config.keyword_count),
            texts=tuple(dict.fromkeys([*examples, *(member.text for member in members)])),
            examples=examples,
            message_count=sum(member.count for member in members),
            expected_error_count=sum(error_counts),
            is_split=is_split,
            indices=indices,
            centroid=centroid,
        )

    def _select_examples(self, members: list[Candidate]) -> tuple[str, ...]:
        """Return representatives of `members`. Prefer openers, which need no context, and then short messages."""
        config = self._config
        members = [member for member in members if not member.is_follow_up] or members
        members = [member for member in members if len(member.text) <= config.max_example_characters] or members
        members = members[: config.max_example_candidates]
        indices = select_representatives(np.array([member.embedding for member in members]), config.example_count)
        return tuple(members[index].text for index in indices)

    def _select_policy_examples(self, cluster: Cluster, label: bool | None) -> tuple[str, ...]:
        """A mixed message is not denied: it is already refused, and its part that is in scope would be denied too."""
        if label is None:
            return ()
        members = [self._candidates[index] for index in cluster.indices]
        mixed_texts = {member.text for member in members if member.is_mixed}
        return tuple(example for example in cluster.examples if label or example not in mixed_texts)

    def _remove_settled_clusters(self, clusters: list[Cluster], answer: Answer) -> list[Cluster]:
        """Return `clusters` without those that are similar enough to form one cluster with the anchors of `answer`.

        If `answer` confirmed a verdict, a similar cluster with the opposite verdict stays: it is probably an error.
        """
        if not answer.anchors or not clusters:
            return clusters
        anchor_centroid = self._embed_texts(answer.anchors).mean(0)
        is_confirmation = answer.label is answer.was_allowed
        return [
            cluster
            for cluster in clusters
            if cluster.is_split
            or (is_confirmation and cluster.is_allowed != answer.was_allowed)
            or cluster.centroid @ anchor_centroid < self._config.clustering.min_similarity
        ]


def start_review(
    guard: Guard | GuardedModel,
    policy: Policy,
    messages: Sequence[str | UserTurn],
    *,
    token: str | None = None,
    past_answers: Sequence[Answer] = (),
    config: ReviewConfig = DEFAULT_CONFIG,
) -> ReviewSession:
    """Check `messages`, and return a session over those that can be examples of `policy`.

    Args:
        guard: A guard, or a wrapped model, for the scope that was compiled from `policy`.
        policy: The policy under review. Its own examples are never selected.
        messages: Prompts, or turns with their history.
        token: The policy token, if tokens choose the scopes.
        past_answers: The answers of earlier runs. Their messages are never selected.
        config: The hyperparameters.
    """
    scope_guard = get_guard(guard)
    known_digests = set(map(compute_message_digest, (*policy.allow, *policy.deny)))
    known_digests.update(digest for answer in past_answers for digest in answer.message_digests)
    turns = [UserTurn(message.strip()) if isinstance(message, str) else message for message in messages]
    new_turns = [turn for turn in turns if compute_message_digest(turn.text) not in known_digests]
    candidates = score_candidates(scope_guard, new_turns, token)
    return ReviewSession(
        candidates, lambda texts: scope_guard.embed_texts(texts, token=token).numpy(), past_answers, config
    )
