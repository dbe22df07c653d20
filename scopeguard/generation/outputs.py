"""Merging of refused and generated rows into the outputs that `generate` returns."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.generation.utils import GenerateBeamDecoderOnlyOutput, GenerateDecoderOnlyOutput


def concatenate_replies(prompts: Tensor, replies: Sequence[list[int]], pad_token_id: int) -> Tensor:
    """Return each prompt as it was given, once for each of its replies, followed by the reply."""
    max_length = max(map(len, replies))
    reply_ids = prompts.new_tensor([reply + [pad_token_id] * (max_length - len(reply)) for reply in replies])
    return torch.cat([prompts.repeat_interleave(len(replies) // len(prompts), 0), reply_ids], 1)


def build_output(
    sequences: Tensor,
    prompt_length: int,
    model_output: Any,
    allowed_indices: list[int],
    is_refused: list[bool],
    config: Any,
    vocabulary_size: int,
) -> Any:
    """Return the `return_dict_in_generate` output for `sequences`, which `is_refused` has an entry for each of.

    `model_output` is the model's output for the prompts at `allowed_indices`, or None if there are none. In the scores
    of a refused row the refusal has probability 1, and its attentions and hidden states are zero.
    """
    sequences_per_prompt = config.num_return_sequences
    rows_per_prompt = max(sequences_per_prompt, config.num_beams)
    reply_ids = sequences[:, prompt_length:]
    row_count = len(sequences) // sequences_per_prompt * rows_per_prompt
    generated_rows = torch.tensor(
        [prompt * rows_per_prompt + offset for prompt in allowed_indices for offset in range(rows_per_prompt)],
        dtype=torch.long,
    )
    generated_sequences = torch.tensor(
        [
            prompt * sequences_per_prompt + offset
            for prompt in allowed_indices
            for offset in range(sequences_per_prompt)
        ],
        dtype=torch.long,
    )
    refused_sequences = torch.tensor(
        [row for row, row_is_refused in enumerate(is_refused) if row_is_refused], dtype=torch.long
    )
    refused_rows = (
        refused_sequences // sequences_per_prompt * rows_per_prompt + refused_sequences % sequences_per_prompt
    )

    def scatter_rows(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return None if value is None else tuple(map(scatter_rows, value))
        scattered = value.new_zeros(row_count, *value.shape[1:])
        scattered[generated_rows] = value
        scattered[refused_rows] = 0
        return scattered

    def build_step_scores(name: str) -> tuple[Tensor, ...] | None:
        if not getattr(config, f"output_{name}"):
            return None
        step_scores = list(scatter_rows(model_output[name])) if model_output is not None else []
        step_scores += [
            torch.zeros(row_count, vocabulary_size, device=sequences.device)
            for _ in range(reply_ids.shape[1] - len(step_scores))
        ]
        for step in range(reply_ids.shape[1]):
            step_scores[step][refused_rows] = -torch.inf
            step_scores[step][refused_rows, reply_ids[refused_sequences, step]] = 0
        return tuple(step_scores[: reply_ids.shape[1]])

    fields = {"sequences": sequences, "scores": build_step_scores("scores"), "logits": build_step_scores("logits")}
    fields |= {name: scatter_rows(getattr(model_output, name, None)) for name in ("attentions", "hidden_states")}
    if config.num_beams == 1:
        return GenerateDecoderOnlyOutput(**fields)  # type: ignore[arg-type]
    beam_indices = torch.full_like(reply_ids, -1)
    sequence_scores = torch.zeros(len(sequences), device=sequences.device)
    if model_output is not None:
        generated_indices = model_output.beam_indices[:, : reply_ids.shape[1]].long()
        beam_indices[generated_sequences, : generated_indices.shape[1]] = torch.where(
            generated_indices < 0, generated_indices, generated_rows.to(generated_indices.device)[generated_indices]
        )
        if model_output.sequences_scores is not None:
            sequence_scores[generated_sequences] = model_output.sequences_scores
    beam_indices[refused_sequences] = refused_rows[:, None].to(sequences.device)
    sequence_scores[refused_sequences] = 0
    fields |= {"beam_indices": beam_indices, "sequences_scores": sequence_scores if config.output_scores else None}
    return GenerateBeamDecoderOnlyOutput(**fields)  # type: ignore[arg-type]
