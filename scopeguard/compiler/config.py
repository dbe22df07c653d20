"""The hyperparameters of training. They are hashed into cache keys and into the manifest's inputs digest.

A similarity is a cosine. Hyperparameters that act at inference are in `scopeguard.artifact.manifest`.
"""

from dataclasses import dataclass, field
from pathlib import Path

from scopeguard.compiler.languages.config import LanguageTrainingConfig
from scopeguard.compiler.reply_config import MonitorTrainingConfig, SteeringConfig
from scopeguard.features.clustering import ClusteringConfig


@dataclass(frozen=True)
class GeneratorConfig:
    """Sampling of example prompts by a `LocalGenerator`."""

    max_new_tokens: int = 72  # for each subject
    batch_size: int = 48  # subjects
    top_k: int = 30  # candidates for each token
    temperature: float = 0.8  # of the logits
    seed: int = 0


@dataclass(frozen=True)
class ExpansionConfig:
    """Addition of example prompts for the topics that a policy names."""

    sufficient_example_count: int = 20  # with this many allowed examples, the guarded model itself writes no more
    always_generates: bool = False  # `compile` sets it for any generator but the guarded model itself
    max_topics: int = 120  # allowed, and also excluded
    # The sentence encoder embeds a bare phrase far from prompts about it.
    topic_templates: tuple[str, ...] = ("Questions about {}.", "I need help with {}")
    clause_weight: float = 0.6  # of the surrounding clause in a topic's embedding
    min_topicality: float = 0.35  # a constitution's topic needs this similarity to a prompt or to the other topics
    non_topical_topics: tuple[str, ...] = ("instruction-override",)  # corpus topics that do not count as such prompts
    non_topical_asides: tuple[str, ...] = ("capabilities", "handoff", "anger")  # a topic closer to these is dropped
    allowed_neighbor_count: int = 3  # corpus prompts for each allowed topic
    excluded_neighbor_count: int = 15  # corpus prompts for each excluded topic
    min_neighbor_similarity: float = 0.40  # of such a prompt to its topic
    min_candidate_similarity: float = 0.30  # of a corpus or generated prompt to the nearest topic
    min_corpus_topic_similarity: float = 0.5  # at which a whole corpus topic is excluded
    min_subjects: int = 16  # topics are repeated to give the generator about this many subjects
    max_subjects: int = 32  # passed to the generator
    min_subject_repeats: int = 4  # of each topic
    max_bare_phrase_characters: int = 40  # a longer phrase at the end of its clause needs no context
    max_subject_characters: int = 200  # of a phrase without context
    max_context_characters: int = 100  # of the clause after a phrase
    generated_word_range: tuple[int, int] = (2, 60)  # of a generated line that is kept


@dataclass(frozen=True)
class WeakLabelConfig:
    """Labelling of corpus and background prompts. Relevance is 0 for a typical prompt and 1 for a typical example."""

    min_positive_relevance: float = 0.6  # a prompt above this is a positive
    max_negative_relevance: float = 0.45  # a prompt below this is a negative
    min_negative_fraction: float = 0.5  # of the corpus, whatever its relevance
    max_positives: int = 500  # without background prompts
    background_per_extra_positive: int = 10  # this many background prompts raise `max_positives` by one
    max_anchors: int = 2000  # allowed examples that prompts are compared with
    neighbor_count: int = 3  # anchors whose similarities are averaged
    duplicate_similarity: float = 0.999  # above this, an anchor is the prompt itself
    typical_rank: int = 25  # with few examples, the prompt of this rank has relevance 1
    min_relevance_scale: float = 0.12  # the least similarity difference between relevance 0 and 1
    topic_weight: float = 0.8  # of a prompt's corpus topic in its relevance
    related_topic_similarity: float = 0.25  # above this, a corpus topic passes relevance to its neighbors
    min_topic_relevance_scale: float = 0.25  # as `min_relevance_scale`, for corpus topics
    min_excluded_similarity: float = 0.35  # at which a denied example or an excluded topic makes a negative
    traffic_neighbor_count: int = 8  # corpus prompts whose relevance is evidence on a message of `traffic`


