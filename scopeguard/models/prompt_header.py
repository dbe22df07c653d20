"""The header of a rendered prompt: the system text, tool schemas and metadata before the first turn."""

import re
from collections.abc import Collection, Iterable, Mapping

_ROLE_WORD = re.compile(r"\w*")


class PromptHeader:
    """Finds the header in a template's prompts. No typed text precedes the first turn, so the header is trusted.

    Args:
        special_tokens: The tokenizer's special tokens.
        role_markers: The text between two turns, by the role of the second.
        prefixes: What the template renders between BOS and a first user text, under several options.
    """

    def __init__(self, special_tokens: Collection[str], role_markers: Mapping[str, str], prefixes: Iterable[str]):
        tokens = sorted(special_tokens, key=len, reverse=True)
        self._token_pattern = re.compile("|".join(map(re.escape, tokens)) or "(?!)")
        self.turn_openers = {role: self._remove_turn_end(marker) for role, marker in role_markers.items()}
        self._end_pattern = self._compile_end_pattern()
        self._starts = tuple({start for start in map(self._find_start, prefixes) if start})

    def find_end(self, prompt: str, offset: int) -> int | None:
        """Return the end of the header that starts at `offset` in `prompt`, or None if there is none."""
        if not prompt.startswith(self._starts, offset):
            return None
        match = self._end_pattern.search(prompt, offset)
        return match.start() if match else None

    def _remove_turn_end(self, marker: str) -> str:
        """Return the part of `marker` that opens a turn, without the special token that ends the previous one."""
        tokens = list(self._token_pattern.finditer(marker))
        if len(tokens) < 2:
            return marker
        return marker[tokens[1].start() :]

    def _compile_end_pattern(self) -> re.Pattern[str]:
        """Return the pattern of the special token that opens any turn but a system turn."""
        user_opener = self.turn_openers["user"]
        patterns = set()
        for opener in self.turn_openers.values():
            token = self._token_pattern.search(opener)
            if token is None:
                return re.compile("(?!)")
            # Unless a role's name follows the token, "system" there is a user's first word.
            is_role_named = f"{token[0]}user" in user_opener
            patterns.add(re.escape(token[0]) + ("(?!system|developer)" if is_role_named else ""))
        return re.compile("|".join(patterns))

    def _find_start(self, prefix: str) -> str | None:
        """Return the special token and the role that open the header of `prefix`, or None if it has no header."""
        token = self._token_pattern.match(prefix)
        end = self._end_pattern.search(prefix)
        if token is None or end is None or end.start() == 0:
            return None
        role = _ROLE_WORD.match(prefix, token.end())
        return token[0] + (role[0] if role else "")
