"""The dialogue acts that a scope's projection predicts for messages."""

from collections.abc import Sequence

from scopeguard.scopes.encoders import Encoders
from scopeguard.text.segmentation import segment_message


def predict_act_indices(encoders: Encoders, texts: Sequence[str]) -> list[list[int]]:
    """Return, for each of `texts`, the index of the most probable dialogue act of each of its segments."""
    messages = [[segment.text for segment in segment_message(text)] for text in texts]
    segment_texts = [text for segments in messages for text in segments]
    stage = encoders.projection.full_stage
    act_indices = {
        text: int(stage.compute_dialogue_act_logits(features.pooled).argmax())
        for text, features in zip(segment_texts, encoders.segments.encode_texts(segment_texts), strict=True)
    }
    return [[act_indices[text] for text in segments] for segments in messages]