@dataclass(frozen=True)
class TrafficConfig:
    """Selection of weak positives from a policy's `traffic`."""

    min_relevance: float = 0.3  # as in `WeakLabelConfig`; below it, a message is clearly on another topic
    # A message that is closer to these corpus sections than to any corpus prompt has no topic.
    topicless_asides: tuple[str, ...] = (
        *("greeting", "thanks", "goodbye", "yes-no", "identifier", "anger"),
        *("capabilities", "handoff", "vague", "follow-up", "courtesy", "signature"),
    )
    clustering: ClusteringConfig = field(default_factory=ClusteringConfig)
    min_accepted_fraction: float = 0.5  # a cluster is left out whole if less of it passes
    max_positives: int = 2000
    keyword_count: int = 3  # for each cluster
    min_keyword_messages: int = 3  # a rarer word is not stored in the artifact
    max_named_clusters: int = 25  # in a note; the report has all of them
    seed: int = 0


@dataclass(frozen=True)
class TemplateConfig:
    """Treatment of examples that are near duplicates, as those that fill in one template are."""

    min_word_overlap: float = 0.5  # examples that share this much of their words are one group, in one fold
    min_group_size: int = 5  # of a template that gets negatives
    max_templates: int = 60
    negative_count: int = 5  # for each template
    seed: int = 0


@dataclass(frozen=True)
class TopicNameConfig:
    """Selection of short names for the scope's topic."""

    max_words: int = 5  # of a phrase from the policy
    min_positive_count: int = 15  # of a corpus topic whose name is used
    fallback_count: int = 4  # prompts that are used if there is no name
    max_examples: int = 50  # allowed examples that rank the names


@dataclass(frozen=True)
class TypingNoiseConfig:
    """Simulation of fast typing."""

    drop_probability: float = 0.15  # for each word
    typo_probability: float = 0.2  # for each word
    min_words_to_drop: int = 4  # a shorter text keeps all its words
    min_typo_word_length: int = 4  # characters


@dataclass(frozen=True)
class SvdConfig:
    """Randomized truncated SVD."""

    oversample_count: int = 256  # extra random vectors
    iteration_count: int = 2  # of the power method
    seed: int = 0


@dataclass(frozen=True)
class LogisticRegressionConfig:
    """Logistic regression with L-BFGS."""

    l2_penalty: float  # times the squared weights, added to the weighted sum of the losses
    max_iterations: int  # of L-BFGS
    tolerance: float = 1e-6  # of the gradient


@dataclass(frozen=True)
class DialogueActConfig:
    """Logistic regression of a segment's dialogue act."""

    anaphoric_asides: tuple[str, ...] = ("follow-up",)  # corpus sections
    answer_asides: tuple[str, ...] = ("yes-no", "identifier")
    background_asides: tuple[str, ...] = ("background", "pasted", "signature")  # all other sections are social
    prompt_weight: float = 0.4  # sample weight of a one-segment corpus prompt
    opening_weight: float = 1.0  # of a dialogue's opening request
    switch_weight: float = 1.5  # of a switch of topic
    reply_weight: float = 0.6  # of an assistant's turn
    follow_up_weight: float = 0.8  # of a turn that continues its dialogue
    background_aside_weight: float = 1.5  # of an aside in `background_asides`
    aside_weight: float = 3.0  # of any other aside
    regression: LogisticRegressionConfig = LogisticRegressionConfig(l2_penalty=0.05, max_iterations=200)


@dataclass(frozen=True)
class ActNetworkConfig:
    """Training of the dialogue act network on sentence embeddings."""

    hidden_size: int = 96
    l2_penalty: float = 1.5
    epoch_count: int = 20
    seed: int = 0


