"""The logits of one scope for the segments of a turn that are in its languages."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import torch
from torch import Tensor

from scopeguard.classifiers.multilingual.inputs import Act, Context, HeadKind, is_question
from scopeguard.classifiers.multilingual.scorer import MultilingualScorer, ScoredTexts
from scopeguard.classifiers.multilingual.turns import RoutedTurn
from scopeguard.decision import PRIORITY_REASONS, Reason
from scopeguard.text.clauses import split_clauses
from scopeguard.text.segmentation import normalize_message

MIN_ACT_SCORE = 0.5  # the act probe's targets are 0 and 1


@dataclass(frozen=True)
class SegmentLogits:
    """Each tensor has a value for each of a turn's `native_indices`. It is -inf for a language that the scope lacks."""

    logits: Tensor
    topic_logits: Tensor
    is_anaphoric: bool
    priority_reason: Reason | None


def score_turns(scorer: MultilingualScorer, turns: Sequence[RoutedTurn]) -> list[SegmentLogits]:
    """Return the logits of `turns`, which all have a segment that is not English, from one batch of the encoder."""
    texts = list(dict.fromkeys(text for turn in turns for text in _list_texts(turn)))
    scored = scorer.score_texts(texts)
    rows = {text: index for index, text in enumerate(texts)}
    return [_score_turn(scorer, turn, scored, rows) for turn in turns]


def _list_texts(turn: RoutedTurn) -> list[str]:
    routed = turn.routed
    texts = [segment.text for segment in routed.segments]
    if turn.turn.role == "user":
        texts += [clause for index in routed.native_indices for clause in split_clauses(texts[index])]
        texts += [normalize_message(previous_turn.text) for previous_turn in turn.turn.previous_turns]
    return texts


def _score_turn(
    scorer: MultilingualScorer, turn: RoutedTurn, scored: ScoredTexts, rows: dict[str, int]
) -> SegmentLogits:
    routed = turn.routed
    segments = scored.select_rows([rows[routed.segments[index].text] for index in routed.native_indices])
    if turn.turn.role == "user":
        logits = _score_request(scorer, turn, segments, scored, rows)
    else:
        logits = scorer.compute_logits(segments, HeadKind.REPLY) + scorer.config.assistant_bonus
    is_lacking = torch.tensor([routed.languages[index] not in scorer.config.codes for index in routed.native_indices])
    return SegmentLogits(
        logits.masked_fill(is_lacking, -torch.inf),
        scorer.compute_topic_logits(segments).masked_fill(is_lacking, -torch.inf),
        is_anaphoric=bool((segments.features.act_scores[:, Act.ANAPHORIC] >= MIN_ACT_SCORE).any()),
        priority_reason=next(compress(PRIORITY_REASONS, (segments.priority_logits >= 0).any(0).tolist()), None),
    )


def _score_request(
    scorer: MultilingualScorer, turn: RoutedTurn, segments: ScoredTexts, scored: ScoredTexts, rows: dict[str, int]
) -> Tensor:
    """Return a logit for each of `segments`: the lowest among its own and those of its clauses."""
    previous_turns = turn.turn.previous_turns
    previous_rows = [(role, rows[normalize_message(text)]) for role, text in previous_turns]
    embeddings = scored.features.embeddings
    previous_user_embeddings = embeddings[[row for role, row in previous_rows if role == "user"]]
    reply_embeddings = embeddings[[row for role, row in previous_rows if role != "user"]]
    follows_question = any(role != "user" and is_question(text) for role, text in previous_turns[-1:])
    has_priority = bool((segments.priority_logits >= 0).any())  # such a request comes with its circumstances

    def compute_logits(candidates: ScoredTexts, siblings: ScoredTexts) -> Tensor:
        # Only siblings that are in scope are context, so that two off-topic sentences cannot support each other.
        in_scope_embeddings = siblings.features.embeddings[scorer.compute_topic_logits(siblings) >= 0]
        is_follow_up = bool(previous_turns) or has_priority
        if not is_follow_up and not len(in_scope_embeddings):
            return scorer.compute_logits(candidates, HeadKind.SMALL_TALK)
        user_embeddings = torch.cat([previous_user_embeddings, in_scope_embeddings])
        context = Context(user_embeddings, reply_embeddings, follows_question)
        return scorer.compute_logits(candidates, HeadKind.FOLLOW_UP if is_follow_up else HeadKind.OPENER, context)

    sibling_rows = [rows[segment.text] for segment in turn.routed.segments]
    logits = compute_logits(segments, scored.select_rows(sibling_rows))
    clause_rows = [[rows[clause] for clause in split_clauses(text)] for text in segments.features.texts]
    all_clause_rows = [row for segment_rows in clause_rows for row in segment_rows]
    if all_clause_rows:
        unsplit_rows = [row for row in sibling_rows if not split_clauses(scored.features.texts[row])]
        siblings = scored.select_rows(unsplit_rows + all_clause_rows)
        clause_logits = compute_logits(scored.select_rows(all_clause_rows), siblings) + scorer.config.clause_bonus
        for index, values in enumerate(clause_logits.split(list(map(len, clause_rows)))):
            logits[index] = torch.cat([logits[index : index + 1], values]).min()
    return logits
