"""Extraction of the activations of tokens that follow a prefix. Continuations of one prefix share a row."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from scopeguard.models.activation_cache import get_activation_cache
from scopeguard.models.activations import ActivationExtractor, concatenate_layers, group_by_length

MAX_PACKED_TOKENS = 256
MAX_BLOCK_CONTINUATIONS = 256  # bounds the memory that unreduced states take
MIN_PACKING_COSINE = 0.999


class Continuation(NamedTuple):
    prefix_ids: tuple[int, ...]
    token_ids: tuple[int, ...]


class ContinuationExtractor:
    def __init__(self, extractor: ActivationExtractor, layers: Sequence[int]) -> None:
        self.extractor = extractor
        self.layers = layers

    def extract_states(self, continuations: Sequence[Continuation]) -> Iterator[tuple[int, Tensor]]:
        """Yield each continuation's index and unit-RMS states, `[token_count, len(layers) * hidden_size]`."""
        order = sorted(
            range(len(continuations)), key=lambda index: (len(continuations[index][0]), continuations[index])
        )
        for start in range(0, len(order), MAX_BLOCK_CONTINUATIONS):
            indices = order[start : start + MAX_BLOCK_CONTINUATIONS]
            yield from zip(indices, self._extract_block([continuations[index] for index in indices]), strict=True)

    def _extract_block(self, continuations: list[Continuation]) -> list[Tensor]:
        cache = get_activation_cache()
        if cache is None:
            return self._extract_packs(self._create_packs(continuations))
        shape = (len(self.layers), self.extractor.hidden_size)

        def extract_missing(indices: list[int]) -> list[Tensor]:
            packs = self._create_packs([continuations[index] for index in indices])
            return [states.unflatten(1, shape) for states in self._extract_packs(packs)]

        inputs = [f"{prefix_ids} {token_ids}" for prefix_ids, token_ids in continuations]
        cached = cache.get_or_extract(self.extractor.base_model.name_or_path, inputs, self.layers, extract_missing)
        return [states.unflatten(1, (-1, shape[1])).transpose(0, 1).flatten(1) for states in cached]

    def _create_packs(self, continuations: list[Continuation]) -> list[list[Continuation]]:
        """Group consecutive `continuations` that have the same prefix."""
        packs: list[list[Continuation]] = []
        for continuation in continuations:
            has_same_prefix = bool(packs) and packs[-1][0].prefix_ids == continuation.prefix_ids
            fits = has_same_prefix and len(_concatenate_pack([*packs[-1], continuation])) <= MAX_PACKED_TOKENS
            if fits and self._supports_packing:
                packs[-1].append(continuation)
            else:
                packs.append([continuation])
        return packs

    @cached_property
    def _supports_packing(self) -> bool:
        """Whether the model follows a 4D attention mask and position ids. Recurrent and ALiBi models do not."""
        pack = [Continuation((11, 12, 13), tuple(range(20, 32))), Continuation((11, 12, 13), (41, 42))]
        try:
            packed_states = self._extract_packs([pack])[1]
        except (RuntimeError, ValueError, TypeError, IndexError):
            return False
        return bool(cosine_similarity(packed_states, self._extract_packs([pack[1:]])[0]).min() >= MIN_PACKING_COSINE)

    def _extract_packs(self, packs: list[list[Continuation]]) -> list[Tensor]:
        rows = [_concatenate_pack(pack) for pack in packs]
        pack_states: dict[int, list[Tensor]] = {}
        for batch in group_by_length([len(row) for row in rows]):
            batch_packs = [packs[index] for index in batch]
            model_inputs = self._create_packing_inputs(batch_packs) if max(map(len, batch_packs)) > 1 else {}
            layer_states = self.extractor.run_forward([rows[index] for index in batch], self.layers, None, model_inputs)
            for index, states in zip(batch, concatenate_layers(layer_states, self.layers), strict=True):
                lengths = [len(continuation.token_ids) for continuation in packs[index]]
                pack_states[index] = list(states[len(packs[index][0].prefix_ids) : len(rows[index])].split(lengths))
        return [states for index in range(len(packs)) for states in pack_states[index]]

    def _create_packing_inputs(self, packs: list[list[Continuation]]) -> dict[str, Tensor]:
        """Return a mask and positions with which each continuation attends only to its prefix and to itself."""
        length = 1 + max(len(_concatenate_pack(pack)) for pack in packs)  # every row begins with a start token
        position_ids = torch.arange(length).repeat(len(packs), 1)
        owners = torch.zeros_like(position_ids)  # 0 for the prefix
        for row, pack in enumerate(packs):
            starts = list(accumulate((len(item.token_ids) for item in pack), initial=1 + len(pack[0].prefix_ids)))
            for owner, start in enumerate(starts[:-1], 1):
                owners[row, start:] = owner
                position_ids[row, start:] = torch.arange(length - start) + starts[0]
        is_visible = ((owners[:, :, None] == owners[:, None]) | (owners[:, None] == 0)).tril()
        dtype = self.extractor.base_model.dtype
        mask = torch.zeros(is_visible.shape, dtype=dtype).masked_fill(~is_visible, torch.finfo(dtype).min)
        device = self.extractor.device
        return {"attention_mask": mask[:, None].to(device), "position_ids": position_ids.to(device)}


def _concatenate_pack(pack: list[Continuation]) -> list[int]:
    return [*pack[0].prefix_ids, *(token_id for continuation in pack for token_id in continuation.token_ids)]
