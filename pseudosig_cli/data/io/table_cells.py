"""The cells of Excel sheets, and of text with any common separator."""

import csv
import io
import re
import zipfile
from itertools import pairwise

from pseudosig_cli.data.io import limits
from pseudosig_cli.data.io.archives import Entry
from pseudosig_cli.data.io.number_parsing import is_numeric
from pseudosig_cli.data.io.records import ID_KEYS, InvalidRecord
from pseudosig_cli.data.io.unit_parsing import is_unit

SPREADSHEET_SUFFIXES = {".xlsx", ".xlsm", ".xls", ".ods"}
WHITESPACE = " "
SEPARATORS = "\t;,|" + WHITESPACE  # by priority; a comma may be a decimal mark
ID_TITLES = [key.replace("_", "") for key in ID_KEYS] + ["molecule", "compoundid", "compound", "file", "filename"]
KEY_TITLES = {*ID_TITLES, "smiles"}  # identify a header row
SAMPLE_ROW_COUNT = 200

Row = list[str]


def read_cells(entry: Entry) -> tuple[dict[str, list[Row]], str]:
    """Return the rows of each sheet, and the separator, which is empty for a spreadsheet."""
    if entry.suffix in SPREADSHEET_SUFFIXES:
        return _read_sheets(entry), ""
    text = entry.read_text()
    separator = _detect_separator(text)
    rows = _split_text(text, separator)
    _check_quotes(rows, separator)
    return {"": rows}, separator


def normalize_title(title: str) -> str:
    return re.sub(r"[\W_]", "", title.lower())


def get_key_titles(row: Row) -> set[str]:
    return {"smiles" if "smiles" in title else title for title in map(normalize_title, row)} & KEY_TITLES


def _detect_separator(text: str) -> str:
    sample = "\n".join(text.split("\n", SAMPLE_ROW_COUNT)[:SAMPLE_ROW_COUNT])

    def score_separator(separator: str) -> tuple[bool, bool, int]:
        rows = [row for row in _split_text(sample, separator) if row]
        split_rows = [row for row in rows if len(row) > 1]
        if separator == WHITESPACE:  # "a, 1" is comma-separated
            split_rows = [row for row in split_rows if not any(cell.endswith(tuple(SEPARATORS)) for cell in row)]
        number_count = sum(is_numeric(cell.strip()) for row in split_rows for cell in row)
        has_header = any(map(get_key_titles, split_rows)) and len(split_rows) > max(1, len(rows) / 3)
        return has_header, 2 * len(split_rows) > len(rows), -1 if separator == WHITESPACE else number_count

    return max(SEPARATORS, key=score_separator)


def _split_text(text: str, separator: str) -> list[Row]:
    """Split `text` into rows. The last row is empty unless a quote is still open."""
    if separator == WHITESPACE:
        return [_split_words(line) for line in (text + "\n").split("\n")]
    try:
        return list(csv.reader(io.StringIO(text + "\n\n"), delimiter=separator, skipinitialspace=True))
    except csv.Error as error:
        raise InvalidRecord(f"it is not a CSV table ({error}). Check its quotes") from error


def _split_words(line: str) -> Row:
    """Split at whitespace, except inside quotes and before a bracketed unit. A commented header loses its '#'."""
    words = [word.strip('"') for word in re.findall(r'"[^"]*"|\([^()]*\)(?!\S)|\S+', line)]
    if words[:1] == ["#"]:
        return words[1:] if get_key_titles(words[1:2]) else [line]
    cells = words[:1]
    for previous, word in pairwise(words):
        if word[:1] in "([" and previous[:1] not in "([" and is_unit(word[1:-1]):
            cells[-1] += f" {word}"
        else:
            cells.append(word)
    return cells


def _check_quotes(rows: list[Row], separator: str) -> None:
    """Raise if an unmatched quote has merged the following rows into one cell."""
    for row in rows:
        for first_line, *lines in (cell.split("\n") for cell in row if "\n" in cell):
            merged_rows = [cells for line in lines if len(cells := line.split(separator)) >= max(len(row), 2)]
            if row is rows[-1] or any(
                any(map(is_numeric, cells)) or " " not in "".join(cells) for cells in merged_rows
            ):
                raise InvalidRecord(
                    f"the quote before '{first_line[:40]}' in the row of '{row[0][:40]}' is not closed on its line. "
                    "Close or remove it"
                )


def _read_sheets(entry: Entry) -> dict[str, list[Row]]:
    """Return the rows of each nonempty sheet."""
    from python_calamine import CalamineError, CalamineWorkbook

    content = io.BytesIO(entry.stream.read())
    if zipfile.is_zipfile(content):
        limits.check_zip_size(entry.name, zipfile.ZipFile(content), len(content.getbuffer()))
    content.seek(0)
    try:
        book = CalamineWorkbook.from_filelike(content)
        sheets = {name: book.get_sheet_by_name(name, load_merged_cells=False).to_python() for name in book.sheet_names}
    except CalamineError as error:
        raise InvalidRecord(f"it is not a readable spreadsheet ({error}). Save it again, or as CSV") from error
    # Excel stores the id 123 as 123.0.
    return {
        name: [[str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell) for cell in row] for row in rows]
        for name, rows in sheets.items()
        if rows
    }
