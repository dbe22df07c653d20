"""Readers and writers of prompt files and server logs."""

import json

from scopeguard.policy.files import read_turns


def read_labelled(path):
    """Return a (text, label) pair for each user turn in the file at `path`."""
    return [(turn.text, turn.label) for turn in read_turns(path, require_labels=True)]


def write_json_lines(path, records):
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return path


def create_log_record(messages=None, **fields):
    """Return a line of the server's log. Without `messages`, it is one that was written without `--log-prompts`."""
    record = {"route": "chat", "scope": "bank@1", "allowed": False, "reason": "out_of_scope", "uncertain": False}
    if messages is not None:
        user_texts = [message["content"] for message in messages if message["role"] == "user"]
        record |= {"messages": messages, "text": "".join(user_texts[-1:])}
    return record | fields
