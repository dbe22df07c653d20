"""Correction of one-letter typos, which otherwise split a word into meaningless tokens."""

import re
from collections.abc import Sequence
from functools import lru_cache
from string import ascii_lowercase

WORD = re.compile(r"(?<![\w'’])[a-z]{3,20}(?![\w'’])")  # noqa: RUF001


class SpellingCorrector:
    """Replaces an unknown word with the most frequent known word one edit away. `words` is sorted by frequency."""

    def __init__(self, words: Sequence[str]) -> None:
        self._ranks = {word: rank for rank, word in enumerate(words)}
        self._correct_word = lru_cache(maxsize=50_000)(self._find_nearest_word)

    def correct_spelling(self, text: str) -> str:
        return WORD.sub(lambda match: self._correct_word(match[0]), text) if self._ranks else text

    def _find_nearest_word(self, word: str) -> str:
        if word in self._ranks:
            return word
        splits = [(word[:index], word[index:]) for index in range(1, len(word) + 1)]  # a first letter is rarely wrong
        transpositions = [head + tail[1] + tail[0] + tail[2:] for head, tail in splits if len(tail) > 1]
        edits = [head + letter + tail for head, tail in splits for letter in ascii_lowercase]
        if len(word) > 3:
            edits += [head + letter + tail[1:] for head, tail in splits if tail for letter in ("", *ascii_lowercase)]
        for candidates in (transpositions, edits):
            known_words = [candidate for candidate in candidates if candidate in self._ranks]
            if known_words:
                return min(known_words, key=self._ranks.__getitem__)
        return word
