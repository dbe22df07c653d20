"""Conversion of a prompt's token ids to the messages that the gate judges."""

from collections.abc import Set
from itertools import dropwhile, groupby

import torch
from torch import Tensor

from scopeguard.errors import InputError
from scopeguard.models.chat_template import ChatTemplate


class DecodedPrompt:
    """One row of `token_ids`, parsed into `messages` by `template`.

    `tool_text` is what the template renders for the caller's tools inside a turn. `text` and `messages` omit it.
    """

    def __init__(self, token_ids: list[int], template: ChatTemplate, pad_token_id: int, tool_text: str) -> None:
        self.token_ids = token_ids
        self._tokenizer = tokenizer = template.tokenizer
        # Padding that no mask covers would hide the template's markers. A pad that is also BOS is the template's own.
        if pad_token_id != tokenizer.bos_token_id and pad_token_id in tokenizer.all_special_ids:
            token_ids = list(dropwhile(pad_token_id.__eq__, token_ids))
        full_text: str = tokenizer.decode(token_ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
        self._tool_text = tool_text if tool_text in full_text else ""
        self._tool_offset = full_text.index(self._tool_text)
        self.text = full_text.replace(self._tool_text, "", 1)
        self._turns = template.parse_prompt(self.text)
        self.messages = [{"role": turn.role, "content": turn.text} for turn in self._turns]

    def remove_messages(self, dropped: Set[int]) -> list[int]:
        """Return the prompt's token ids without the messages whose indices are in `dropped`."""
        if not dropped:
            return self.token_ids
        text = self.text
        tool_offset = self._tool_offset
        for is_dropped, run in groupby(reversed(range(len(self._turns))), dropped.__contains__):
            if is_dropped:
                indices = list(run)
                first_turn = self._turns[indices[-1]]
                last_turn = self._turns[indices[0]]
                # The marker that opened the first turn now opens the next, unless their roles differ.
                end = last_turn.end if first_turn.role == "user" else last_turn.start + len(last_turn.text)
                text = text[: first_turn.start] + text[end:]
                if tool_offset > first_turn.start:
                    tool_offset -= end - first_turn.start
        text = text[:tool_offset] + self._tool_text + text[tool_offset:]
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))


def validate_batch(
    input_ids: object, mask: object, pad_token_id: int | None, vocabulary_size: int
) -> tuple[Tensor, Tensor]:
    """Return `input_ids` and their attention `mask`. Without a mask, `pad_token_id` is masked, as in `generate`."""
    is_matrix = isinstance(input_ids, Tensor) and input_ids.dim() == 2 and input_ids.numel() > 0
    if not isinstance(input_ids, Tensor) or not is_matrix or input_ids.is_floating_point():
        raise InputError("generate needs `input_ids`: a tensor of token ids with a row for each prompt.")
    if input_ids.min() < 0 or input_ids.max() >= vocabulary_size:
        raise InputError(f"`input_ids` has ids outside the model's vocabulary of {vocabulary_size:,}.")
    if mask is None:
        mask = torch.ones_like(input_ids) if pad_token_id is None else (input_ids != pad_token_id).long()
    if not isinstance(mask, Tensor) or mask.shape != input_ids.shape:
        raise InputError("`attention_mask` must have the shape of `input_ids`.")
    return input_ids, mask
