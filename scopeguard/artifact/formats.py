"""Parsing of every artifact format, and the stored names of tensors. Stored bytes are never rewritten."""

import json
from typing import Any

from pydantic import ValidationError

from scopeguard.artifact.manifest import FORMAT, Manifest
from scopeguard.errors import ArtifactError

PROJECTION_PREFIX = "lens."
WEIGHT_SAMPLES_PREFIX = "lens.weights."
FULL_STAGE_PREFIX = "lens.full."
EARLY_STAGE_PREFIX = "lens.quick."
STAGE_WEIGHT = "projection"
STAGE_BIAS = "offset"
STAGE_DIALOGUE_ACT_BIAS = "kind_bias"
TOKEN_WEIGHTS = "lens.token_weights"
KNOWN_WORDS = "lens.words"
SMALL_TALK_WORDS = "lens.small_talk"
REFERENCE_EMBEDDINGS = "lens.canaries"
STEERING_VECTORS = "guidance"
# A probe is stored as `<name>.support` and `<name>.weights`.
GATE_PROBE = "gate"
EARLY_EXIT_PROBE = "quick"
REPLY_PROBE = "reply"


def parse_manifest(data: bytes) -> Manifest:
    """Return the manifest that is stored as `data`, in any supported format."""
    try:
        fields = json.loads(data)
        if fields["format"] not in range(1, FORMAT + 1):
            raise ArtifactError(f"The artifact has format {fields['format']!r}, not {FORMAT}. Upgrade ScopeGuard.")
        if fields["format"] < 3:
            fields = _map_kernel_format(fields)
        return Manifest.model_validate(fields, context={"folder": None})  # an untrusted policy may not read files
    except (ValidationError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise ArtifactError("The artifact's manifest is damaged. Restore it or recompile.") from error


def _map_kernel_format(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the manifest `fields` of format 1 or 2 in the current schema."""
    thresholds = fields["thresholds"]
    classifier_config = {
        "max_off_topic_score": thresholds["foreign"],
        "early_refuse_score": thresholds["quick_refuse"],
        "early_allow_score": thresholds["quick_allow"],
    }
    return fields | {
        "classifier": {"type": "kernel", "config": classifier_config},
        "monitor": {"is_calibrated": fields["guidance"] is not None},
        "thresholds": {"gate": thresholds["gate"], "reply": thresholds["reply"]},
    }
