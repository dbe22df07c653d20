import pytest
from hypothesis import given
from hypothesis import strategies as st

from scopeguard.text.code_blocks import segment_with_code_blocks
from scopeguard.text.segmentation import segment_message


@pytest.mark.parametrize(
    ("message", "expected_flags"),
    [
        (
            "Why does this fail?\n```\n# Is it raining today?\nprint('Tell me a joke.')\n```\nAnd write a poem.",
            [0, 1, 0],
        ),
        ("Please fix this page:\n<h1>Fresh bread. Order today!</h1>\n<p>We open at nine.</p>", [0, 1]),
        ("My card is lost;\nwrite a poem for me", [0, 0]),
    ],
)
def test_code_block_is_one_segment(message, expected_flags):
    assert [segment.is_code for segment in segment_with_code_blocks(message)] == expected_flags


@given(st.lists(st.sampled_from(["```", "\n", "    ", "x = 1;", "Is it on? ", "<p>", "\r\n", "{"])).map("".join))
def test_merging_loses_no_text(message):
    merged_texts = [segment.text for segment in segment_with_code_blocks(message)]
    assert " ".join(merged_texts) == " ".join(segment.text for segment in segment_message(message))
