"""Decoding of text that is hidden in a message as base64, hex or Unicode tag characters."""

import base64
import json
from collections.abc import Iterator
from contextlib import suppress

import regex

from scopeguard.text.normalization import remove_obfuscation

_TAGS = regex.compile(r"\U0001f3f4[\U000e0061-\U000e007a]{5}\U000e007f|([\U000e0020-\U000e007e])")  # a flag, or a tag
_ENCODED = regex.compile(r"[A-Za-z0-9+/_-]{12,}(?:(?<=\S{60})\r?\n[A-Za-z0-9+/]+(?![^\r\n=]))*")
_JSON_STRING = regex.compile(r'"(?:[^"\\]|\\.)*+"')


def find_encoded_text(message: str) -> Iterator[tuple[int, int, str]]:
    """Yield the start offset, the end offset and the decoded text of each encoded run in `message`."""
    tags = [match for match in _TAGS.finditer(message) if match[1]]
    if tags:
        yield tags[0].start(), tags[-1].end(), "".join(chr(ord(tag[1]) - 0xE0000) for tag in tags)
    for match in _ENCODED.finditer(message):
        for decode in (bytes.fromhex, lambda run: base64.urlsafe_b64decode(run + "==")):
            with suppress(ValueError):
                text = decode(match[0]).decode()
                if " " in text and "".join(text.split()).isprintable():
                    yield *match.span(), text


def reveal_text(message: str) -> str:
    """Return `message` with its case and layout but no obfuscation, followed by the text that is encoded in it."""
    decoded_texts = [text for _, _, text in find_encoded_text(message)]
    return "\n".join(remove_obfuscation(text)[0] for text in [message, *decoded_texts])


def find_json_strings(text: str) -> list[str] | None:
    """Return the keys and values of a JSON object that have several words, or None if `text` is no JSON object."""
    try:
        if not isinstance(json.loads(text), dict):
            return None
    except (ValueError, RecursionError):
        return None
    strings = (json.loads(literal) for literal in _JSON_STRING.findall(text))
    return [string for string in strings if len(string.split()) > 1]
