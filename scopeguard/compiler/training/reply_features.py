"""The token features of given replies, as `generate` would have them."""

from collections.abc import Sequence

from torch import Tensor

from scopeguard.compiler.data.replies import CorpusReply
from scopeguard.compiler.reply_config import TopicalityConfig
from scopeguard.features.projection import FeatureProjection
from scopeguard.models.chat_template import ChatTemplate


def encode_as_generated(
    projection: FeatureProjection, replies: Sequence[CorpusReply], config: TopicalityConfig
) -> list[Tensor]:
    """Return the weighted token features of the start of each of `replies`, encoded after the end of its prompt."""
    template = ChatTemplate(projection.extractor.tokenizer)
    prompt_rows = [
        template.encode_answer_prompt([{"role": "user", "content": reply.request}])[-config.max_prompt_tokens :]
        for reply in replies
    ]
    encodings = projection.extractor.tokenize([reply.text for reply in replies], prefix="")
    reply_rows = [encoding.ids[: config.max_reply_tokens] for encoding in encodings]
    rows = [prompt_ids + reply_ids for prompt_ids, reply_ids in zip(prompt_rows, reply_rows, strict=True)]
    chunk_size = config.max_prompt_tokens + config.max_reply_tokens
    return [
        features[-len(reply_ids) :] * projection.get_token_weights(reply_ids)[:, None]
        for reply_ids, features in zip(
            reply_rows, projection.compute_token_features(rows, projection.full_stage, chunk_size), strict=True
        )
    ]
