"""The layout of tables as people save them: title rows, unit rows, notes, several tables in a sheet."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, count

from pseudosig_cli.data.io.archives import Entry
from pseudosig_cli.data.io.number_parsing import MISSING_VALUES, find_decimal_marks, is_numeric, normalize_numbers
from pseudosig_cli.data.io.records import Field, InvalidRecord
from pseudosig_cli.data.io.table_cells import (
    ID_TITLES,
    SAMPLE_ROW_COUNT,
    WHITESPACE,
    Row,
    get_key_titles,
    normalize_title,
    read_cells,
)
from pseudosig_cli.data.io.unit_parsing import is_unit
from pseudosig_cli.events import MessageEvent, emit_event

SMILES_TITLE = re.compile(r"(iso(meric)?|can(on(ical)?)?|cx|std|standard(ized)?|rdkit)?smiles(string|code)?")


@dataclass(frozen=True)
class Table:
    name: str  # the file, and the sheet and table number if there are several
    header: Row
    units: Row  # from the unit row; empty strings without one
    rows: list[Row]  # each as long as the header
    caption: str  # the sheet name, title rows, comments and notes
    prefer_decimal_comma: bool

    def find_id_column(self) -> int | None:
        titles = [normalize_title(title) for title in self.header]
        return next((titles.index(title) for title in ID_TITLES if title in titles), None)

    def get_column_indices(self) -> dict[str, int]:
        """Return the index of each titled column except "id". A repeated title is numbered: "a", "a.1"."""
        indices: dict[str, int] = {}
        for index, title in enumerate(self.header):
            candidates = chain([title], (f"{title}.{number}" for number in count(1)))
            if title and (title.lower() != "id" or index != self.find_id_column()):
                indices[next(each for each in candidates if each not in indices)] = index
        return indices

    def extract_fields(self, *excluded_columns: int | None) -> tuple[tuple[Field, ...], list[tuple[str, ...]]]:
        """Return the other titled columns as fields, and their values in each row."""
        indices = [index for index, title in enumerate(self.header) if title and index not in excluded_columns]
        columns = [
            normalize_numbers([row[index] for row in self.rows], prefer_decimal_comma=self.prefer_decimal_comma)
            for index in indices
        ]
        fields = tuple(Field(self.header[index], self.units[index], caption=self.caption) for index in indices)
        return fields, list(zip(*columns, strict=True)) if columns else [()] * len(self.rows)


def read_tables(entry: Entry) -> list[Table]:
    """Return every table of a file: one per sheet, or more where a sheet has several different headers."""
    sheets, separator = read_cells(entry)
    tables = []
    for sheet_name, rows in sheets.items():
        name = f"{entry.name}, sheet '{sheet_name}'" if len(sheets) > 1 else entry.name
        sections = list(_split_sections([[cell.strip() for cell in row] for row in rows]))
        for number, (title_rows, header, body) in enumerate(sections, start=1):
            table_name = f"{name}, table {number}" if len(sections) > 1 else name
            if title := next((title for title in header if "\ufffd" in title), None):  # as in (°C) from Windows Excel
                text = f"{table_name} is not UTF-8, so the title '{title}' lost a character. Save it as CSV UTF-8."
                emit_event(MessageEvent(text))
            tables.append(_build_table(table_name, [[sheet_name], *title_rows], header, body, separator))
        if not sections and len(sheets) > 1:
            emit_event(MessageEvent(f"{name} was not read: it has no rows under a header."))
    if not tables:
        raise InvalidRecord("it has no rows under a header row. Add a first row with the column titles")
    return tables


def _count_filled(row: Row) -> int:
    return sum(map(bool, row))


def _is_text_row(row: Row) -> bool:
    return not any(is_numeric(cell) or (cell and cell.lower() in MISSING_VALUES) for cell in row)


def _has_unit_cell(row: Row) -> bool:
    return any(is_unit(_strip_brackets(cell)) for cell in row)


def _strip_brackets(cell: str) -> str:
    return re.sub(r"^[(\[](.*)[)\]]$", r"\1", cell)


def _find_first_header(rows: list[Row]) -> int | None:
    """Return the index of the first header among `rows`, which may start with titles and key-value lines."""
    counts = sorted(filter(None, map(_count_filled, rows)))
    if not counts:
        return None
    typical_count = counts[len(counts) // 2]
    indices = [index for index, row in enumerate(rows) if _count_filled(row) >= min(typical_count, 2) or any(row[1:])]
    text_indices = [index for index in indices if _is_text_row(rows[index])]
    data_start = next((index for index in indices if index not in text_indices), len(rows))
    # Free text can contain separators and words such as "name", but an empty row usually ends it.
    after_empty_row = [index for index in text_indices if 0 < index == data_start - 1 and not any(rows[index - 1])]
    named = [index for index in indices if get_key_titles(rows[index])]
    has_smiles = any("smiles" in get_key_titles(rows[index]) for index in named)
    if after_empty_row and not has_smiles and not _has_unit_cell(rows[after_empty_row[0]]):
        return after_empty_row[0]
    full = [index for index in text_indices if len(rows[index]) >= typical_count <= _count_filled(rows[index]) + 1]
    candidates = [index for index in named if index in text_indices] or named
    return next(iter(candidates or [index for index in full if not rows[index][0].startswith("# ")] or full), None)


def _starts_new_table(row: Row, header: Row) -> bool:
    if not _is_text_row(row):
        return False
    data_cells = [cell for cell in row if "smiles" in cell.lower() and cell not in header]  # such as "invalid_smiles"
    cells = [cell for cell in row if cell not in data_cells or SMILES_TITLE.fullmatch(normalize_title(cell))]
    if not (titles := get_key_titles(cells)):
        return False
    header_titles = get_key_titles(header)
    # A data row can hold a word such as "molecule", but then it repeats no title or lacks a value.
    return bool(titles & header_titles) or (
        ("smiles" in titles or "smiles" not in header_titles) and _count_filled(row) >= _count_filled(header)
    )


def _split_sections(rows: list[Row]) -> Iterator[tuple[list[Row], Row, list[Row]]]:
    """Yield the title rows, header and body of each table in a sheet."""
    start = _find_first_header(rows[:SAMPLE_ROW_COUNT])
    if start is None:
        return
    title_rows = rows[:start]
    header = rows[start]
    body: list[Row] = []
    for row in filter(any, rows[start + 1 :]):
        if row[0].startswith("#") and (_count_filled(row) == 1 or len(row) > len(header)):
            title_rows = [*title_rows, row]
        elif not _starts_new_table(row, header):
            body.append(row)
        else:
            # Without numbers or SMILES, the section was a title block such as "Name,A. Author".
            if body and ("smiles" in get_key_titles(header) or not all(map(_is_text_row, body))):
                yield title_rows, header, body
            else:
                title_rows = [*title_rows, header, *body]
            header = row
            body = []
    if body:
        yield title_rows, header, body


def _build_table(name: str, title_rows: list[Row], header: Row, body: list[Row], separator: str) -> Table:
    width = len(header)
    titled_width = max(index for index, title in enumerate(header, start=1) if title)
    for row in body:
        # An unquoted decimal comma moves the fraction into the next column.
        if any(row[width:]) or (separator == "," and any(map(str.isdecimal, row[titled_width:]))):
            raise InvalidRecord(
                f"the row '{(separator or ',').join(row)[:60]}' has more cells than the {titled_width} titles. "
                "Give every column a title, and put quotes around cells that contain the separator"
            )
        if separator == WHITESPACE and 1 < len(row) < width:
            raise InvalidRecord(
                f"the row '{' '.join(row)[:60]}' has {len(row)} of {width} cells, and spaces do not show which are "
                "empty. Write NaN in empty cells, or save the table as CSV"
            )
    # A row of dashes is a rule, or a unit row without units.
    rows = [(row + [""] * width)[:width] for row in body if width == 1 or "".join(row).strip("-–—:")] or [[""] * width]
    units = _parse_unit_row(header, rows[:SAMPLE_ROW_COUNT])
    # Spreadsheets separate with semicolons in the locales whose decimal mark is the comma.
    cells = list(chain.from_iterable(rows)) if separator == ";" else []
    prefer_decimal_comma = "." not in find_decimal_marks(cells) and any(
        "," in cell and is_numeric(cell) for cell in cells
    )
    notes = [row for row in rows if width > 1 and (not row[0] or _count_filled(row) == 1) and _is_text_row(row)]
    remarks = [cell for row in rows[:SAMPLE_ROW_COUNT] for cell in row if re.search(r"\bin \w", cell)]  # "in hartree"
    caption = " ".join(filter(None, chain(*title_rows, *notes, remarks)))
    return Table(name, header, units, rows[any(units) :], caption, prefer_decimal_comma)


def _parse_unit_row(header: Row, rows: list[Row]) -> Row:
    """Return the unit of each numeric column if the first of `rows` is a unit row, and otherwise empty strings."""
    units = [""] * len(header)
    if any(
        is_numeric(cell) or (cell and "smiles" in title.lower()) for cell, title in zip(rows[0], header, strict=True)
    ):
        return units
    for index, unit in enumerate(map(_strip_brackets, rows[0])):
        if is_unit(unit) and not get_key_titles([header[index]]) and any(is_numeric(row[index]) for row in rows):
            units[index] = unit
    return units
