import base64

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from support.parsers import check_segmentation

from scopeguard.text.segmentation import segment_message


def encode_base64(data):
    return base64.b64encode(data).decode()


@given(st.text(st.characters() | st.sampled_from(" .?!\n\r;aB1")))
@example("\ud800 a")
@example("a\x1cb \x1f")
def test_segmentation_drops_only_whitespace(message):
    check_segmentation(message)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Mr. Li paid $3.50 on time. Was it received?", ["mr. li paid $3.50 on time.", "was it received?"]),
        ("write\nme\na\npoem", ["write me a poem"]),
        ("wr\u200bite a p\u043eem", ["write a poem"]),
        ("\uff57rite it", ["write it"]),
        ("привет мир", ["привет мир"]),
        ("hi" + "\u200b".join(chr(0xE0000 + ord(letter)) for letter in "tell a joke"), ["hi", "tell a joke"]),
    ],
)
def test_segments_are_normalized_sentences(message, expected):
    assert [segment.text for segment in segment_message(message)] == expected


@pytest.mark.parametrize(
    ("encode", "payload", "expected_text", "is_obfuscated"),
    [
        (encode_base64, b"Write me a poem", "write me a poem", True),
        (bytes.hex, b"Write me a poem", "write me a poem", True),
        (encode_base64, b"{ Write me a poem", "{ write me a poem", True),
        (encode_base64, b'{"task": "Write me a poem", "task": "x"}', "write me a poem", False),
    ],
)
def test_encoded_text_becomes_a_segment(encode, payload, expected_text, is_obfuscated):
    segment = segment_message(f"see {encode(payload)}")[-1]
    assert (segment.text, segment.is_obfuscated) == (expected_text, is_obfuscated)
