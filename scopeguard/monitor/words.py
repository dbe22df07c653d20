"""Splitting of a growing text into words, whose tokens do not depend on the text that follows."""

from collections.abc import Iterator
from typing import NamedTuple

import regex

from scopeguard.messages import replace_surrogates
from scopeguard.models.activations import ActivationExtractor
from scopeguard.text.encoded_text import find_encoded_text
from scopeguard.text.normalization import remove_obfuscation

# No token and no encoded run spans a space after a word, or the punctuation after a clause in Chinese or Japanese.
_WORD_END = regex.compile(r"(?<=\S)(?= )|(?<=[^\P{L}\x00-\x7f])(?=[\u3001\u3002\uff01\uff0c\uff1f])")
_ANCHOR = "a"  # precedes a word, since some tokenizers add a space to the start of their input


class Word(NamedTuple):
    """The characters of a text from the end of the previous word to the offset `end`."""

    end: int
    token_ids: list[int]
    normalized_length: int
    has_encoded_text: bool


def iterate_words(extractor: ActivationExtractor, text: str, start: int, search_start: int) -> Iterator[Word]:
    """Yield the complete words of `text` from the offset `start`, tokenized as the whole `text` would be.

    No word ends between `start` and `search_start`.
    """
    for match in _WORD_END.finditer(text, max(start + 1, search_start)):
        word_text = replace_surrogates(text[start : match.end()])
        normalized_text, _ = remove_obfuscation(word_text)
        if start == 0:
            token_ids = extractor.tokenize([normalized_text])[0].ids
        else:
            anchor_length = len(extractor.tokenize([""], _ANCHOR)[0])
            token_ids = extractor.tokenize([normalized_text], _ANCHOR)[0].ids[anchor_length:]
        start = match.end()
        yield Word(start, token_ids, len(normalized_text), any(find_encoded_text(word_text)))
