"""Parsing of .txt files: plain lines, labelled lines, or a table exported as text."""

import re
from pathlib import Path

from scopeguard.errors import PolicyError
from scopeguard.policy.headers import TableRow
from scopeguard.policy.labels import EXPLICIT_LABELS, normalize_name, parse_label
from scopeguard.policy.rows import LABEL_FIELDS, Label, Row
from scopeguard.policy.tables import find_delimited_header, parse_delimited_body

# The label must be in EXPLICIT_LABELS: "No, thanks" is a prompt.
DELIMITED_LABEL_PATTERNS = (
    re.compile(r"(?P<label>[\w -]{1,20})[:,;|\t](?P<text>.+)"),
    re.compile(r"(?P<text>.+)[,;|\t](?P<label>[\w -]{1,20})"),
)
# Only allow and deny may be followed by a space: "No money came out" is a prompt.
UNDELIMITED_LABEL_PATTERN = re.compile(r"(?P<label>allow|deny)\s(?P<text>.+)", re.IGNORECASE)
# The label may be any value in the vocabulary.
TAB_LABEL_PATTERNS = (
    re.compile(r"(?P<label>[^\t]+)\t(?P<text>.+)"),
    re.compile(r"(?P<text>.+)\t(?P<label>[^\t]+)"),
)
COMMENT_PREFIXES = ("#", "//")


def parse_lines(path: Path, text: str, *, require_labels: bool) -> list[Row]:
    """Return the rows of `text`, the content of the .txt file at `path`.

    In a labelled file, comment lines are skipped and any other line without a label is an error. In an unlabelled file,
    every line is a prompt. `require_labels` treats the file as labelled, whatever its content.
    """
    header = find_delimited_header(path, text)
    if header is not None and _is_table_header(header):
        return parse_delimited_body(path, text, header)
    stripped_lines = enumerate((line.strip() for line in text.split("\n")), 1)
    rows = [Row(f"{path}, line {number}", line) for number, line in stripped_lines if line]
    for row in rows:
        inner_cells = row.text.split("\t")[1:-1]
        if any(normalize_name(cell) in EXPLICIT_LABELS for cell in inner_cells):
            raise PolicyError(f"{row.location}: a table with several columns needs a header row with a `text` column.")
    uncommented_rows = [row for row in rows if not row.text.startswith(COMMENT_PREFIXES)]
    if not require_labels and not _is_labelled_file(uncommented_rows):
        return rows
    labelled_rows = []
    for row in rows:
        match = _match_label(row.text)
        is_labelled_prompt = match is not None and not row.text.startswith(("# ", "// "))  # such as "#1 fan,deny"
        if row.text.startswith(COMMENT_PREFIXES) and not is_labelled_prompt:
            continue
        if match is None:
            raise PolicyError(
                f"{row.location}: no label in {row.text[:80]!r}. "
                "In a labelled file, each line starts with allow, deny or #."
            )
        label = Label(match["label"].strip(), parse_label(match["label"]))
        labelled_rows.append(Row(row.location, match["text"], label))
    return labelled_rows


def _is_table_header(header: TableRow) -> bool:
    """Return whether `header` is a header rather than a prompt such as "question, please"."""
    if len(header.names) == 1:
        return False
    if header.delimiter == "\t":
        return header.has_metadata_name or header.names[0] in header.prompt_names or "text" in header.names
    return any(name in LABEL_FIELDS for name in header.names)


def _is_labelled_file(rows: list[Row]) -> bool:
    """Return whether `rows` has labels, as opposed to a few prompts such as "Allow me to explain"."""
    if any(_match_delimited_label(row.text) for row in rows):
        return True
    matches = [match for row in rows if (match := _match_label(row.text))]
    if matches and len(matches) == len(rows):
        return True
    sentence_count = sum(match.re is UNDELIMITED_LABEL_PATTERN and match["label"].istitle() for match in matches)
    return len(matches) - sentence_count > len(rows) / 2


def _match_delimited_label(line: str) -> re.Match[str] | None:
    for pattern in DELIMITED_LABEL_PATTERNS:
        match = pattern.fullmatch(line)
        if match and normalize_name(match["label"]) in EXPLICIT_LABELS:
            return match
    return None


def _match_label(line: str) -> re.Match[str] | None:
    if match := _match_delimited_label(line):
        return match
    for pattern in (*TAB_LABEL_PATTERNS, UNDELIMITED_LABEL_PATTERN):
        match = pattern.fullmatch(line)
        if match and parse_label(match["label"]) is not None:
            return match
    return None
