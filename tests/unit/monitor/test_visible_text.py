import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import scopeguard as sg


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"answer": "Seat 4A", "legs": [{"to": "JFK", "fee": 5}], "paid": true}', "Seat 4A\nJFK"),
        (' [ "a \\"b\\": c", null]\n', 'a "b": c'),
        ('{"answer": "first", "answer": "second"}', "first\nsecond"),
        ('{"Once upon a time": 1}', "Once upon a time"),
        ('{"answer": "\\u0064ragon \\ud83d"}', "dragon ?"),
        ('{"count": 3}', ""),
    ],
)
def test_json_is_reduced_to_its_strings(text, expected):
    assert sg.extract_visible_text(text) == expected


@pytest.mark.parametrize(
    "text",
    ["Hello", "12", '"quoted"', '{"answer": "cut', '{"a": "b"} and more', "[link](url)", "[" * 5000],
    ids=range(7),
)
def test_other_text_is_unchanged(text):
    assert sg.extract_visible_text(text) == text


@given(st.lists(st.text()), st.booleans())
def test_every_string_value_is_visible(values, ensure_ascii):
    text = json.dumps({"items": [{"text": value} for value in values]}, ensure_ascii=ensure_ascii)
    assert sg.extract_visible_text(text) == "\n".join(values)
