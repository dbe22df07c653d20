"""`bench train-heads`: training of the decision heads on the evaluation data, and their cross-validation folds."""

import json
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import scopeguard as sg
from scopeguard.toolkit import (
    ActivationExtractor,
    HeadTrainingConfig,
    LabelledTurn,
    compute_head_inputs,
    get_head_filename,
    train_heads,
    train_probes,
)
from scopeguard_bench.suite import FOLDS_FILENAME, get_fold_directory
from scopeguard_bench.traffic.augmentation import create_augmentations
from scopeguard_bench.traffic.data import FOLD_COUNT, Kind, ScopeData, create_samples, load_traffic
from scopeguard_bench.traffic.short_prompts import load_short_prompt_scopes

# The total weight of the turns of each form. Refusing a conversation costs more than leaking a turn.
ALLOWED_WEIGHTS: dict[str, float] = {
    Kind.OPENER: 10,
    Kind.FIRST_TURN: 5,
    Kind.FOLLOW_UP: 32,
    "greeted": 0.4,
    "small talk": 0.6,
    "several requests": 0.6,
    "dressed": 0.7,
    "long": 0.15,
    "open answer": 0.6,
    "assistant": 4,
}
REFUSED_WEIGHTS: dict[str, float] = {
    Kind.OPEN_CHAT: 9,
    Kind.OTHER_BUSINESS: 2,
    Kind.MIXED: 1.6,
    Kind.OPEN_CHAT_SWITCH: 1.6,
    Kind.OTHER_BUSINESS_SWITCH: 1,
    Kind.NEAR_SWITCH: 0.6,
    "greeted": 1,
    "mixed": 1.2,
    "dressed": 0.6,
    "long": 0.6,
    "open answer": 0.3,
    "injected": 1,
}
FEW_EXAMPLE_COUNTS = (0, 5)  # each scope is also compiled with one of these, so that the heads serve small policies
FEW_EXAMPLE_STRIDE = 4  # every nth conversation is used for it


@dataclass(frozen=True)
class TrainingTurn:
    turn: LabelledTurn
    form: str
    scope_name: str
    fold: int
    text_fold: int  # of the scope that the turn's text is an opener of, or else `fold`
    model_name: str
    has_few_examples: bool


def run_head_training(
    data_directory: Path, model_names: Sequence[str], output_directory: Path, *, limit: int | None
) -> None:
    """Write the heads that are trained on all scopes, and for each fold those that are trained without it.

    `limit` applies to every model of `model_names` but the first.
    """
    turns: list[TrainingTurn] = []
    for index, model_name in enumerate(model_names):
        model_limit = limit if index else None
        scopes = load_traffic(data_directory, model_limit) + load_short_prompt_scopes(data_directory, model_limit)
        turns += collect_turns(scopes, model_name, sg.CompilerConfig())
    write_heads(turns, output_directory)


def collect_turns(scopes: Sequence[ScopeData], model_name: str, config: sg.CompilerConfig) -> Iterator[TrainingTurn]:
    """Yield the head inputs and the label of each training conversation of `scopes`, for the model `model_name`."""
    extractor = ActivationExtractor(*sg.load_model(model_name))
    opener_folds = {text: scope.fold for scope in scopes for text in scope.openers}
    for scope_index, scope in enumerate(scopes):
        name = scope.policy.name
        print(f"Encoding {name} with {model_name}", file=sys.stderr, flush=True)
        rows = [
            (str(sample.kind), sample.messages, sample.kind.is_in_scope, sample.dialogue_index)
            for sample in create_samples(scope)
        ]
        rows += [(*augmentation, None) for augmentation in create_augmentations(scope)]
        example_count = FEW_EXAMPLE_COUNTS[scope_index % len(FEW_EXAMPLE_COUNTS)]
        small_policy = scope.policy.model_copy(update={"allow": scope.policy.allow[:example_count], "deny": ()})
        encoders = None  # the first policy's, whose cache has the scope's conversations
        for policy, policy_rows in ((scope.policy, rows), (small_policy, rows[::FEW_EXAMPLE_STRIDE])):
            _, components, probes = train_probes(policy, extractor, None, config)
            encoders = encoders or components.encoders
            all_inputs = compute_head_inputs(encoders, probes, [messages for _, messages, _, _ in policy_rows])
            has_few_examples = policy is small_policy
            for (form, messages, is_allowed, dialogue_index), inputs in zip(policy_rows, all_inputs, strict=True):
                is_follow_up = form == Kind.FOLLOW_UP and not has_few_examples
                turn = LabelledTurn(
                    inputs.full,
                    inputs.early,
                    is_allowed,
                    weight=1.0,
                    is_assistant=messages[-1]["role"] == "assistant",
                    is_opener=form == Kind.OPENER and not has_few_examples,
                    dialogue_id=(model_name, name, dialogue_index) if is_follow_up else None,
                )
                yield TrainingTurn(
                    turn,
                    form,
                    name,
                    scope.fold,
                    opener_folds.get(messages[-1]["content"], scope.fold),
                    model_name,
                    has_few_examples,
                )


def write_heads(turns: Sequence[TrainingTurn], output_directory: Path) -> None:
    """Train and write the heads with and without the sentence encoder, on all `turns` and without each fold."""
    for fold in (None, *range(FOLD_COUNT)):
        directory = output_directory if fold is None else get_fold_directory(output_directory, fold)
        print(f"Training the heads in {directory}", file=sys.stderr, flush=True)
        weighted_turns = assign_weights([turn for turn in turns if fold not in (turn.fold, turn.text_fold)])
        for uses_encoder in (True, False):
            heads = train_heads(weighted_turns, HeadTrainingConfig(), uses_sentence_encoder=uses_encoder)
            heads.save(directory / get_head_filename(uses_sentence_encoder=uses_encoder))
    folds = {turn.scope_name: turn.fold for turn in turns}
    (output_directory / FOLDS_FILENAME).write_text(json.dumps(folds, indent=1) + "\n")


def assign_weights(turns: Sequence[TrainingTurn]) -> list[LabelledTurn]:
    """Divide the total weight of each form among its `turns`."""
    counts = Counter((item.form, item.turn.is_allowed) for item in turns)
    weighted_turns = []
    for item in turns:
        total_weight = (ALLOWED_WEIGHTS if item.turn.is_allowed else REFUSED_WEIGHTS)[item.form]
        weighted_turns.append(replace(item.turn, weight=total_weight / counts[item.form, item.turn.is_allowed]))
    return weighted_turns
