"""The text of a reply that the monitor reads: for JSON, its strings without the syntax."""

import json
import re

from scopeguard.messages import replace_surrogates

_JSON_START = re.compile(r'\s*(?:\{|\[\s*(?:[-\d"{\[\]]|true|false|null))')
_JSON_STRING = re.compile(r'("(?:[^"\\]|\\.)*+")(\s*:)?')  # the second group matches after a key
_IDENTIFIER = re.compile(r"[\w$@.-]{0,40}", re.ASCII)


def starts_like_json(text: str) -> bool:
    """Return whether `text` starts as a JSON object or array does."""
    return _JSON_START.match(text) is not None


def extract_visible_text(text: str) -> str:
    """Return what the reply check reads of `text`.

    For a JSON object or array, that is one line for each string value, and for each key that is not an identifier.
    Any other text, including incomplete JSON, is returned unchanged.
    """
    if not starts_like_json(text):
        return text
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return text
    strings = []
    # The parsed object would lack the earlier values of a repeated key.
    for literal, colon in _JSON_STRING.findall(text):
        string = json.loads(literal)
        if not (colon and _IDENTIFIER.fullmatch(string)):
            strings.append(string)
    return replace_surrogates("\n".join(strings))
