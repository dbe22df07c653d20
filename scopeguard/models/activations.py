"""Extraction of activations by a forward pass that stops at the deepest requested layer."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from scopeguard.errors import ModelError
from scopeguard.models.activation_cache import get_activation_cache
from scopeguard.models.hooks import activate_hooks, install_dispatchers, normalize_rms
from scopeguard.models.layers import find_layers, get_base_model

MAX_BATCH_TOKENS = 1536
MAX_BATCH_PADDING = 32  # tokens; more padding than this costs more than another forward pass

LayerStates = dict[int, Tensor]  # by layer index, each `[row_count, token_count, hidden_size]`

_training_mode_lock = threading.RLock()


class _StopForward(Exception):
    """Aborts the forward pass."""


class ActivationExtractor:
    """Extracts the activations of `model`. Any number of extractors and threads may share a model.

    `layers` is the path of the decoder layers, for a model in which they cannot be found.
    """

    def __init__(self, model: Any, tokenizer: Any, layers: str | None = None) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.base_model = get_base_model(model)
        self.layers = find_layers(model, layers)
        self.hidden_size: int = self.base_model.config.get_text_config().hidden_size
        # The first state of a sequence is an outlier whatever its token, so every row starts with this one.
        candidates = (tokenizer.bos_token_id, tokenizer.eos_token_id, 0)
        self._start_token_id: int = next(token_id for token_id in candidates if token_id is not None)
        self._backend_tokenizer = copy_backend_tokenizer(tokenizer)
        install_dispatchers(self.layers)

    @property
    def device(self) -> torch.device:
        device: torch.device = self.base_model.device
        return device

    def tokenize(self, texts: Sequence[str], prefix: str = " ") -> list[Any]:
        """Return a `tokenizers` encoding of each of `texts` after `prefix`, which the offsets include."""
        if len(texts) == 1:
            return [self._backend_tokenizer.encode(prefix + texts[0], add_special_tokens=False)]
        return list(self._backend_tokenizer.encode_batch([prefix + text for text in texts], add_special_tokens=False))

    def extract_features(
        self,
        rows: Sequence[Sequence[int]],
        layers: Sequence[int],
        transform: Callable[[Tensor], Tensor],
        chunk_size: int,
        chunk_overlap: int,
    ) -> Iterator[tuple[int, Tensor]]:
        """Yield each row's index and `transform` of its concatenated states at `layers`, in any order.

        Rows are split into chunks of `chunk_size` tokens that overlap by `chunk_overlap`, so time is linear in the
        length of a row, and the model's context length does not limit it.
        """
        step = chunk_size - chunk_overlap
        chunks = [
            (row_index, start)
            for row_index, row in enumerate(rows)
            for start in range(0, max(1, len(row) - chunk_overlap), step)
        ]
        incomplete_rows: dict[int, dict[int, Tensor]] = {}
        for batch in group_by_length([min(chunk_size, len(rows[index]) - start) for index, start in chunks]):
            batch_chunks = [chunks[chunk_index] for chunk_index in batch]
            states = self.extract_states(
                [rows[index][start : start + chunk_size] for index, start in batch_chunks], layers
            )
            batch_features = transform(concatenate_layers(states, layers))
            for (row_index, start), features in zip(batch_chunks, batch_features, strict=True):
                row_length = len(rows[row_index])
                row_chunks = incomplete_rows.setdefault(row_index, {})
                row_chunks[start] = features[min(start, chunk_overlap) : row_length - start]
                if len(row_chunks) * step >= row_length - chunk_overlap:
                    del incomplete_rows[row_index]
                    yield row_index, torch.cat([row_chunks[key] for key in sorted(row_chunks)])

    def extract_states(
        self,
        rows: Sequence[Sequence[int]],
        layers: Sequence[int],
        should_stop: Callable[[LayerStates], bool] | None = None,
    ) -> LayerStates:
        """Run one forward pass over `rows` of token ids, padded on the right, and return the states at `layers`.

        `should_stop` receives the states so far after each of `layers`, and may end the pass early.
        """
        cache = get_activation_cache()
        if cache is None or should_stop is not None or not all(rows):
            return self.run_forward(rows, layers, should_stop, {})

        def extract_missing(indices: list[int]) -> list[Tensor]:
            states = self.run_forward([rows[index] for index in indices], layers, None, {})
            batch = concatenate_layers(states, layers).unflatten(2, (len(layers), -1))
            return [row_states[: len(rows[index])] for index, row_states in zip(indices, batch, strict=True)]

        inputs = [str(list(row)) for row in rows]
        cached = cache.get_or_extract(self.base_model.name_or_path, inputs, layers, extract_missing)
        row_states = [states.unflatten(1, (-1, self.hidden_size)).transpose(0, 1) for states in cached]
        return dict(zip(layers, pad_sequence(row_states, batch_first=True).unbind(2), strict=True))

    def run_forward(
        self,
        rows: Sequence[Sequence[int]],
        layers: Sequence[int],
        should_stop: Callable[[LayerStates], bool] | None,
        model_inputs: dict[str, Tensor],
    ) -> LayerStates:
        """Like `extract_states`, with no cache and with further `model_inputs`, which cover the start token too."""
        max_length = max(map(len, rows))
        padding = [self._start_token_id]
        input_ids = torch.tensor([[*padding, *row] + padding * (max_length - len(row)) for row in rows])
        layer_states: LayerStates = {}

        def record_states(layer_index: int, states: Tensor) -> None:
            layer_states[layer_index] = states[:, 1:]
            if len(layer_states) == len(hooks) or (should_stop is not None and should_stop(layer_states)):
                raise _StopForward

        hooks = {self.layers[index]: partial(record_states, index) for index in layers}
        # Attention is causal, so padding on the right needs no mask.
        with torch.no_grad(), self.use_eval_mode(), activate_hooks(hooks), suppress(_StopForward):
            self.base_model(input_ids=input_ids.to(self.device), use_cache=False, **model_inputs)
            raise ModelError("The model ran without calling ScopeGuard's hooks, so the request was not checked.")
        return layer_states

    @contextmanager
    def use_eval_mode(self) -> Iterator[None]:
        """Temporarily switch off training mode, since dropout would make verdicts random."""
        with _training_mode_lock:
            if self.base_model.training or self.layers[0].training:
                training_modules = [module for module in self.base_model.modules() if module.training]
                self.base_model.eval()
                try:
                    yield
                finally:
                    for module in training_modules:
                        module.training = True
                return
        yield


def concatenate_layers(states: LayerStates, layers: Sequence[int]) -> Tensor:
    """Return the unit-RMS states at `layers`, concatenated to shape `[..., len(layers) * hidden_size]`."""
    device = states[layers[0]].device
    return normalize_rms(torch.stack([states[index].to(device) for index in layers], -2)).flatten(-2)


def copy_backend_tokenizer(tokenizer: Any) -> Any:
    """Return a private copy, since any thread may set the caller's tokenizer to truncate or pad."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        raise ModelError("ScopeGuard needs a tokenizer that is backed by the `tokenizers` library.")
    copy = type(backend).from_str(backend.to_str())
    copy.no_truncation()
    copy.no_padding()
    return copy


def group_by_length(lengths: list[int]) -> Iterator[list[int]]:
    """Yield batches of indices into `lengths`, longest first."""
    batch: list[int] = []
    padding_count = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if batch:
            max_length = lengths[batch[0]]
            padding_count += max_length - lengths[index]
            if padding_count > MAX_BATCH_PADDING or (len(batch) + 1) * (max_length + 1) > MAX_BATCH_TOKENS:
                yield batch
                batch = []
                padding_count = 0
        batch.append(index)
    if batch:
        yield batch
