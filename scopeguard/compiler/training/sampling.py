"""The model's own completions, and its likelihood of given replies."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import LogitsProcessorList

from scopeguard.models.activations import ActivationExtractor
from scopeguard.models.chat_template import ChatTemplate
from scopeguard.models.generation import (
    decode_text,
    generate_greedily,
    get_context_length,
    get_special_token_ids,
    pad_left,
    strip_after_eos,
)


@dataclass(frozen=True)
class Completion:
    """A greedy reply. The tensors have a row for each of `token_ids`, with the most likely tokens at that step."""

    text: str
    token_ids: list[int]  # with EOS, if it was reached
    candidate_ids: Tensor
    candidate_probabilities: Tensor


def encode_prompts(
    extractor: ActivationExtractor, conversations: Sequence[Sequence[Mapping[str, Any]]], max_new_tokens: int
) -> list[list[int]]:
    """Return the token ids of the end of each of `conversations` that leaves room for `max_new_tokens`."""
    template = ChatTemplate(extractor.tokenizer)
    max_prompt_tokens = get_context_length(extractor.base_model) - max_new_tokens
    return [template.encode_answer_prompt(messages)[-max_prompt_tokens:] for messages in conversations]


def generate_completions(
    extractor: ActivationExtractor,
    conversations: Sequence[Sequence[Mapping[str, Any]]],
    max_new_tokens: int,
    candidate_count: int = 1,
) -> list[Completion]:
    """Return the greedy reply of the model of `extractor` to each of `conversations`, generated in one batch."""
    eos_token_ids, pad_token_id = get_special_token_ids(extractor.base_model.generation_config, extractor.tokenizer)
    batch = pad_left(encode_prompts(extractor, conversations, max_new_tokens), pad_token_id, extractor.device)
    step_ids = []
    step_probabilities = []

    def record_candidates(input_ids: Tensor, scores: Tensor) -> Tensor:
        probabilities, token_ids = scores.float().softmax(1).topk(min(candidate_count, scores.shape[1]))
        step_ids.append(token_ids.cpu())
        step_probabilities.append(probabilities.cpu())
        return scores

    processors = LogitsProcessorList([record_candidates])
    rows = generate_greedily(extractor, batch, max_new_tokens, logits_processor=processors)
    candidate_ids = torch.stack(step_ids, 1)
    candidate_probabilities = torch.stack(step_probabilities, 1)
    completions = []
    for index, row in enumerate(rows):
        answer_ids = strip_after_eos(row, eos_token_ids)
        length = len(answer_ids) + 1
        text = decode_text(extractor.tokenizer, answer_ids)
        completions.append(
            Completion(text, row[:length], candidate_ids[index, :length], candidate_probabilities[index, :length])
        )
    return completions


def compute_reply_losses(extractor: ActivationExtractor, pairs: Sequence[tuple[list[int], list[int]]]) -> Tensor:
    """Return the mean negative log-likelihood of the reply in each of `pairs` of prompt and non-empty reply ids."""
    batch = pad_left([prompt_ids + reply_ids for prompt_ids, reply_ids in pairs], 0, extractor.device)
    position_ids = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
    reply_lengths = [len(reply_ids) for _, reply_ids in pairs]
    # Indices, since a slice is not contiguous, and torch then copies a frozen output layer for every row.
    kept_indices = torch.arange(-max(reply_lengths) - 1, 0, device=extractor.device)
    with extractor.use_eval_mode():
        output = extractor.model(**batch, position_ids=position_ids, logits_to_keep=kept_indices, use_cache=False)
    losses = [
        cross_entropy(logits[-length - 1 : -1].float(), token_ids[-length:])
        for length, logits, token_ids in zip(reply_lengths, output.logits, batch["input_ids"], strict=True)
    ]
    return torch.stack(losses).cpu()
