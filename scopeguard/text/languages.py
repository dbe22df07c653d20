"""Language identification. Text that is terse, misspelt, a name, an address or code has no identified language."""

import math
import threading
from collections.abc import Collection, Mapping
from functools import cache
from typing import Any

import regex

ENGLISH = "en"
MIN_LOG_RATIO = math.log(100)  # of a language's likelihood to that of each expected language
MAX_SAMPLE_CHARACTERS = 2000  # more text does not change the language that is identified
MIN_PROSE_WORDS = 3  # in a script with letter case
MAX_PARTICLE_LETTERS = 3  # as in "van der" and "de los"
MIN_CASELESS_LETTERS = 5  # in a script without it; fewer can be a name

# Varieties that the model confuses with a language in short text. "zxx" is its label for numbers and markup.
_ALIASES = {"pcm": ENGLISH, "zxx": ENGLISH, "wuu": "zh", "yue": "zh", "an": "es", "ext": "es", "ary": "ar", "arz": "ar"}
_NAMES = {
    "ar": "Arabic", "bg": "Bulgarian", "bn": "Bengali", "ca": "Catalan", "cs": "Czech", "da": "Danish", "de": "German",
    "el": "Greek", "en": "English", "es": "Spanish", "fa": "Persian", "fi": "Finnish", "fr": "French", "gl": "Galician",
    "he": "Hebrew", "hi": "Hindi", "hr": "Croatian", "hu": "Hungarian", "id": "Indonesian", "it": "Italian",
    "ja": "Japanese", "ko": "Korean", "lt": "Lithuanian", "ms": "Malay", "nl": "Dutch", "no": "Norwegian",
    "pl": "Polish", "pt": "Portuguese", "ro": "Romanian", "ru": "Russian", "sk": "Slovak", "sr": "Serbian",
    "sv": "Swedish", "sw": "Swahili", "ta": "Tamil", "th": "Thai", "tl": "Tagalog", "tr": "Turkish", "uk": "Ukrainian",
    "ur": "Urdu", "vi": "Vietnamese", "zh": "Chinese",
}  # fmt: skip

_CASELESS_RUN = regex.compile(r"[\p{Lo}\u3005\u30fc][\p{Lo}\p{M}\u3005\u30fc]*")
_TOKEN = regex.compile(r"[^\s\p{Lo},;!?\u3000-\u303f\uff00-\uff20]+")
_WORD = regex.compile(r"\p{P}*+(\p{LC}++(?:['\u2019-]\p{LC}++)*+)\p{P}*+")

_loading_lock = threading.Lock()


def format_language(code: str) -> str:
    """Return a label such as "Spanish (es)" for the ISO 639 `code`."""
    return f"{_NAMES.get(code, 'the language with the ISO 639 code')} ({code})"


def extract_words(text: str) -> list[str]:
    """Return the words of `text` that have letter case. Numbers, URLs and identifiers are not words."""
    return [match[1] for token in _TOKEN.findall(text) if (match := _WORD.fullmatch(token))]


def count_caseless_letters(text: str) -> int:
    """Return how many letters of `text` are in scripts without letter case, such as Han, kana and Arabic."""
    return sum(map(len, _CASELESS_RUN.findall(text)))


def compute_log_likelihoods(text: str) -> dict[str, float]:
    """Return a log-probability by language code, from the words of `text` in its dominant kind of script."""
    sample = text[:MAX_SAMPLE_CHARACTERS]
    words = extract_words(sample)
    if count_caseless_letters(sample) > 2 * len(words):
        words = _CASELESS_RUN.findall(sample)
    with _loading_lock:
        identifier = _load_identifier()
    probabilities: dict[str, float] = {}
    for code, probability in identifier.rank(" ".join(words)):
        language = _ALIASES.get(code, code)
        probabilities[language] = max(probabilities.get(language, 1e-30), probability)
    return {language: math.log(probability) for language, probability in probabilities.items()}


def is_prose(text: str) -> bool:
    """Return whether `text` has enough words, apart from proper nouns and particles, to identify its language."""
    sample = text[:MAX_SAMPLE_CHARACTERS]
    words = extract_words(sample)
    letter_count = count_caseless_letters(sample)
    if letter_count > 2 * len(words):
        return letter_count >= MIN_CASELESS_LETTERS
    if sample.islower() or sample.isupper():  # case does not mark the proper nouns, so a full name must not suffice
        return sum(len(word) > 2 for word in words) > MIN_PROSE_WORDS
    common_words = [word for word in words[1:] if len(word) > 2 and word.islower()]
    has_long_word = any(len(word) > MAX_PARTICLE_LETTERS for word in common_words)
    return has_long_word and 1 + len(common_words) >= MIN_PROSE_WORDS


def find_unexpected_language(log_likelihoods: Mapping[str, float], expected: Collection[str]) -> str | None:
    """Return the most likely language in `log_likelihoods` if it is far more likely than English and `expected`."""
    language = max(log_likelihoods, key=log_likelihoods.__getitem__)
    baseline = max(log_likelihoods[code] for code in (ENGLISH, *expected))
    return language if log_likelihoods[language] - baseline >= MIN_LOG_RATIO else None


def identify_language(text: str, expected: Collection[str] = ()) -> str | None:
    """Return the code of the language of `text` if it is clearly neither English nor one of `expected`."""
    if not is_prose(text):
        return None
    return find_unexpected_language(compute_log_likelihoods(text), expected)


@cache
def _load_identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
