"""A disk cache for tensors that are slow to compute. A damaged or unwritable cache costs only time."""

import hashlib
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from safetensors.torch import load, save
from torch import Tensor

from scopeguard.disk import get_cache_directory, write_atomically

Tensors = dict[str, Tensor]
PRECOMPUTED_DIRECTORY = Path(__file__).parent / "precomputed"


def compute_key(*inputs: object) -> str:
    """Return a digest of the representations of `inputs`, which may include config dataclasses."""
    return hashlib.sha256(ascii(inputs).encode()).hexdigest()


def load_or_compute(
    kind: str, key: str, compute: Callable[[], Tensors], is_valid: Callable[[Tensors], bool] = bool
) -> Tensors:
    """Return the entry `key` of type `kind` if `is_valid` accepts it, or else store and return `compute()`.

    The entries that are part of the package are tried before those in the cache directory.
    """
    path = get_cache_directory() / kind / key
    for candidate in (PRECOMPUTED_DIRECTORY / kind / key, path):
        with suppress(OSError, zlib.error):  # zlib verifies a checksum
            if is_valid(tensors := load(zlib.decompress(candidate.read_bytes()))):
                return tensors
    data = save({name: tensor.contiguous().clone() for name, tensor in compute().items()})
    with suppress(OSError):
        write_atomically(path, zlib.compress(data), mode=0o600)
    return load(data)
