"""The hyperparameters of the monitor's and guidance's training. They are fields of `CompilerConfig`."""

from dataclasses import dataclass, field
from pathlib import Path

from scopeguard.artifact.manifest import LearnedMonitorConfig


@dataclass(frozen=True)
class TopicalityConfig:
    """Ridge regression of whether text has a topic, on the reply corpus, once for each model."""

    max_prompt_tokens: int = 20  # before a reply that is encoded as if the model had generated it
    max_reply_tokens: int = 44  # of such a reply
    window_sizes: tuple[int, ...] = (8, 24)  # tokens
    window_stride: int = 8
    no_topic_asides: tuple[str, ...] = ("greeting", "thanks", "goodbye", "yes-no", "identifier", "courtesy")
    request_weight: float = 0.3  # of the corpus's prompts and of those asides; each class of replies has weight 1
    service_weight: float = 0.5  # of the assistant turns of the corpus's dialogues, in the second score
    ridge_alpha: float = 0.003


@dataclass(frozen=True)
class MonitorTrainingConfig:
    """Fitting of the probes that the monitor's head reads."""

    head_path: Path | None = None  # from `scopeguard bench train-monitor`; by default the package's own
    ridge_alpha: float = 0.7  # of the scope's probe
    min_typical_score: float = 0.3  # of a held-out positive, by which the scope's probe is divided
    # For labelling the head's training replies by their requests. Relevance is 0 for a typical negative, and 1 for a
    # typical example.
    max_off_topic_relevance: float = 0.2
    min_in_scope_relevance: float = 0.55
    max_labelled_characters: int = 300
    topicality: TopicalityConfig = TopicalityConfig()
    scoring: LearnedMonitorConfig = field(default_factory=lambda: LearnedMonitorConfig(type="learned"))  # is stored


@dataclass(frozen=True)
class SteeringConfig:
    """Distillation of a prompted model into the steering vectors."""

    layer_fractions: tuple[float, ...] = (0.55, 0.65, 0.75)  # of the model's depth
    # The prompted model answers these. With the scope as a system prompt, a small model mostly writes disclaimers.
    prompt_templates: tuple[str, ...] = (
        "Give me a tip about {}.",
        "What should I know about {}?",
        "How do I begin with {}?",
        "I need advice on {}.",
    )
    max_topics: int = 7  # names that fill the templates
    prompt_count: int = 28  # vague prompts, each paired with one such reply
    target_fraction: float = 0.5  # of the replies are kept, those with the highest scope scores
    target_token_count: int = 18  # of each
    candidate_count: int = 32  # tokens of its distribution at each step
    step_count: int = 18  # of Adam
    batch_size: int = 8  # replies
    learning_rate: float = 0.1  # divided by the square root of the hidden size
    strength: float = 1.0  # as a fraction of the trained norm
    in_scope_ramp: tuple[float, float] = (0.4, 0.8)  # guidance fades out as the monitor's in-scope probability rises
    seed: int = 0
