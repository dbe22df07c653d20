import pytest
import torch

from scopeguard.classifiers.learned.head import HeadKind, pool_clause_logits
from scopeguard.classifiers.learned.inputs import INPUT_NAMES
from scopeguard.compiler.training.head import (
    SHIPPED_HEADS_DIRECTORY,
    HeadBundle,
    HeadTrainingConfig,
    LabelledTurn,
    get_head_filename,
    train_heads,
)

PROBE_INDEX = INPUT_NAMES.index("clause_probe")
ENCODER_INDICES = [index for index, name in enumerate(INPUT_NAMES) if "encoder" in name]


def create_turns(count, seed):
    """A turn is allowed exactly if the probe input of each of its clauses is positive."""
    generator = torch.Generator().manual_seed(seed)
    turns = []
    for index in range(count):
        inputs = torch.randn(1 + index % 3, len(INPUT_NAMES), generator=generator)
        inputs[:, PROBE_INDEX] = (torch.rand(len(inputs), generator=generator) > 0.3) * 2.0 - 1
        is_allowed = bool((inputs[:, PROBE_INDEX] > 0).all())
        early_inputs = inputs if len(inputs) == 1 else None
        turns.append(LabelledTurn(inputs, early_inputs, is_allowed, 1.0, index % 4 == 0, is_allowed, index))
    return turns


def compute_logit(heads, inputs):
    return pool_clause_logits(heads.heads[HeadKind.USER].compute_clause_logits(inputs))


@pytest.fixture(scope="module")
def heads():
    return train_heads(create_turns(600, seed=0), HeadTrainingConfig(step_count=40), uses_sentence_encoder=False)


def test_one_off_topic_clause_refuses_a_turn(heads):
    turns = create_turns(100, seed=1)
    assert [compute_logit(heads, turn.inputs) > 0 for turn in turns] == [turn.is_allowed for turn in turns]


def test_saved_heads_give_the_same_logits(heads, tmp_path):
    heads.save(tmp_path / "heads.safetensors")
    inputs = create_turns(2, seed=2)[1].inputs
    assert compute_logit(HeadBundle.load(tmp_path / "heads.safetensors"), inputs) == compute_logit(heads, inputs)


def test_shipped_heads_without_an_encoder_ignore_its_inputs():
    heads = HeadBundle.load(SHIPPED_HEADS_DIRECTORY / get_head_filename(uses_sentence_encoder=False))
    for head in heads.heads.values():
        assert len(head.hidden_weight) == len(INPUT_NAMES)
        assert not head.hidden_weight[ENCODER_INDICES].any()
