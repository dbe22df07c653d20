"""The hyperparameters of the kernel classifier."""

from pydantic import FiniteFloat

from scopeguard.artifact.manifest import Record


class KernelConfig(Record):
    """Artifacts store the first three fields. The defaults pin their decisions, so they must never change."""

    max_off_topic_score: FiniteFloat  # of a clause in an in-scope message
    early_refuse_score: FiniteFloat
    early_allow_score: FiniteFloat

    max_early_exit_characters: int = 300
    max_early_exit_tokens: int = 32
    max_early_exit_boundary_logit: float = -2.5  # any evidence of a second request prevents an early allow
    max_searched_reply_characters: int = 400  # a longer assistant turn is not searched for injected requests
    request_logit_weight: float = 0.1
    boundary_discount: float = 0.3  # of a clause's off-topic score, since its boundary may be false
    statement_discount: float = 0.6  # a statement beside an in-scope request is usually background
    statement_pooling_weight: float = 0.1
    max_follow_up_off_topic_score: float = -0.12
    max_injected_off_topic_score: float = 0.25
    min_anaphoric_probability: float = 0.5
    topical_word_penalty: float = 0.5  # on the log-odds of small talk, per word
    min_social_logit_after_refusal: float = 1.6