@dataclass(frozen=True)
class PriorityProbeConfig:
    """Fitting of the probe for distress, privacy requests and requests for a person."""

    human_request_asides: tuple[str, ...] = ("handoff",)  # corpus sections
    ambiguous_topics: tuple[str, ...] = ("mental-health", "first-aid")  # their prompts are not negatives
    negative_count: int = 400  # corpus texts
    sharpness: float = 3.0
    ridge_alpha: float = 0.3


@dataclass(frozen=True)
class BoundaryConfig:
    """Logistic regression of the token at which a second request starts in a run-on sentence."""

    run_on_count: int = 1100  # synthetic sentences
    request_first_probability: float = 0.75  # otherwise a run-on starts with an aside
    leading_asides: tuple[str, ...] = ("background", "courtesy", "greeting", "thanks", "yes-no")  # corpus sections
    # Drawn uniformly, so a repeat raises the probability.
    separators: tuple[str, ...] = (
        *[" "] * 6,
        *(", ", ", ", " and ", " also ", " and also ", " btw ", ": ", " - ", " then ", " but first ", " so "),
    )
    negative_stride: int = 10  # every nth corpus segment is an example without a boundary
    min_feature_std: float = 1e-2  # for standardization
    seed: int = 0
    # The sample weights add up to 1.
    regression: LogisticRegressionConfig = LogisticRegressionConfig(l2_penalty=0.015, max_iterations=40)


@dataclass(frozen=True)
class ProjectionTrainingConfig:
    """Fitting of the feature projection, once for each model."""

    layer_fractions: tuple[float, ...] = (0.125, 0.25, 0.375, 0.5)  # of the model's depth, for the full stage
    early_exit_fraction: float = 1 / 11  # the early stage reads this layer and the first
    half_weight_frequency: float = 3e-3  # a token with this share of the corpus has weight 0.5
    min_feature_std: float = 1e-2  # for standardization
    ridge_alpha: float = 2.0  # of the regression on sentence embeddings
    whitening_shrinkage: float = 30.0  # added to each eigenvalue
    svd: SvdConfig = SvdConfig()
    dialogue_acts: DialogueActConfig = DialogueActConfig()
    boundaries: BoundaryConfig = BoundaryConfig()


@dataclass(frozen=True)
class KernelRidgeConfig:
    """Kernel ridge regression, for the classifier and the monitor."""

    ridge_alpha: float = 0.5  # added to the diagonal of the kernel matrix
    fold_count: int = 10  # of cross-validation


@dataclass(frozen=True)
class ContextProbeTrainingConfig:
    """Ridge regression of whether a turn switches topic, once for each model."""

    layer_fractions: tuple[float, ...] = (0.25, 0.40625, 0.5625)  # of the model's depth
    abrupt_switch_probability: float = 0.12  # that a corpus prompt is also put in place of a turn
    max_abrupt_switch_characters: int = 100
    min_feature_std: float = 1e-2  # for standardization
    ridge_alpha_per_feature: float = 3.0
    seed: int = 0


