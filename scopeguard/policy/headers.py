"""Detection of a table's header row, which may follow title rows."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from scopeguard.policy.labels import normalize_name, parse_label
from scopeguard.policy.rows import CONVERSATION_ID_FIELDS, LABEL_FIELDS, PROMPT_FIELDS, ROLE_FIELDS

MAX_HEADER_SEARCH_ROWS = 10
# Names that confirm a header when they appear next to a prompt column. Label values such as "allow" do not.
METADATA_COLUMNS = frozenset(
    {"id", "category", "intent", "topic", "type", "answer", "response", "note", "notes", "date", "timestamp", "source"}
    | {name for name in LABEL_FIELDS + ROLE_FIELDS if parse_label(name) is None}
    | {name for name in CONVERSATION_ID_FIELDS if name.endswith("id")}
)


@dataclass(frozen=True)
class TableRow:
    """The cells of one row. `number` starts at 1; `delimiter` is empty for a worksheet."""

    number: int
    cells: Sequence[str]
    delimiter: str = ""
    invalid_columns: frozenset[int] = frozenset()  # worksheet cells with an error or an uncomputed formula

    @cached_property
    def names(self) -> list[str]:
        """The normalized cells, up to the last non-empty one."""
        names = [normalize_name(cell) for cell in self.cells]
        while names and not names[-1]:
            names.pop()
        return names

    @cached_property
    def prompt_names(self) -> list[str]:
        """The elements of `names` that are prompt column names."""
        return [name for name in self.names if name in PROMPT_FIELDS]

    @property
    def has_metadata_name(self) -> bool:
        """Whether a cell is a common name of a metadata column."""
        return not METADATA_COLUMNS.isdisjoint(self.names)


def find_header(interpretations: Iterable[Sequence[TableRow]]) -> TableRow | None:
    """Return the header row, or None if no row names a prompt column.

    `interpretations` holds the table's first non-empty rows once per candidate delimiter, in order of preference.
    """
    candidates = [row for rows in interpretations for row in rows if row.prompt_names and not _is_data_row(row, rows)]
    if not candidates:
        return None
    candidates.sort(key=lambda row: (row.number, -len(row.names)))
    header = candidates[0]
    for candidate in candidates[1:]:
        if _is_title_of(header, candidate):
            header = candidate
    return header


def _is_title_of(title: TableRow, header: TableRow) -> bool:
    """Return whether `title` is a title such as "Prompts" above the real `header`."""
    if "text" in title.names or title.has_metadata_name:
        return False
    if len(title.names) > 1 and title.delimiter != header.delimiter:
        return False
    is_plural = title.prompt_names[0].endswith("s")
    if len(header.names) > len(title.names):
        return is_plural or "text" in header.names or header.has_metadata_name
    return is_plural and len(title.names) == 1 and header.names == ["text"]


def _is_data_row(row: TableRow, rows: Sequence[TableRow]) -> bool:
    """Return whether the prompt column name in `row` is a value, such as the category "question"."""
    if len(row.names) == 1 or row.has_metadata_name:
        return False
    if row.names[0].isdigit():
        return True
    prompt_index = row.names.index(row.prompt_names[0])
    row_numbers = {other_row.number for other_row in rows}
    for other_row in rows:
        if len(other_row.names) != len(row.names) or other_row.names == row.names:
            continue
        if other_row.names[prompt_index] == row.names[prompt_index] and row.names[0]:
            return True
        is_contiguous = row_numbers.issuperset(range(other_row.number, row.number))
        if other_row.number < row.number and is_contiguous and _has_only_column_names(other_row):
            return True
    return False


def _has_only_column_names(row: TableRow) -> bool:
    """Return whether `row` has the form of a header. The first cell may be empty, as for a DataFrame index."""
    return all(row.names[1:]) and not any(re.search(r"\d\d|:", cell) for cell in row.cells)
