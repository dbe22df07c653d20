"""Contextual word states from the frozen lower layers of a sentence encoder."""

import unicodedata
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

from scopeguard.compiler.progress import track_progress
from scopeguard.errors import ModelError
from scopeguard.models.activations import copy_backend_tokenizer, group_by_length
from scopeguard.models.loading import load_cached_first, select_device

CHUNK_SIZE = 254  # tokens; a longer sentence is encoded in chunks
MIN_SENTENCES_FOR_PROGRESS_BAR = 150

Words = tuple[str, ...]


class WordEncoder:
    """Concatenates the hidden states of `layers`, and averages them over the tokens of each word."""

    def __init__(self, model: Any, tokenizer: Any, layers: tuple[int, ...]) -> None:
        model.encoder.layer = model.encoder.layer[: max(layers)]
        self._model = model
        self._tokenizer = tokenizer
        self._backend_tokenizer = copy_backend_tokenizer(tokenizer)
        self._layers = layers

    @torch.no_grad()
    def encode_sentences(self, sentences: Iterable[Words]) -> dict[Words, Tensor]:
        """Return float16 states of shape `[1 + word_count, state_size]` per sentence. Row 0 is the start token's."""
        chunks = [chunk for sentence in dict.fromkeys(sentences) for chunk in self._split_chunks(sentence)]
        batches: Iterable[list[int]] = list(group_by_length([len(token_ids) for _, token_ids, _ in chunks]))
        if len(chunks) >= MIN_SENTENCES_FOR_PROGRESS_BAR:
            batches = track_progress(batches, len(list(batches)), "Encoding sentences")
        states: dict[Words, Tensor] = {}
        for batch in batches:
            batch_states = self._encode_tokens([chunks[index][1] for index in batch])
            for index, token_states in zip(batch, batch_states, strict=True):
                sentence, _, row_indices = chunks[index]
                if sentence not in states:
                    states[sentence] = torch.zeros(1 + len(sentence), token_states.shape[1], dtype=torch.float16)
                rows, token_rows, counts = torch.tensor(row_indices).unique(return_inverse=True, return_counts=True)
                sums = torch.zeros(len(rows), token_states.shape[1])
                sums.index_add_(0, token_rows, token_states[: len(row_indices)])
                states[sentence][rows] = (sums / counts[:, None]).half()
        return states

    def _split_chunks(self, sentence: Words) -> list[tuple[Words, list[int], list[int]]]:
        """Return, for each chunk, `sentence`, the token ids, and the output row of each token but the last."""
        words = list(map(_normalize_word, sentence))
        encoding = self._backend_tokenizer.encode(words, is_pretokenized=True, add_special_tokens=False)
        token_ids = encoding.ids
        rows = [1 + word_index for word_index in encoding.word_ids]
        return [
            (
                sentence,
                [self._tokenizer.cls_token_id, *token_ids[start : start + CHUNK_SIZE], self._tokenizer.sep_token_id],
                [0, *rows[start : start + CHUNK_SIZE]],
            )
            for start in range(0, max(1, len(token_ids)), CHUNK_SIZE)
        ]

    def _encode_tokens(self, rows: list[list[int]]) -> Tensor:
        length = max(map(len, rows))
        input_ids = torch.tensor([row + [self._tokenizer.pad_token_id] * (length - len(row)) for row in rows])
        mask = torch.arange(length) < torch.tensor([[len(row)] for row in rows])
        device = self._model.device
        output = self._model(input_ids=input_ids.to(device), attention_mask=mask.to(device), output_hidden_states=True)
        return torch.cat([output.hidden_states[layer] for layer in self._layers], dim=2).cpu()


def _normalize_word(word: str) -> str:
    """Return `word` as the tokenizer can read it. A pictograph, which is not in its vocabulary, becomes its name."""
    if len(word) == 1 and unicodedata.category(word) == "So":
        return unicodedata.name(word, word)
    return word.replace("\u2019", "'").encode(errors="replace").decode()


@cache
def load_word_encoder(name: str, layers: tuple[int, ...]) -> WordEncoder:
    """Return the encoder with the Hub name `name`. It is loaded once per process."""

    def load_files(source: str) -> WordEncoder:
        model = AutoModel.from_pretrained(source, dtype=torch.float32)
        return WordEncoder(model.to(select_device()).eval(), AutoTokenizer.from_pretrained(source), layers)

    try:
        return load_cached_first(name, load_files)
    except (OSError, ValueError) as error:
        raise ModelError(f"Cannot load {name}, which compiling needs. Check your connection.") from error
