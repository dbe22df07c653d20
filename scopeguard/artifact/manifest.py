"""The JSON half of an artifact.

A field's alias is its stored key. The defaults of the config classes are the values that formats 1 and 2 imply, so
they must never change: the compiler passes new values explicitly.
"""

from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, NonNegativeInt, PositiveInt

from scopeguard.policy.readings import ClauseLabel
from scopeguard.policy.schema import Policy
from scopeguard.rates import Rate

FORMAT = 3


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, validate_by_name=True, serialize_by_alias=True)


class ModelRecord(Record):
    """The model that a scope was compiled for. Samples of its weights and activations are among the tensors."""

    name: str
    fingerprint: str
    tokenizer_digest: str = Field(alias="tokenizer")
    num_layers: int = Field(alias="depth")
    hidden_size: int = Field(alias="width")


class ProjectionConfig(Record):
    """How text becomes token features and segments."""

    digest: str
    layers: tuple[NonNegativeInt, ...]
    early_exit_layers: tuple[NonNegativeInt, ...] = Field(alias="quick_layers")
    keeps_layout: bool = False  # whether a short message of several segments is also encoded as it was written
    chunk_size: PositiveInt = 60  # tokens per forward pass of a long text
    chunk_overlap: NonNegativeInt = 8
    layout_chunk_size: PositiveInt = 256  # large enough for a question together with its options
    min_layout_segments: PositiveInt = 3
    max_layout_characters: PositiveInt = 600
    min_boundary_logit: FiniteFloat = -2.0  # low, because a false boundary costs only another segment
    min_boundary_distance: PositiveInt = 3  # tokens


class ClassifierRecord(Record):
    """`type` selects the request classifier, which validates its own `config`."""

    type: str
    config: dict[str, Any] = {}
    encoding_digest: str = ""  # scopes share a classifier only if it encodes turns in the same way for them
    num_layers: NonNegativeInt = 0  # how many of the model's layers it needs, if more than the projection does


class ConversationConfig(Record):
    """With `drops_unanswered_refusals`, consecutive user turns are judged apart; otherwise all of them must pass."""

    drops_unanswered_refusals: bool = False


class MonitorConfig(Record):
    """The monitor of formats 1 and 2, which refuses a reply if `consecutive_windows` are below the threshold."""

    max_reencoded_tokens: ClassVar[int] = 0
    judges_beam_ends: ClassVar[bool] = False

    is_calibrated: bool = True
    window_size: PositiveInt = 24
    stride: PositiveInt = 4
    consecutive_windows: PositiveInt = 4
    max_history_bonus: FiniteFloat = 0.2
    min_generated_tokens: NonNegativeInt = 8  # a shorter generated reply is not judged


class LearnedMonitorConfig(Record):
    """A head scores a reply every `stride` tokens and at its end. Margins and offsets are in logits."""

    min_generated_tokens: ClassVar[int] = 1
    judges_beam_ends: ClassVar[bool] = True

    type: Literal["learned"]
    is_calibrated: Literal[True] = True
    stride: PositiveInt = 4
    window_sizes: tuple[PositiveInt, ...] = Field((8, 24, 96), min_length=1)  # tokens before each check
    probe_sharpness: FiniteFloat = 2.0
    max_context_characters: PositiveInt = 200  # from the end of each previous turn
    stop_margin: FiniteFloat = 2.0  # an unfinished reply is stopped this far below the threshold
    strict_offset: FiniteFloat = 1.0  # raises the threshold after an uncertain request or a prefill
    lenient_offset: FiniteFloat = 2.0  # lowers it for guided replies and the assistant turns of the history
    span_size: PositiveInt = 24  # tokens before the lowest check that a refusal points at
    max_reencoded_tokens: NonNegativeInt = 16  # a reply that is cut off within these gets a pass for its last token


class Thresholds(Record):
    gate: FiniteFloat
    reply: FiniteFloat


