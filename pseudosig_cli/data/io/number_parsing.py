"""Numbers in Fortran, Mathematica and locale-specific notation."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

MISSING_VALUES = {"", "na", "n/a", "#n/a", "<na>", "nan", "none", "null", "-", "--", "?", "–", "—"}
NUMERIC_TEXT = re.compile(r"[-+−–]?[.,]?\d[\d.,'’ \u00a0\u202f]*([eEdD][-+−]?\d+)?")
DECIMAL_POINT = re.compile(r"[-+]?[\d,]*\.\d+([eE][-+]?\d+)?")
DECIMAL_COMMA = re.compile(r"[-+]?(\d*|\d{1,3}([. '’]\d{3})+),\d+([eE][-+]?\d+)?")
GROUPED_BY_COMMA = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
GROUPED_BY_POINT = re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+")
GROUPED_BY_SPACE = re.compile(r"[-+]?\d{1,3}([ '’]\d{3})+(\.\d*)?")
TO_ASCII = str.maketrans("−–\u00a0\u202f", "--  ")


def parse_fortran_float(text: str) -> float:
    """Parse a float, including 1.5D-3 and Mathematica's 1.5*^-3 as found in QM9."""
    return float(text.lower().replace("*^", "e").replace("d", "e").replace("−", "-"))


def parse_label_value(value: Any) -> float:
    """Return a finite number, or NaN for a missing value. Raise ValueError for anything else."""
    if isinstance(value, str):
        if "_" in value:  # `float` would read 1_5 as 15
            raise ValueError(value)
        value = math.nan if value.strip().lower() in MISSING_VALUES else parse_fortran_float(value)
    if math.isinf(value):
        raise ValueError(value)
    return float(value)


def is_numeric(text: str) -> bool:
    """Whether `text` is a number in any locale."""
    return bool(NUMERIC_TEXT.fullmatch(text))


def find_decimal_marks(cells: Iterable[str]) -> set[str]:
    """Return the characters that some cell uses unambiguously as its decimal mark."""
    marks = set()
    for cell in (cell.translate(TO_ASCII) for cell in cells):
        if DECIMAL_POINT.fullmatch(cell) and not GROUPED_BY_POINT.fullmatch(cell):
            marks.add(".")
        elif DECIMAL_COMMA.fullmatch(cell) and not GROUPED_BY_COMMA.fullmatch(cell):
            marks.add(",")
    return marks


def normalize_numbers(column: Sequence[str], *, prefer_decimal_comma: bool = False) -> list[str]:
    """Rewrite the numbers of a table column for `float`, leaving ambiguous ones unparsable.

    `prefer_decimal_comma` decides a column in which every cell is like 1,234.
    """
    marks = find_decimal_marks(column)
    has_decimal_commas = marks == {","} or (not marks and prefer_decimal_comma)

    def normalize_cell(cell: str) -> str:
        if has_decimal_commas and DECIMAL_COMMA.fullmatch(cell):
            return re.sub("[. '’]", "", cell).replace(",", ".")
        if has_decimal_commas and GROUPED_BY_POINT.fullmatch(cell):
            return f"{cell} (among decimal commas)"
        if GROUPED_BY_SPACE.fullmatch(cell) or (marks == {"."} and GROUPED_BY_COMMA.fullmatch(cell)):
            return re.sub("[, '’]", "", cell)
        return cell

    return [normalize_cell(cell.translate(TO_ASCII)) for cell in column]
