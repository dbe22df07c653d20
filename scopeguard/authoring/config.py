"""The hyperparameters of review."""

from dataclasses import dataclass, field

from scopeguard.toolkit import ClusteringConfig


@dataclass(frozen=True)
class ReviewConfig:
    """Similarities are cosines in the space of the scope's probe.

    Attributes:
        clustering: How messages are grouped.
        min_error_probability: Of any verdict. A missed intent is refused with confidence, and its size must count.
        example_count: The maximum number of lines that one answer adds to the policy.
        max_example_candidates: The examples are selected among this many of a cluster's most central messages.
        max_example_characters: A longer message is an example only in a cluster that has no shorter one.
        keyword_count: The maximum number of keywords that name a cluster.
    """

    clustering: ClusteringConfig = field(default_factory=ClusteringConfig)
    min_error_probability: float = 0.05
    example_count: int = 3
    max_example_candidates: int = 500
    max_example_characters: int = 300
    keyword_count: int = 3
