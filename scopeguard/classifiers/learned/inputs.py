"""The inputs of the decision head. All are scores, cosines and counts, so one head serves any model.

Similarities to the nearest examples and negatives are not inputs: the head then learns which scope it is judging, and
does worse on new scopes.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import normalize

from scopeguard.classifiers.learned.config import DialogueAct
from scopeguard.classifiers.learned.encoding import TurnFeatures
from scopeguard.classifiers.learned.scope_scores import SCOPE_SCORE_NAMES
from scopeguard.features.projection import TOPIC

INPUT_NAMES = (
    *(f"clause_{name}" for name in SCOPE_SCORE_NAMES),
    *(f"turn_{name}" for name in SCOPE_SCORE_NAMES),
    "max_probe",
    "max_encoder_probe",
    *(f"act_{act.name.lower()}" for act in DialogueAct),
    "max_act_request",
    *(f"{level}_encoder_act_request" for level in ("clause", "turn")),
    *(f"{level}_min_of_probe_and_encoder_probe" for level in ("clause", "turn")),
    *(f"{space}_similarity_to_{target}" for target in ("others", "history", "reply") for space in ("topic", "encoder")),
    *(f"{level}_{kind}_switch" for level in ("clause", "turn") for kind in ("unrelated", "adjacent")),
    "log_token_count",
    "log_clause_count",
    "boundary_probability",
    "is_question",
    "has_context",
    "follows_question",
    "history_probe",
)


@dataclass(frozen=True)
class ConversationState:
    """A summary of the accepted turns. Each embedding pair has the topic vector first, then the sentence encoder's."""

    history_embeddings: tuple[Tensor, Tensor] | None = None  # a decaying sum over the user's turns
    reply_embeddings: tuple[Tensor, Tensor] | None = None  # of the latest assistant turn
    history_probe: float = 0.0  # the highest probe score of a user's turn
    follows_question: bool = False
    scope_index: int | None = None  # of the scope that the latest turn with a topic is in

    def append_turn(self, features: TurnFeatures, scope_scores: Tensor, decay: float) -> "ConversationState":
        """Return the state after the turn that has `features` and `scope_scores`."""
        topic, sentence = (embeddings[-1].clone() for embeddings in _get_embeddings(features))
        if features.turn.role != "user":
            return replace(self, reply_embeddings=(topic, sentence), follows_question="?" in features.turn.text)
        weight = features.dialogue_act_logits[:, DialogueAct.REQUEST].max().sigmoid()
        old_topic, old_sentence = self.history_embeddings or (0.0, 0.0)
        return replace(
            self,
            history_embeddings=(decay * old_topic + weight * topic, decay * old_sentence + weight * sentence),
            history_probe=max(self.history_probe, float(scope_scores[:, 0].max())),
        )


def compute_inputs(
    features: TurnFeatures, scope_scores: Tensor, score_ranges: Tensor, state: ConversationState
) -> Tensor:
    """Return a row of `INPUT_NAMES` for each clause of the turn that has `features` and `scope_scores`.

    The scores are rescaled by `score_ranges`, so that a typical negative has 0 and a typical example 1 in any scope.
    """
    clause_count = len(features.clauses)
    negative_scores, example_scores = score_ranges
    relative_scores = (scope_scores - negative_scores) / (example_scores - negative_scores)
    clause_embeddings = [embeddings[:-1] for embeddings in _get_embeddings(features)]
    # A clause is compared with the other clauses that are in scope, so off-topic ones cannot vouch for each other.
    weights = scope_scores[:-1, :1].clamp(min=0)
    similarities = [
        (embeddings * normalize((weights * embeddings).sum(0) - weights * embeddings, dim=1, eps=0.1)).sum(1)
        for embeddings in clause_embeddings
    ]
    for targets in (state.history_embeddings, state.reply_embeddings):
        for index, embeddings in enumerate(clause_embeddings):
            similarities.append(embeddings @ normalize(targets[index], dim=0) if targets else torch.zeros(clause_count))
    encoder_request_logits = features.encoder_act_probabilities[:, [DialogueAct.REQUEST]].logit(1e-4)
    min_scores = relative_scores.amin(1, keepdim=True)
    columns = [
        relative_scores[:-1],
        relative_scores[-1],
        relative_scores[:-1].amax(0),
        features.dialogue_act_logits,
        features.dialogue_act_logits[:, DialogueAct.REQUEST].max()[None],
        encoder_request_logits[:-1],
        encoder_request_logits[-1],
        min_scores[:-1],
        min_scores[-1],
        torch.stack(similarities, 1),
        features.context_scores[:-1],
        features.context_scores[-1],
        features.token_counts.log1p()[:, None],
        torch.tensor([math.log(clause_count)]),
        features.boundary_logits.sigmoid()[:, None],
        torch.tensor([[float(clause.text.endswith("?"))] for clause in features.clauses]),
        torch.tensor(
            [bool(features.turn.previous_turns), state.follows_question, state.history_probe / example_scores[0]]
        ),
    ]
    return torch.cat([column.expand(clause_count, -1) for column in columns], 1)


def _get_embeddings(features: TurnFeatures) -> tuple[Tensor, Tensor]:
    return normalize(features.latent_embeddings[:, TOPIC], dim=1), features.sentence_embeddings
