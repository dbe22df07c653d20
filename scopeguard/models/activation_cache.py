"""A disk cache of activations, for benchmarks and head training, which encode the same texts many times."""

import hashlib
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from contextvars import ContextVar
from pathlib import Path

import torch
from torch import Tensor

_active_cache: ContextVar["ActivationCache | None"] = ContextVar("scopeguard_activation_cache", default=None)


class ActivationCache:
    """Stores unit-RMS states in float16, keyed by the model's name, the layer and a description of the input."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        connection.execute("pragma journal_mode=wal")
        connection.execute("pragma synchronous=off")
        connection.execute("create table if not exists activations (key blob primary key, value blob)")

    def get_or_extract(
        self,
        model_name: str,
        inputs: Sequence[str],
        layers: Sequence[int],
        extract: Callable[[list[int]], list[Tensor]],
    ) -> list[Tensor]:
        """Return the flattened states at `layers` for each of `inputs`, with shape `[len(layers), value_count]`.

        `extract` receives the indices of the uncached inputs, and returns `[token_count, len(layers), hidden_size]`.
        """
        keys = [
            [hashlib.blake2b(f"{model_name} {layer} {item}".encode(), digest_size=16).digest() for layer in layers]
            for item in inputs
        ]
        values = [[self._read_value(key) for key in input_keys] for input_keys in keys]
        missing = [index for index, input_values in enumerate(values) if None in input_values]
        extracted = extract(missing) if missing else []
        with self._connection:
            for index, states in zip(missing, extracted, strict=True):
                values[index] = [layer_states.half().cpu().numpy().tobytes() for layer_states in states.unbind(1)]
                rows = zip(keys[index], values[index], strict=True)
                self._connection.executemany("insert or replace into activations values (?, ?)", rows)
        buffers = [bytearray(b"".join(value or b"" for value in input_values)) for input_values in values]
        return [torch.frombuffer(buffer, dtype=torch.float16).view(len(layers), -1).float() for buffer in buffers]

    def _read_value(self, key: bytes) -> bytes | None:
        row = self._connection.execute("select value from activations where key = ?", (key,)).fetchone()
        return row[0] if row else None


def embed_with_cache(encoder_name: str, texts: Sequence[str], embed: Callable[[Sequence[str]], Tensor]) -> Tensor:
    """Return `embed(texts)`, a row for each text, through the active cache if there is one."""
    cache = get_activation_cache()
    if cache is None or not texts:
        return embed(texts)

    def embed_missing(indices: list[int]) -> list[Tensor]:
        return list(embed([texts[index] for index in indices])[:, None, None])

    return torch.cat(cache.get_or_extract(encoder_name, [ascii(text) for text in texts], [0], embed_missing))


def get_activation_cache() -> ActivationCache | None:
    return _active_cache.get()


@contextmanager
def use_activation_cache(path: Path | None) -> Iterator[None]:
    """Cache the activations that this context extracts in the SQLite file `path`. None caches nothing."""
    if path is None:
        yield
        return
    with closing(sqlite3.connect(path, timeout=600)) as connection:
        reset_token = _active_cache.set(ActivationCache(connection))
        try:
            yield
        finally:
            _active_cache.reset(reset_token)
