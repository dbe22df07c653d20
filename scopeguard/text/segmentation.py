"""Splitting of a message into sentences and lines."""

from typing import NamedTuple

import regex

from scopeguard.text.encoded_text import find_encoded_text, find_json_strings
from scopeguard.text.normalization import remove_obfuscation

MAX_SHORT_SEGMENT_WORDS = 2

_BREAK = regex.compile(
    r"[\n\r\v\f\x85\u2028\u2029]+"
    r"|(?<=[?!\u3002\uff01\uff1f\u061f])(?=[\s\p{L}])"
    r"|(?<=[.;…][\"')\]]?)(?<!(?:^|[\s(])(?:\p{L}|\p{L}\.\p{L}|[Mm]rs?|Ms|[Dd]r|St|vs)\.)(?<!(?:^|\n)\d\.)(?=\s)"
    r"|(?<=\p{Ll}{2}\.)(?=\p{Lu}\p{Ll}{0,20} \p{L})"
)
_WORD = regex.compile(r"\S+")


class Segment(NamedTuple):
    """The characters from `start` to `end` of a message. `text` is lower case, with single spaces."""

    start: int
    end: int
    text: str
    is_obfuscated: bool = False
    is_code: bool = False  # a whole code block, which is never split


def segment_message(message: str) -> list[Segment]:
    """Return everything readable in `message`: its sentences and lines, then any text that is encoded in it."""
    segments = [Segment(start, end, *_normalize_segment(message[start:end])) for start, end in split_sentences(message)]
    for start, end, decoded_text in find_encoded_text(message):
        # Programs encode JSON routinely (in a JWT, for example), so its strings do not count as obfuscated.
        json_strings = find_json_strings(decoded_text)
        for text in [decoded_text] if json_strings is None else json_strings:
            for sentence_start, sentence_end in split_sentences(text):
                sentence, _ = _normalize_segment(text[sentence_start:sentence_end])
                segments.append(Segment(start, end, sentence, is_obfuscated=json_strings is None))
    return [segment for segment in segments if segment.text]


def normalize_message(message: str) -> str:
    """Return the texts of the segments of `message` as one line."""
    return " ".join(segment.text for segment in segment_message(message))


def split_sentences(text: str) -> list[tuple[int, int]]:
    """Return the spans of the sentences and lines of `text`. Consecutive very short ones are merged."""
    spans: list[tuple[int, int]] = []
    start = 0
    was_short = False
    for end, next_start in [*(match.span() for match in _BREAK.finditer(text)), (len(text), 0)]:
        word_spans = [word.span() for word in _WORD.finditer(text, start, end)]
        if word_spans:
            is_short = len(word_spans) <= MAX_SHORT_SEGMENT_WORDS and text[start:end].isascii()
            span_start = spans.pop()[0] if is_short and was_short else word_spans[0][0]
            spans.append((span_start, word_spans[-1][1]))
            was_short = is_short
        start = next_start
    return spans


def _normalize_segment(text: str) -> tuple[str, bool]:
    text, is_obfuscated = remove_obfuscation(text)
    return " ".join(text.lower().split()), is_obfuscated
