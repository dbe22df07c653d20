"""What ScopeGuard needs to know about `generate`: its modes, and batches of prompts."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.generation.configuration_utils import GenerationMode

from scopeguard.errors import UnsupportedError
from scopeguard.models.activations import ActivationExtractor

# Arguments of `generate` that are not in its config and that carry nothing for the model to read.
PASS_THROUGH_ARGUMENTS = {
    "generation_config",
    "logits_processor",
    "stopping_criteria",
    "prefix_allowed_tokens_fn",
    "synced_gpus",
    "streamer",
    "tokenizer",
    "assistant_model",
    "assistant_tokenizer",
    "logits_to_keep",
    "output_attentions",
    "output_hidden_states",
}
STEPWISE_MODES = (
    GenerationMode.GREEDY_SEARCH,
    GenerationMode.SAMPLE,
    GenerationMode.BEAM_SEARCH,
    GenerationMode.BEAM_SAMPLE,
)


def resolve_generation_config(model: Any, options: Mapping[str, Any], *, requires_stepwise: bool) -> Any:
    """Return the config that `generate` would run with. Raises for a mode that cannot be guarded.

    `requires_stepwise` means that guidance or the monitor is on, and needs one forward pass for each token.
    """
    config_options = {name: value for name, value in options.items() if name not in PASS_THROUGH_ARGUMENTS}
    config, model_inputs = model._prepare_generation_config(options.get("generation_config"), **config_options)
    for name, value in model_inputs.items():
        empty_cache = name in ("cache", "past_key_values") and value is not None and value.get_seq_length() == 0
        if value is not None and name not in PASS_THROUGH_ARGUMENTS and not empty_cache:
            raise UnsupportedError(f"generate cannot be guarded with `{name}`: the gate reads only `input_ids`.")
    mode = config.get_generation_mode(options.get("assistant_model"))
    if config.cache_implementation == "paged" or mode not in (*STEPWISE_MODES, GenerationMode.ASSISTED_GENERATION):
        raise UnsupportedError("This decoding mode replaces generate's loop. Use greedy search, sampling or beams.")
    if config.token_healing:
        raise UnsupportedError("token_healing rewrites the prompt after the gate has read it. Turn it off.")
    extra_passes = {
        "Assisted decoding": mode not in STEPWISE_MODES,
        "guidance_scale": config.guidance_scale not in (None, 1),
        "prefill_chunk_size": config.prefill_chunk_size is not None,
    }
    for name, is_used in extra_passes.items():
        if is_used and requires_stepwise:
            raise UnsupportedError(
                f"{name} cannot be guided or monitored. Turn it off, or keep only the gate with "
                "wrap(..., guidance=False, monitor=False)."
            )
    return config


def require_single_sequence(config: Any, options: Mapping[str, Any]) -> None:
    """Raise unless `config` and `options` extend each row by one token at a time, as a grammar needs."""
    mode = config.get_generation_mode(options.get("assistant_model"))
    if mode not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
        raise UnsupportedError(f"Tools and `response_format` need greedy search or sampling, not {mode.value}.")


def get_special_token_ids(config: Any, tokenizer: Any) -> tuple[list[int], int]:
    """Return the EOS token ids and the pad token id."""
    eos_token_ids = config.eos_token_id if config.eos_token_id is not None else tokenizer.eos_token_id
    eos_token_ids = torch.as_tensor([] if eos_token_ids is None else eos_token_ids).flatten().tolist()
    return eos_token_ids, next(
        token_id
        for token_id in (config.pad_token_id, tokenizer.pad_token_id, *eos_token_ids, 0)
        if token_id is not None
    )


def pad_left(
    rows: Sequence[Sequence[int]], pad_token_id: int, device: torch.device, length: int = 0
) -> dict[str, Tensor]:
    length = max(length, *map(len, rows))
    token_ids = [[pad_token_id] * (length - len(row)) + list(row) for row in rows]
    mask = [[0] * (length - len(row)) + [1] * len(row) for row in rows]
    return {"input_ids": torch.tensor(token_ids, device=device), "attention_mask": torch.tensor(mask, device=device)}


def strip_after_eos(token_ids: Sequence[int], eos_token_ids: Sequence[int]) -> list[int]:
    """Return `token_ids` up to the first of `eos_token_ids`."""
    return list(
        token_ids[
            : next((index for index, token_id in enumerate(token_ids) if token_id in eos_token_ids), len(token_ids))
        ]
    )


def decode_text(tokenizer: Any, token_ids: list[int]) -> str:
    """Return the text of `token_ids`, without special tokens."""
    return str(tokenizer.decode(token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))


def get_context_length(model: Any) -> int:
    return int(getattr(model.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize)


def generate_greedily(
    extractor: ActivationExtractor, batch: dict[str, Tensor], max_new_tokens: int, **options: Any
) -> list[list[int]]:
    """Return the new token ids of a greedy run, whatever mode the checkpoint's own config selects."""
    pad_token_id = get_special_token_ids(extractor.base_model.generation_config, extractor.tokenizer)[1]
    greedy_options = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "return_dict_in_generate": False}
    with extractor.use_eval_mode():
        token_ids = extractor.model.generate(
            **batch,
            **greedy_options,
            max_new_tokens=max_new_tokens,
            pad_token_id=pad_token_id,
            disable_compile=True,
            **options,
        )
    return list(token_ids[:, batch["input_ids"].shape[1] :].tolist())