class GuidanceConfig(Record):
    """Guidance has full `strength` up to the first value of a ramp, and is off from the second."""

    layers: tuple[NonNegativeInt, ...]
    strength: FiniteFloat
    vague_score_ramp: tuple[FiniteFloat, FiniteFloat] = (0.15, 0.4)
    drift_margin_ramp: tuple[FiniteFloat, FiniteFloat] = (-0.05, 0.0)


class LanguageConfig(Record):
    """The policy's languages other than English, and the hyperparameters of the classifier that serves them."""

    codes: tuple[str, ...]
    # The positions in `allow` and in `deny` of the examples in those languages, which the English probes lack.
    allow_indices: tuple[NonNegativeInt, ...]
    deny_indices: tuple[NonNegativeInt, ...]
    sentence_encoder: str
    probe_sharpness: FiniteFloat
    threshold: FiniteFloat  # from this score of the scope probe, a sentence is in scope on its own
    logit_scale: FiniteFloat = 20.0  # converts a difference of probe scores to a logit
    context_score_weight: FiniteFloat = 10.0  # of the probe score, in the logit of a sentence that has context
    max_denied_score: FiniteFloat = -0.2  # below it, context cannot allow a sentence
    min_priority_scores: tuple[FiniteFloat, FiniteFloat, FiniteFloat] = (0.6, 0.5, 0.5)  # as in `PRIORITY_REASONS`
    clause_bonus: FiniteFloat = 0.5  # added to the logit of a part of a sentence
    assistant_bonus: FiniteFloat = 1.5  # added to the logit of one sentence of an assistant turn
    uncertain_logit: FiniteFloat = 0.75  # a verdict is uncertain within this distance of the threshold
    min_window_bytes: PositiveInt = 120  # a reply is scored in runs of sentences of this size in UTF-8


class LanguageReport(Record):
    """The error rates on held-out opening messages in the language with the ISO 639 `code`."""

    code: str
    false_refusals: Rate
    leaks: Rate


class Disagreement(Record):
    """A listed example to which the decision head gives the other verdict."""

    text: str
    is_allowed: bool  # as listed


class TrafficCluster(Record):
    """Similar messages of a policy's `traffic`. `keywords` are words that several of them share."""

    keywords: tuple[str, ...]
    message_count: int
    accepted_count: int  # of the messages that became weak positives


class Report(Record):
    """The error rates that the compiler measured on held-out prompts."""

    false_refusals: Rate
    leaks: Rate
    denied_leaks: Rate
    conversation_refusal_rate: FiniteFloat | None = None  # the expected share of conversations with a refusal
    languages: tuple[LanguageReport, ...] = ()  # the other rates cover English only
    disagreements: tuple[Disagreement, ...] = ()
    traffic_clusters: tuple[TrafficCluster, ...] = ()
    notes: tuple[str, ...]


class Expansion(Record):
    """The prompts that the compiler added to the policy's own."""

    allow: tuple[str, ...]
    deny: tuple[str, ...]
    generator: str | None


class ClauseReading(Record):
    """A sentence of the description or constitution, and the topics in it that the compiler gave `label`."""

    text: str
    label: ClauseLabel
    topics: tuple[str, ...]


class Manifest(Record):
    format: int = FORMAT
    inputs_digest: str = Field(alias="inputs")  # of everything that went into compiling
    policy: Policy  # without `background` and `traffic`, which are users' messages
    background_digest: str | None
    traffic_digest: str | None = None
    model: ModelRecord
    projection: ProjectionConfig = Field(alias="lens")
    classifier: ClassifierRecord
    languages: LanguageConfig | None = None
    conversation: ConversationConfig = ConversationConfig()
    monitor: LearnedMonitorConfig | MonitorConfig
    thresholds: Thresholds
    guidance: GuidanceConfig | None
    report: Report
    expansion: Expansion
    readings: tuple[ClauseReading, ...] = ()

    @property
    def required_num_layers(self) -> int:
        """How many of the model's lowest layers the gate and the monitor need."""
        return max(max(self.projection.layers) + 1, self.classifier.num_layers)