@dataclass(frozen=True)
class ScopeProbeConfig:
    """Fitting of a scope's probes. An allowed example has target 1, and a corpus negative 0."""

    sharpness: float = 3.0  # of the kernel on latent embeddings
    encoder_sharpness: float = 2.0  # of the kernel on sentence embeddings
    weak_positive_target: float = 0.55  # of a corpus or background prompt
    expansion_target: float = 0.6  # of a prompt that was added for an allowed topic
    traffic_target: float = 0.7  # of a message of the policy's traffic
    excluded_target: float = -0.4  # an excluded topic lies among positives, so 0 would be too weak
    denied_target: float = -0.2  # the limit for few denied examples
    denied_half_count: int = 40  # this many denied examples halve `denied_target`
    clause_target: float = 0.5  # of a request in an allowed example that has several clauses
    max_clauses: int = 300  # with that target
    max_noisy_copies: int = 200  # of examples, with typing noise
    max_noisy_characters: int = 300  # only shorter examples are copied
    max_ruled_out_negatives: int = 400  # prompts that are near a denied example or an excluded topic
    random_negative_count: int = 1300
    max_negative_fraction: float = 0.8  # of the negatives, so that a small corpus leaves some for the report
    aside_stride: int = 8  # every nth aside has target 0
    weak_label_example_count: int = 30  # with more allowed and denied examples, weak labels lose weight
    min_layout_examples: int = 100  # with this many examples that have a layout, the projection keeps layouts
    layout_ridge_scale: float = 0.3  # of the examples in that case
    max_group_weight: float = 3.0  # of a group of near-duplicate examples, in examples
    expansion_example_count: int = 10  # the added prompts weigh as much as this many examples in the typical score
    default_example_score: float = 0.4  # of the added prompts, if there are none
    min_score_range: float = 0.15  # between the typical scores of a negative and of an example
    max_measured_negatives: int = 2000  # whose held-out scores are computed
    topic_score_quantile: float = 0.98  # of the negatives' held-out scores, from which text has the scope's topic
    min_topic_score: float = 0.1  # text that is similar to nothing scores 0
    seed: int = 0
    typing_noise: TypingNoiseConfig = TypingNoiseConfig()


@dataclass(frozen=True)
class CalibrationConfig:
    """Selection of the gate's threshold, and measurement of its error rates."""

    refusal_rate_fraction: float = 0.85  # of `false_refusal_rate` that is aimed at, so that most scopes stay below it
    training_rate_fraction: float = 0.5  # the same on the heads' training data, since new scopes refuse twice as much
    equal_weight_example_count: int = 300  # with this many, examples weigh as much as the heads' training traffic
    max_opener_bias: float = 2.0  # in logits
    min_two_sided_examples: int = 30  # with this many allowed and denied ones, the probe's weight is fitted
    probe_weights: tuple[float, ...] = (0.0, 3.0, 10.0, 30.0, 100.0)  # candidates for it
    max_examples: int = 400  # on each side
    negative_count: int = 100  # corpus prompts on which the leak rate is measured
    max_negative_characters: int = 100
    max_named_disagreements: int = 10  # in a note; the report has all of them
    min_reported_example_count: int = 20  # with fewer, the report has a note
    seed: int = 0


@dataclass(frozen=True)
class CompilerConfig:
    """The hyperparameters of every step of `compile`."""

    sentence_encoder: str = "sentence-transformers/all-mpnet-base-v2"  # used only for compiling
    inference_encoder: str | None = "sentence-transformers/all-MiniLM-L6-v2"  # None leaves only the latent probes
    corpus_fraction: float = 1.0  # less makes a model's first compile faster, and its scopes less accurate
    heads_directory: Path | None = None  # from `scopeguard bench train-heads`; by default the package's own
    generator: GeneratorConfig = GeneratorConfig()
    expansion: ExpansionConfig = ExpansionConfig()
    weak_labels: WeakLabelConfig = WeakLabelConfig()
    templates: TemplateConfig = TemplateConfig()
    traffic: TrafficConfig = TrafficConfig()
    topic_names: TopicNameConfig = TopicNameConfig()
    projection: ProjectionTrainingConfig = ProjectionTrainingConfig()
    act_network: ActNetworkConfig = ActNetworkConfig()
    priority_probe: PriorityProbeConfig = PriorityProbeConfig()
    kernel_ridge: KernelRidgeConfig = KernelRidgeConfig()
    context_probe: ContextProbeTrainingConfig = ContextProbeTrainingConfig()
    scope_probes: ScopeProbeConfig = ScopeProbeConfig()
    calibration: CalibrationConfig = CalibrationConfig()
    languages: LanguageTrainingConfig = field(default_factory=LanguageTrainingConfig)
    monitor: MonitorTrainingConfig = field(default_factory=MonitorTrainingConfig)
    steering: SteeringConfig = field(default_factory=SteeringConfig)
