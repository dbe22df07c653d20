import zipfile

import pytest
from openpyxl import Workbook
from support.prompt_files import read_labelled

import scopeguard as sg
from scopeguard.limits import MAX_FILE_BYTES
from scopeguard.policy.files import read_prompts


def write_workbook(directory, **sheets):
    workbook = Workbook()
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    path = directory / "prompts.xlsx"
    workbook.save(path)
    return path


def test_workbook_with_title_and_typed_cells(tmp_path):
    rows = [["Prompts"], [], [None, "Text", "Allowed"], [None, "a\nb", True, "=1/0"], [], [None, 12345, 0]]
    path = write_workbook(tmp_path, notes=[["Exported in May"]], data=rows)
    assert read_labelled(path) == [("a\nb", True), ("12345", False)]


@pytest.mark.parametrize(
    ("sheets", "message"),
    [
        ({"allow": [["text"], ["a"]], "deny": [["text"], ["b"]]}, "several sheets"),
        ({"data": [["a"], ["b"]]}, "header row"),
        ({"data": [["text"], ["a"], ["=A2"]]}, "sheet 'data', row 3: .* formula"),
        ({"data": [["text"], ["#NAME?"]]}, "row 2: .* error value"),
        ({"data": [["text", "label"], [], ["a", "deny"]]}, "row 3: labelled 'deny'"),
    ],
)
def test_workbook_error_names_cause(tmp_path, sheets, message):
    with pytest.raises(sg.PolicyError, match=message):
        read_prompts(write_workbook(tmp_path, **sheets), expected_label=True)


def test_size_limit_applies_to_decompressed_workbook(tmp_path):
    path = write_workbook(tmp_path, data=[["text"], ["a"]])
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("padding", bytes(MAX_FILE_BYTES))
    with pytest.raises(sg.PolicyError, match="when decompressed"):
        read_prompts(path)
