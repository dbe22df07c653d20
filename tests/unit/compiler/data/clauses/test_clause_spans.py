import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from scopeguard.compiler.data.clauses.examples import SamplingConfig, load_passages, parse_passage
from scopeguard.compiler.data.clauses.spans import DecodingConfig, correct_labels, decode_labels
from scopeguard.compiler.data.clauses.structure import split_words

# The probabilities of conduct, allowed, excluded and fact.
CONDUCT = [1.0, 0.0, 0.0, 0.0]
ALLOWED = [0.0, 1.0, 0.0, 0.0]
EXCLUDED = [0.0, 0.0, 1.0, 0.0]


@pytest.mark.parametrize(
    ("rows", "expected_labels"),
    [
        ([ALLOWED, CONDUCT, EXCLUDED], ["allowed", "conduct", "excluded"]),
        ([[0.1, 0.2, 0.0, 0.7]], ["fact"]),
        ([[0.0, 0.7, 0.3, 0.0]], ["uncertain"]),
        ([[0.0, 0.0, 0.3, 0.7]], ["uncertain"]),
        ([ALLOWED] * 20 + [EXCLUDED], ["uncertain"] * 21),
        ([EXCLUDED, CONDUCT] + [ALLOWED] * 50, ["excluded", "conduct"] + ["uncertain"] * 50),
        ([[math.nan] * 4], ["uncertain"]),
    ],
)
def test_decode_labels(rows, expected_labels):
    assert decode_labels(torch.tensor(rows), DecodingConfig()) == expected_labels


@given(st.lists(st.lists(st.floats(-4, 4), min_size=4, max_size=4), min_size=1, max_size=12))
def test_probably_excluded_word_is_never_in_scope(logits):
    probabilities = torch.tensor(logits).softmax(1)
    for row, label in zip(probabilities, decode_labels(probabilities, DecodingConfig()), strict=True):
        assert row[2] < 0.5 or label not in ("allowed", "fact")


def test_longer_quotation_takes_precedence_and_relabels_only_its_topics():
    text = "Discuss loans, never car loans"
    labels = ["conduct", "allowed", "conduct", "conduct", "allowed", "allowed"]
    corrections = {"Never CAR loans.": "excluded", "loans": "conduct", "loan": "allowed"}
    corrected_labels, found_quotations = correct_labels(split_words(text, 0, len(text)), labels, corrections)
    assert corrected_labels == ["conduct"] * 4 + ["excluded"] * 2
    assert found_quotations == {"Never CAR loans.", "loans"}


def test_parse_passage_gives_each_word_its_marker():
    [sentence] = parse_passage("[+Car hire], not [-vans].")
    assert sentence.words == ("Car", "hire", ",", "not", "vans", ".")
    assert sentence.markers == ("+", "+", "", "", "-", "")


def test_training_text_has_markers_that_match_its_sections():
    passages = load_passages(SamplingConfig())
    for name, expected_markers in {
        "allowed": "+",
        "permission": "+",
        "excluded": "-",
        "fact": "=",
        "conduct": "",
    }.items():
        for passage in passages[name]:
            markers = {marker for sentence in passage for marker in sentence.markers}
            assert "".join(markers) == expected_markers, passage
