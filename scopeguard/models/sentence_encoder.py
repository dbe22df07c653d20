"""The small sentence encoder that runs beside the latent probe at inference."""

import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize
from transformers import AutoModel, AutoTokenizer

from scopeguard.errors import ModelError
from scopeguard.models.activation_cache import embed_with_cache
from scopeguard.models.activations import copy_backend_tokenizer, group_by_length
from scopeguard.models.loading import load_cached_first

CHUNK_SIZE = 126  # tokens; a longer text is the mean of its chunks

_loading_lock = threading.Lock()


class SentenceEncoder:
    """A mean-pooling encoder of the BERT family. Unlike `SentenceTransformer`, it truncates nothing."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._model = model
        self._backend_tokenizer = copy_backend_tokenizer(tokenizer)
        self._start_token_id = tokenizer.cls_token_id
        self._end_token_id = tokenizer.sep_token_id
        self.embedding_size: int = model.config.hidden_size

    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        """Return a unit vector on the CPU for each of `texts`."""
        return embed_with_cache(f"chunked {self._model.name_or_path}", texts, self._compute_embeddings)

    @torch.no_grad()
    def _compute_embeddings(self, texts: Sequence[str]) -> Tensor:
        rows = []
        text_indices = []
        for text_index, text in enumerate(texts):
            token_ids = self._backend_tokenizer.encode(text, add_special_tokens=False).ids
            for start in range(0, max(1, len(token_ids)), CHUNK_SIZE):
                rows.append([self._start_token_id, *token_ids[start : start + CHUNK_SIZE], self._end_token_id])
                text_indices.append(text_index)
        sums = torch.zeros(len(texts), self.embedding_size)
        for batch in group_by_length([len(row) for row in rows]):
            length = len(rows[batch[0]])
            input_ids = torch.tensor([rows[index] + [0] * (length - len(rows[index])) for index in batch])
            mask = torch.arange(length) < torch.tensor([[len(rows[index])] for index in batch])
            device = self._model.device
            states = self._model(input_ids=input_ids.to(device), attention_mask=mask.to(device)).last_hidden_state
            row_sums = (states.float().cpu() * mask[..., None]).sum(1)
            sums.index_add_(0, torch.tensor([text_indices[index] for index in batch]), row_sums)
        return normalize(sums, dim=1)


def load_sentence_encoder(name: str, device: torch.device) -> SentenceEncoder:
    """Return the encoder with the Hub name `name` on `device`. It is loaded once per process."""
    with _loading_lock:
        return _load_sentence_encoder(name, device)


@cache
def _load_sentence_encoder(name: str, device: torch.device) -> SentenceEncoder:
    def load_files(source: str) -> SentenceEncoder:
        tokenizer = AutoTokenizer.from_pretrained(source)
        model = AutoModel.from_pretrained(source, dtype=torch.float32)
        return SentenceEncoder(model.to(device).eval(), tokenizer)

    try:
        return load_cached_first(name, load_files)
    except (OSError, ValueError) as error:
        raise ModelError(f"Cannot load the sentence encoder {name!r}. Check your connection.") from error
