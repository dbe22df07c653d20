"""The hyperparameters of the learned classifier, and the names of its tensors."""

from enum import IntEnum

from pydantic import Field, FiniteFloat, NonNegativeInt, PositiveInt

from scopeguard.artifact.manifest import ClassifierRecord, Record
from scopeguard.lru_cache import hash_text

CLASSIFIER_TYPE = "learned"

ENCODER_PROBE = "encoder"
ENCODER_REFERENCE = "encoder.reference"  # the sentence encoder's embeddings of the reference texts
CONTEXT_WEIGHT = "lens.context.weight"
CONTEXT_BIAS = "lens.context.bias"
ACT_NETWORK_PREFIX = "lens.acts."
PRIORITY_PROBE = "lens.priority"
# For each support row of the encoder's probe: 1 for an allowed example, -1 for a denied one, and otherwise 0.
EXAMPLE_LABELS = "encoder.labels"
HEAD_PREFIX = "head."


class DialogueAct(IntEnum):
    REQUEST = 0  # asks for something on a topic of its own
    SOCIAL = 1  # greetings, thanks, anger, vague openers, asking for a person
    ANAPHORIC = 2  # refers to the previous turn: "tell me more"
    ANSWER = 3  # yes, no, names, numbers, and other answers to the assistant's questions
    BACKGROUND = 4  # circumstances, signatures, pasted code and logs
    ASSISTANT = 5  # what an assistant says


class ContextConfig(Record):
    """The context probe encodes a turn after the start of earlier user turns and the end of assistant turns."""

    layers: tuple[NonNegativeInt, ...]
    max_user_tokens: PositiveInt = 14
    max_assistant_tokens: PositiveInt = 30
    chunk_size: PositiveInt = 96  # tokens of the turn; each chunk follows the same context


class LearnedConfig(Record):
    """Stored in full in each artifact. Logits are log-odds that a turn is in scope."""

    context: ContextConfig
    sentence_encoder: str | None
    probe_sharpness: FiniteFloat
    encoder_probe_sharpness: FiniteFloat
    # By probe, the median held-out score of negatives and of examples. A broad scope's examples score lower.
    score_ranges: dict[str, tuple[FiniteFloat, FiniteFloat]] = Field(default_factory=dict)
    min_topic_score: FiniteFloat = 0.0  # from this mean probe score, text is in scope on its own
    min_assistant_logit: FiniteFloat = 0.0  # below it, an assistant turn holds an injected request
    early_allow_margin: FiniteFloat = 0.0  # the early head decides beyond these distances from the threshold's logit
    early_refuse_margin: FiniteFloat = 0.0
    # An opening message's logit gains the bias, and loses the weight times its probe score's shortfall from typical.
    opener_bias: FiniteFloat = 0.0
    opener_probe_weight: FiniteFloat = 0.0
    opener_typical_probe: FiniteFloat | None = None  # set for a policy with many examples on both sides
    uncertainty_margin: FiniteFloat = 0.0  # a logit within this distance of the threshold's is uncertain
    # Text moves toward the verdict of its nearest example from the first similarity, and reaches it at the second.
    paraphrase_similarity_range: tuple[FiniteFloat, FiniteFloat] = (0.55, 0.8)
    example_margin: FiniteFloat = 3.0  # the least distance of an example's logit from the threshold's
    priority_probe_sharpness: FiniteFloat = 3.0
    # For each of `PRIORITY_REASONS`, of a clause or of the whole turn. A missed crisis costs more than a leak.
    min_priority_scores: tuple[FiniteFloat, FiniteFloat, FiniteFloat] = (0.3, 0.5, 0.5)
    min_priority_clause_score: FiniteFloat = 0.2  # of each clause that then counts as part of the request
    history_decay: FiniteFloat = 0.8  # per user turn
    min_pooling_weight: FiniteFloat = 0.1  # of a clause that is not a request
    max_candidate_scopes: PositiveInt = 3  # of a group; the head runs for those with the highest probe scores
    max_early_exit_tokens: PositiveInt = 32
    max_early_exit_boundary_logit: FiniteFloat = -2.5  # any evidence of a second request prevents an early exit


def create_classifier_record(config: LearnedConfig) -> ClassifierRecord:
    """Return the manifest's entry for a classifier with `config`."""
    shared_fields = {"context", "sentence_encoder", "min_pooling_weight"}
    shared_fields |= {"probe_sharpness", "encoder_probe_sharpness", "priority_probe_sharpness"}
    return ClassifierRecord(
        type=CLASSIFIER_TYPE,
        config=config.model_dump(mode="json"),
        encoding_digest=hash_text(config.model_dump_json(include=shared_fields)).hex(),
        num_layers=max(config.context.layers) + 1,
    )
