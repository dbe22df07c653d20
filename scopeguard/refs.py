"""Names and refs. A ref is `name@version`, or a bare name for the version that was last put in the store."""

import re

from scopeguard.errors import StoreError

NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
NAME_RULE = "use up to 64 letters, digits, hyphens and underscores, starting with a letter or digit"
VERSION = re.compile(r"[1-9][0-9]{0,8}")
_REF = re.compile(f"({NAME.pattern})(?:@({VERSION.pattern}))?")


def parse_ref(ref: str) -> tuple[str, int | None]:
    match = _REF.fullmatch(ref) if isinstance(ref, str) else None
    if match is None:
        raise StoreError(f"{str(ref)[:20]!r} is not a ref. A ref looks like banking or banking@1.")
    return match[1], int(match[2]) if match[2] else None
