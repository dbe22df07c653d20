"""Conversion of labelled conversations to the inputs that the decision heads are trained on."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from scopeguard.artifact.formats import EARLY_EXIT_PROBE
from scopeguard.classifiers.base import PREVIOUS_TURN_COUNT, PreviousTurn, Turn
from scopeguard.classifiers.learned.encoding import TurnEncoder
from scopeguard.classifiers.learned.inputs import ConversationState, compute_inputs
from scopeguard.classifiers.learned.scope_scores import ScopeScorer
from scopeguard.compiler.training.scope_probes import ScopeProbes
from scopeguard.messages import Messages, parse_messages
from scopeguard.scopes.encoders import Encoders


@dataclass(frozen=True)
class HeadInputs:
    """The inputs for the last turn of a conversation. `early` is None if the turn cannot exit early."""

    full: Tensor  # [clause_count, input_count]
    early: Tensor | None


def compute_head_inputs(encoders: Encoders, probes: ScopeProbes, conversations: Sequence[Messages]) -> list[HeadInputs]:
    """Return the inputs for the last turn of each of `conversations`, as though every earlier turn was allowed."""
    encoder = TurnEncoder(encoders, probes.tensors, probes.config)
    scorer = ScopeScorer(probes.tensors, probes.config)
    score_ranges = scorer.get_score_ranges()
    early_score_ranges = scorer.get_score_ranges(EARLY_EXIT_PROBE)
    turn_lists = [_create_turns(conversation) for conversation in conversations]
    distinct_turns = list(dict.fromkeys(turn for turns in turn_lists for turn in turns))
    features = dict(zip(distinct_turns, encoder.encode_turns(distinct_turns), strict=True))
    early_features = encoder.encode_early([turns[0] for turns in turn_lists if len(turns) == 1], lambda _: False)
    scope_scores = {turn: scorer.compute_scores(turn_features) for turn, turn_features in features.items()}
    states: dict[tuple[Turn, ...], ConversationState] = {(): ConversationState()}
    inputs = []
    for turns in turn_lists:
        for length, turn in enumerate(turns[:-1], 1):
            if turns[:length] not in states:
                state = states[turns[: length - 1]]
                states[turns[:length]] = state.append_turn(
                    features[turn], scope_scores[turn], probes.config.history_decay
                )
        state = states[turns[:-1]]
        early_inputs = None
        if len(turns) == 1 and (early := early_features.get(turns[0])):
            early_inputs = compute_inputs(
                early, scorer.compute_scores(early, EARLY_EXIT_PROBE), early_score_ranges, state
            )
        inputs.append(
            HeadInputs(compute_inputs(features[turns[-1]], scope_scores[turns[-1]], score_ranges, state), early_inputs)
        )
    return inputs


def _create_turns(conversation: Messages) -> tuple[Turn, ...]:
    """Only the last turn gets its previous turns: the state does not depend on the context probe."""
    messages = [message for message in parse_messages(conversation) if not message.is_trusted and message.text.strip()]
    *history, last = messages
    previous_turns = tuple(PreviousTurn(message.role, message.text) for message in history[-PREVIOUS_TURN_COUNT:])
    return (*(Turn(message.role, message.text) for message in history), Turn(last.role, last.text, previous_turns))
