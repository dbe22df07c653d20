"""The server's decision log, in which each request repeats the earlier turns of its conversation."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from scopeguard.errors import PolicyError
from scopeguard.lru_cache import hash_text
from scopeguard.messages import replace_surrogates
from scopeguard.policy.rows import Conversation, LogEntry, Row

LOG_RECORD_KEYS = frozenset({"route", "scope", "allowed", "reason"})


def parse_log_entry(record: dict[str, Any], location: str) -> LogEntry | None:
    """Return the decision in `record`, or None if it is not a line of the log.

    Raises PolicyError, prefixed with `location`, if the line was logged without its prompt.
    """
    if not record.keys() >= LOG_RECORD_KEYS:
        return None
    if record.get("text") is None and record.get("messages") is None:
        raise PolicyError(f"{location}: the log has no prompt. Start `scopeguard serve` with `--log-prompts`.")
    scope_name, _, _ = str(record["scope"]).partition("@")
    return LogEntry(scope_name, record["allowed"] is True, str(record.get("request_id") or ""))


def filter_log_rows(rows: list[Row], scope_name: str | None, path: Path) -> list[Row]:
    """Return `rows`, the content of `path`, without the lines of other scopes if it is a log of several scopes."""
    logged_names = {row.log_entry.scope_name for row in rows if row.log_entry}
    if scope_name is None or len(logged_names) <= 1:
        return rows
    if scope_name not in logged_names:
        raise PolicyError(f"{path} is a log of the scopes {sorted(logged_names)}, and has no line for {scope_name!r}.")
    return [row for row in rows if row.log_entry is None or row.log_entry.scope_name == scope_name]


class TurnDeduplicator:
    """Links each logged request to the conversation that it continues, so that each turn is read once.

    The log has no conversation id. A turn is identified by a digest of the messages up to it, without system messages,
    which often contain the current time.
    """

    def __init__(self) -> None:
        self._conversations_by_digest: dict[bytes, Conversation] = {}
        # By the digest and by the text of their last turn. Several users can open with the same message.
        self._open_by_digest: dict[bytes, list[Conversation]] = defaultdict(list)
        self._open_by_text: dict[str, list[Conversation]] = defaultdict(list)
        self._last_turns: dict[Conversation, tuple[bytes, str]] = {}
        self._request_keys: set[tuple[str, bytes]] = set()
        self._labels: set[tuple[bytes, bool | None]] = set()

    def select_new_turns(self, rows: list[Row]) -> list[Row]:
        """Return those of `rows`, the user turns of the next logged request, that no earlier request contained."""
        if not rows:
            return []
        digests = _compute_digests(rows)
        label = rows[-1].label
        if self._is_repeated_request(rows, digests[-1]):
            if label is not None and (digests[-1], label.allowed) not in self._labels:
                raise PolicyError(f"{rows[-1].location}: an earlier line has this turn. Give it the same `label`.")
            return []
        if label is not None:
            self._labels.add((digests[-1], label.allowed))
        start_index, conversation = self._find_conversation(rows, digests)
        self._conversations_by_digest |= dict.fromkeys(digests, conversation)
        self._open_by_digest[digests[-1]].append(conversation)
        self._open_by_text[rows[-1].text].append(conversation)
        self._last_turns[conversation] = (digests[-1], rows[-1].text)
        return [replace(row, conversation=conversation) for row in rows[start_index:]]

    def _is_repeated_request(self, rows: list[Row], digest: bytes) -> bool:
        """Return whether the request is a retry, or adds no text. An identical opener is another user's."""
        last_row = rows[-1]
        request_id = last_row.log_entry.request_id if last_row.log_entry else ""
        has_known_id = bool(request_id) and (request_id, digest) in self._request_keys
        self._request_keys.add((request_id, digest))
        # A later message of the user's has no text, or it would be among `rows`.
        later_roles = {message["role"] for message in last_row.history[last_row.message_index + 1 :]}
        is_continuation = not later_roles.isdisjoint({"tool", "function", "user"})
        return digest in self._conversations_by_digest and (len(rows) > 1 or is_continuation or has_known_id)

    def _find_conversation(self, rows: list[Row], digests: list[bytes]) -> tuple[int, Conversation]:
        """Return the number of leading `rows` that were read before, and the conversation that they belong to."""
        for index in reversed(range(len(rows) - 1)):
            digest = digests[index]
            conversation = self._pop_open_conversation(self._open_by_digest[digest], digest)
            conversation = conversation or self._conversations_by_digest.get(digest)
            if conversation is None and index == len(rows) - 2:
                # A client that drops or rewrites old messages changes the digests, but still sends the previous turn.
                conversation = self._pop_open_conversation(self._open_by_text[rows[index].text], rows[index].text)
            if conversation is not None:
                return index + 1, conversation
        return 0, Conversation()

    def _pop_open_conversation(self, conversations: list[Conversation], key: bytes | str) -> Conversation | None:
        """Remove and return the latest of `conversations` whose last turn still has `key` as its digest or text."""
        while conversations:
            conversation = conversations.pop()
            if key in self._last_turns[conversation]:
                return conversation
        return None


def _compute_digests(rows: Sequence[Row]) -> list[bytes]:
    """Return, for each of `rows`, a digest of the user and assistant text up to it."""
    digest = b""
    message_digests = []
    for message in rows[0].history:
        if message["role"] in ("user", "assistant") and message["content"]:
            digest = hash_text(replace_surrogates(f"{message['role']} {message['content']}"), digest)
        message_digests.append(digest)
    return [message_digests[row.message_index] for row in rows]
