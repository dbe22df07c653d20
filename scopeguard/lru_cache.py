"""A bounded cache that threads can share."""

import hashlib
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import cachetools

Item = TypeVar("Item")
Value = TypeVar("Value")


def hash_text(text: str, prefix: bytes = b"") -> bytes:
    """Return a short digest of `prefix` and `text`, so that a cache key does not retain the text."""
    return hashlib.blake2b(prefix + text.encode(), digest_size=16).digest()


class LruCache:
    """Holds values up to a total `capacity`, in the unit that `get_size` returns."""

    def __init__(self, capacity: int, get_size: Callable[[Any], int] = lambda value: 1) -> None:
        self._values: cachetools.LRUCache[Hashable, Any] = cachetools.LRUCache(capacity, get_size)
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Any:
        with self._lock:
            return self._values.get(key)

    def put(self, key: Hashable, value: object) -> None:
        with self._lock:
            if self._values.getsizeof(value) <= self._values.maxsize:
                self._values[key] = value

    def get_or_create(self, key: Hashable, create: Callable[[], Value]) -> Value:
        value: Value | None = self.get(key)
        if value is None:
            value = create()
            self.put(key, value)
        return value

    def get_or_create_batch(
        self,
        items: Sequence[Item],
        get_key: Callable[[Item], Hashable],
        create: Callable[[list[Item]], Sequence[Value]],
        is_cacheable: Callable[[Value], bool],
    ) -> list[Value]:
        """Return a value for each of `items`, calling `create` once with the distinct items that are not cached."""
        keys = [get_key(item) for item in items]
        values = {key: self.get(key) for key in keys}
        missing = {key: item for key, item in zip(keys, items, strict=True) if values[key] is None}
        if missing:
            for key, value in zip(missing, create(list(missing.values())), strict=True):
                values[key] = value
                if is_cacheable(value):
                    self.put(key, value)
        return [values[key] for key in keys]

    def clear(self) -> None:
        with self._lock:
            self._values.clear()
