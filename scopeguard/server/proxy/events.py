"""Parsing of server-sent events."""

import json
from collections.abc import AsyncIterator
from dataclasses import dataclass

from scopeguard.server.fields import JsonObject


@dataclass(frozen=True)
class Event:
    """An event called `name`, whose JSON data is `body`. That is None for `[DONE]`."""

    body: JsonObject | None
    name: str | None = None


async def parse_events(chunks: AsyncIterator[bytes]) -> AsyncIterator[Event]:
    """Yield the events in the byte `chunks` of a response.

    Lines are split as bytes, because `aiter_lines` also splits at U+2028 and U+0085, which a reply may contain.
    """
    partial_line = b""
    data_lines: list[bytes] = []
    name = None
    async for chunk in chunks:
        *lines, partial_line = (partial_line + chunk).split(b"\n")
        for line in lines:
            field, _, value = line.rstrip(b"\r").partition(b":")
            if field == b"data":
                data_lines.append(value)
            elif field == b"event":
                name = value.strip().decode()
            elif not line.strip():
                if data := b"\n".join(data_lines).strip():
                    yield Event(None if data == b"[DONE]" else dict(json.loads(data)), name)
                data_lines = []
                name = None
