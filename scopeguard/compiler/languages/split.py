"""Separation of a policy's examples by language."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from scopeguard.compiler.data.corpus import load_corpus
from scopeguard.compiler.languages.config import LanguageTrainingConfig
from scopeguard.compiler.languages.corpus import SUPPORTED_LANGUAGES, list_english_prompts, read_rows
from scopeguard.errors import PolicyError
from scopeguard.policy.schema import Policy
from scopeguard.text.language_routing import LanguageRouter, collect_vocabulary
from scopeguard.text.languages import (
    ENGLISH,
    compute_log_likelihoods,
    find_unexpected_language,
    format_language,
    identify_language,
    is_prose,
)

MAX_QUOTED_CHARACTERS = 60


@dataclass(frozen=True)
class PolicySplit:
    """`english_policy` is `policy` without the examples in `allow_languages` and `deny_languages`, which map an
    example's index to its language. `router` is None if every allowed example is English."""

    policy: Policy
    english_policy: Policy
    router: LanguageRouter | None
    allow_languages: dict[int, str]
    deny_languages: dict[int, str]


def split_policy(policy: Policy, config: LanguageTrainingConfig) -> PolicySplit:
    """Separate the examples of `policy`. Raises `PolicyError` if it has text in a language that cannot be served."""
    _require_english_definition(policy)
    languages, native_texts = _detect_languages(policy.allow)
    router = _create_router(languages, native_texts, config) if languages else None
    allow_languages = _route_examples(router, policy.allow)
    deny_languages = _route_examples(router, policy.deny)
    english_fields = {
        "allow": tuple(text for index, text in enumerate(policy.allow) if index not in allow_languages),
        "deny": tuple(text for index, text in enumerate(policy.deny) if index not in deny_languages),
        # As weak positives of the English probes, these would let any text in their language pass.
        "traffic": tuple(text for text in policy.traffic if not _is_foreign(router, text)),
    }
    return PolicySplit(policy, policy.model_copy(update=english_fields), router, allow_languages, deny_languages)


def _require_english_definition(policy: Policy) -> None:
    fields = [("description", policy.description), ("constitution", policy.constitution)]
    for name, text in [*fields, *(("exclude", phrase) for phrase in policy.exclude)]:
        if language := identify_language(text):
            raise PolicyError(
                f"{name}: {text[:MAX_QUOTED_CHARACTERS]!r} is in {format_language(language)}. Write `description`, "
                "`constitution` and `exclude` in English. `allow`, `deny` and `refusal` can be in other languages."
            )


def _detect_languages(examples: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the fewest languages that explain the `examples` that are clearly not English, and those examples.

    One short example can resemble a related language more than its own, so the most frequent language is taken first.
    """
    log_likelihoods = {text: compute_log_likelihoods(text) for text in examples if is_prose(text)}
    languages: list[str] = []
    native_texts = [text for text, values in log_likelihoods.items() if find_unexpected_language(values, ())]
    while True:
        guesses = {text: find_unexpected_language(log_likelihoods[text], languages) for text in native_texts}
        counts = Counter(language for language in guesses.values() if language)
        if not counts:
            return sorted(languages), native_texts
        language = max(counts, key=lambda code: (counts[code], code in SUPPORTED_LANGUAGES))
        if language not in SUPPORTED_LANGUAGES:
            example = next(text for text, guess in guesses.items() if guess == language)
            supported_names = ", ".join(map(format_language, (ENGLISH, *SUPPORTED_LANGUAGES)))
            raise PolicyError(
                f"allow: {format_language(language)} is not supported, and is the language of {counts[language]} of "
                f"the examples, such as {example[:MAX_QUOTED_CHARACTERS]!r}. Use only {supported_names}."
            )
        languages.append(language)


def _create_router(languages: list[str], native_texts: list[str], config: LanguageTrainingConfig) -> LanguageRouter:
    corpus = load_corpus()
    turns = [message.text for dialogue in corpus.dialogues for message in dialogue]
    english_counts = Counter(collect_vocabulary([*list_english_prompts(), *corpus.get_asides(), *turns]))
    english_words = frozenset(word for word, count in english_counts.items() if count >= config.min_english_word_count)
    corpus_texts = [row.text for language in languages for row in read_rows(language)]
    # An English word in a native example is a loanword, and remains evidence of English.
    example_words = frozenset(collect_vocabulary(native_texts)) - english_words
    return LanguageRouter(tuple(languages), example_words.union(collect_vocabulary(corpus_texts)), english_words)


def _route_examples(router: LanguageRouter | None, examples: Sequence[str]) -> dict[int, str]:
    if router is None:
        return {}
    routes = enumerate(map(router.route_text, examples))
    return {index: route for index, route in routes if route and route != ENGLISH}


def _is_foreign(router: LanguageRouter | None, text: str) -> bool:
    return bool(_route_examples(router, [text]) or identify_language(text))
