"""Parsing of delimited text, and conversion of a table's rows to prompts."""

import csv
import io
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from scopeguard.errors import PolicyError
from scopeguard.policy.headers import MAX_HEADER_SEARCH_ROWS, TableRow, find_header
from scopeguard.policy.labels import normalize_name
from scopeguard.policy.rows import LABEL_FIELDS, Row, select_label, select_prompt_index, select_role

DELIMITERS = ",;\t|"


def parse_delimited_text(path: Path, text: str) -> list[Row]:
    """Return the rows of `text`, the content of the .csv or .tsv file at `path`."""
    header = find_delimited_header(path, text)
    if header is None:
        raise PolicyError(f"{path} needs a header row with a `text` column. For one prompt per line, name it .txt.")
    return parse_delimited_body(path, text, header)


def find_delimited_header(path: Path, text: str) -> TableRow | None:
    """Return the header row of `text`, which also determines the delimiter. The suffix of `path` breaks ties."""
    delimiters = DELIMITERS
    if path.suffix.lower() == ".tsv":
        delimiters = "\t" + DELIMITERS.replace("\t", "")
    return find_header(_parse_first_rows(text, delimiter) for delimiter in delimiters)


def parse_delimited_body(path: Path, text: str, header: TableRow) -> list[Row]:
    """Return the rows of `text`, the content of the file at `path`, that follow `header`."""
    return convert_table(header, _iterate_body(path, text, header), f"{path}, line")


def convert_table(header: TableRow, body: Iterable[TableRow], location_prefix: str) -> list[Row]:
    """Return one Row per row of `body`, except repetitions of `header`.

    `location_prefix` precedes the row number in error messages.
    """
    names = [normalize_name(cell) for cell in header.cells]
    prompt_index = select_prompt_index(names, f"{location_prefix} {header.number}")
    assert prompt_index is not None  # find_header returns only rows with a prompt column
    required_columns = {prompt_index} | {index for index, name in enumerate(names) if name in LABEL_FIELDS}
    rows = []
    for table_row in body:
        location = f"{location_prefix} {table_row.number}"
        if table_row.invalid_columns & required_columns:
            raise PolicyError(
                f"{location}: the prompt or label is an error value or a formula without a saved result. "
                "Replace it with text."
            )
        if table_row.names == header.names:
            continue
        cells = [*table_row.cells, *[""] * (len(names) - len(table_row.cells))]
        fields = list(zip(names, cells, strict=False))
        _, prompt = fields.pop(prompt_index)
        rows.append(Row(location, prompt, select_label(fields), select_role(fields), fields))
    return rows


def _parse_first_rows(text: str, delimiter: str) -> list[TableRow]:
    """Return up to MAX_HEADER_SEARCH_ROWS non-empty rows of `text`, numbered by their last line."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    non_empty_rows = (cells for cells in reader if "".join(cells).strip(DELIMITERS + " "))
    rows = []
    with suppress(csv.Error):  # `delimiter` is only a candidate; _iterate_body reports errors for the selected one
        for cells in islice(non_empty_rows, MAX_HEADER_SEARCH_ROWS):
            rows.append(TableRow(reader.line_num, cells, delimiter))
    return rows


def _iterate_body(path: Path, text: str, header: TableRow) -> Iterator[TableRow]:
    lines = islice(io.StringIO(text), header.number, None)
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    line_number = header.number + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header.cells) :]):
                raise PolicyError(
                    f"{path}, line {line_number}: more cells than the header. Quote text that has {header.delimiter!r}."
                )
            yield TableRow(line_number, cells, header.delimiter)
            line_number = header.number + reader.line_num + 1
    except csv.Error as error:
        raise PolicyError(f"{path}, line {line_number}: {error}. Check the quotes.") from error
