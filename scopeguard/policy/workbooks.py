"""Parsing of .xlsx workbooks."""

import io
import warnings
import zipfile
from contextlib import closing
from pathlib import Path
from typing import Any

from openpyxl import load_workbook
from openpyxl.utils.escape import unescape

from scopeguard.errors import PolicyError
from scopeguard.limits import MAX_FILE_BYTES
from scopeguard.policy.headers import MAX_HEADER_SEARCH_ROWS, TableRow, find_header
from scopeguard.policy.rows import Row
from scopeguard.policy.tables import convert_table


def parse_workbook(path: Path, data: bytes) -> list[Row]:
    """Return the rows of the one visible sheet with a prompt column. `data` is the content of the file at `path`."""
    try:
        sheets = _load_sheets(path, data)
    except PolicyError:
        raise
    except Exception as error:  # openpyxl propagates the exceptions of its ZIP, XML and value parsers
        raise PolicyError(f"{path} is not a valid .xlsx workbook, or it has a password: {error}.") from error
    headers = {}
    for title, rows in sheets.items():
        if header := find_header([rows[:MAX_HEADER_SEARCH_ROWS]]):
            headers[title] = header
    if not headers:
        raise PolicyError(f"{path} needs a visible sheet whose header row has a `text` column.")
    if len(headers) > 1:
        raise PolicyError(f"{path} has prompts in several sheets: {list(headers)}. Save each sheet as its own file.")
    title, header = headers.popitem()
    body = [row for row in sheets[title] if row.number > header.number]
    return convert_table(header, body, f"{path}, sheet {title!r}, row")


def _load_sheets(path: Path, data: bytes) -> dict[str, list[TableRow]]:
    """Return the non-empty rows of each visible sheet, by sheet title."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_FILE_BYTES:
            raise PolicyError(f"{path} is larger than the limit of {MAX_FILE_BYTES // 2**20} MB when decompressed.")
    with (
        warnings.catch_warnings(action="ignore", category=UserWarning),  # about unsupported styles and extensions
        closing(load_workbook(io.BytesIO(data), read_only=True, data_only=True)) as value_workbook,
        closing(load_workbook(io.BytesIO(data), read_only=True)) as formula_workbook,
    ):
        return {
            sheet.title: _load_rows(sheet, formula_workbook[sheet.title])
            for sheet in value_workbook.worksheets
            if sheet.sheet_state == "visible"
        }


def _load_rows(value_sheet: Any, formula_sheet: Any) -> list[TableRow]:
    # Some exporters declare dimensions that are too small, and openpyxl would stop reading there.
    value_sheet.reset_dimensions()
    formula_sheet.reset_dimensions()
    rows = []
    for number, (value_cells, formula_cells) in enumerate(zip(value_sheet.rows, formula_sheet.rows, strict=True), 1):
        cells = [_format_value(cell.value) for cell in value_cells]
        invalid_columns = frozenset(
            index for index, cell in enumerate(value_cells) if _is_invalid_cell(cell, formula_cells[index])
        )
        if invalid_columns or any(cell.strip() for cell in cells):
            rows.append(TableRow(number, cells, invalid_columns=invalid_columns))
    return rows


def _is_invalid_cell(value_cell: Any, formula_cell: Any) -> bool:
    # A formula whose saved result is the empty string has data_type "str".
    has_no_result = value_cell.value is None and value_cell.data_type != "str"
    return bool(value_cell.data_type == "e" or (formula_cell.data_type == "f" and has_no_result))


def _format_value(value: object) -> str:
    if value is None:
        return ""
    return unescape(str(value)).replace("\r\n", "\n")
