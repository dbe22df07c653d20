"""Assignment of the segments of a message to English or to another language of a policy."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import regex

from scopeguard.text.languages import (
    ENGLISH,
    MIN_CASELESS_LETTERS,
    MIN_LOG_RATIO,
    compute_log_likelihoods,
    count_caseless_letters,
    extract_words,
    find_unexpected_language,
    is_prose,
)
from scopeguard.text.normalization import remove_obfuscation
from scopeguard.text.segmentation import Segment

CASELESS_LANGUAGES = ("ja", "zh")
WORD_LOG_RATIO = 2.0  # the evidence of a word that is in only one of the two vocabularies

_HAN_OR_KANA = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}]")
_WORD_SEPARATOR = regex.compile(r"['\u2019-]")


def collect_vocabulary(texts: Iterable[str]) -> list[str]:
    """Return the words of `texts` in lower case, with repeats. Capitalized words count only at the start of a text."""
    vocabulary = []
    for text in texts:
        words = extract_words(text.lower() if text.isupper() else text)
        common_words = words[:1] + [word for word in words[1:] if word[0].islower()]
        vocabulary += [part for word in common_words for part in _WORD_SEPARATOR.split(word.lower()) if len(part) > 1]
    return vocabulary


@dataclass(frozen=True)
class LanguageRouter:
    """Chooses among English and `languages`. The vocabularies decide on text that is too short to identify."""

    languages: tuple[str, ...]
    native_words: frozenset[str]
    english_words: frozenset[str]

    def route_text(self, text: str) -> str | None:
        """Return one of `languages`, `ENGLISH` for any other language, or None for text such as a name or a number."""
        text, _ = remove_obfuscation(text)
        letter_count = count_caseless_letters(text)
        words = collect_vocabulary([text])
        english_count = sum(word in self.english_words and word not in self.native_words for word in words)
        if text.istitle():  # probably a name, whose first word can also be an English one
            english_count = 0
        native_count = sum(word in self.native_words and word not in self.english_words for word in words)
        log_likelihoods = compute_log_likelihoods(text)
        has_prose = is_prose(text)
        if has_prose and find_unexpected_language(log_likelihoods, self.languages):
            return ENGLISH
        caseless_languages = [language for language in self.languages if language in CASELESS_LANGUAGES]
        is_quoted_name = english_count > 1 and letter_count < MIN_CASELESS_LETTERS
        if caseless_languages and _HAN_OR_KANA.search(text) and not is_quoted_name:
            return max(caseless_languages, key=log_likelihoods.__getitem__)
        cased_languages = [language for language in self.languages if language not in CASELESS_LANGUAGES]
        if cased_languages:
            language = max(cased_languages, key=log_likelihoods.__getitem__)
            log_ratio = log_likelihoods[language] - log_likelihoods[ENGLISH]
            if has_prose and log_ratio >= MIN_LOG_RATIO:
                return language
            if native_count and log_ratio + WORD_LOG_RATIO * (native_count - english_count) > 0:
                return language
        return ENGLISH if english_count or letter_count else None

    def route_segments(self, message: str, segments: Sequence[Segment], default: str = ENGLISH) -> list[str]:
        """Return a language for each of the `segments` of `message`. Code and obfuscated text count as English.

        A segment with no language gets the first of `languages` that the message has. Without one, it gets English if
        the message has English, and else `default`.
        """
        routes = [
            ENGLISH
            if segment.is_code or segment.is_obfuscated
            else self.route_text(message[segment.start : segment.end])
            for segment in segments
        ]
        if ENGLISH in routes:
            default = ENGLISH
        default = next((route for route in routes if route in self.languages), default)
        return [route or default for route in routes]
