"""Simulation of fast typing."""

import random
from string import ascii_lowercase

from scopeguard.compiler.config import TypingNoiseConfig


def add_typing_noise(text: str, rng: random.Random, config: TypingNoiseConfig) -> str:
    """Return `text` in lower case, with words dropped and misspelled by `rng` at the rates in `config`."""
    words = text.lower().split()
    if len(words) >= config.min_words_to_drop:
        words = [word for word in words if rng.random() >= config.drop_probability] or words
    for index, word in enumerate(words):
        if len(word) >= config.min_typo_word_length and rng.random() < config.typo_probability:
            words[index] = _add_typo(word, rng)
    return " ".join(words)


def _add_typo(word: str, rng: random.Random) -> str:
    """Delete, transpose or replace one inner letter of `word`."""
    index = rng.randrange(1, len(word) - 1)
    next_letter = word[index + 1]
    replacement = rng.choice([next_letter, next_letter + word[index], rng.choice(ascii_lowercase) + next_letter])
    return word[:index] + replacement + word[index + 2 :]
