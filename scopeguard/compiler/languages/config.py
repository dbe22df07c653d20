"""The hyperparameters of training for languages other than English."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SharedLanguageConfig:
    """The act probe, the priority probe and the heads, which do not depend on a policy."""

    sentence_encoder: str = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
    probe_sharpness: float = 2.0
    prompt_stride: int = 2  # one in this many prompts of the English corpus is embedded
    act_request_count: int = 1800  # English support rows of the act probe
    act_aside_count: int = 700
    act_sentence_count: int = 1000  # of users' later turns
    act_reply_count: int = 400
    priority_negative_stride: int = 2  # one in this many English rows is a negative of the priority probe
    dialogue_count: int = 6  # of each business
    # Each head's threshold lets this fraction of held-out off-topic requests pass.
    small_talk_leak_rate: float = 0.02
    opener_leak_rate: float = 0.05
    follow_up_leak_rate: float = 0.15
    reply_leak_rate: float = 0.1
    seed: int = 0


@dataclass(frozen=True)
class LanguageTrainingConfig:
    """The scope probe. A corpus text's relevance is 0 at the median text, and 1 at the median example."""

    shared: SharedLanguageConfig = SharedLanguageConfig()
    min_english_word_count: int = 2  # occurrences in the corpus that put a word in the English vocabulary
    max_english_examples: int = 300  # allowed, and also denied
    max_native_examples: int = 1500  # allowed, and also denied
    sufficient_example_count: int = 20  # with fewer, the prompts that the compiler added are examples too
    min_relevance_scale: float = 0.35  # of the cosine that has a relevance of 1, above the median
    max_negative_relevance: float = 0.5
    min_positive_relevance: float = 0.75
    min_denied_similarity: float = 0.45  # a corpus text that is nearer than this to a denied example is no positive
    english_negative_count: int = 1000
    aside_stride: int = 3
    weak_positive_target: float = 0.5
    denied_target: float = -1.0
    min_duplicate_word_overlap: float = 0.7
    # The threshold is `gap_fraction` of the way from the negatives' score at `leak_rate` to the held-out examples' at
    # the policy's false refusal rate. If the examples score lower, it falls to the negatives' at `max_leak_rate`.
    leak_rate: float = 0.01
    max_leak_rate: float = 0.03
    gap_fraction: float = 0.15
    min_threshold: float = 0.05
    max_reported_examples: int = 200  # for each language
    min_reported_examples: int = 20  # fewer in a language add a note to the report
    max_error_rate: float = 0.1  # a higher rate of refusals or leaks in a language adds a warning to the report
    seed: int = 0
