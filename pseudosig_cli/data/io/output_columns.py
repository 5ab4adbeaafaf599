"""The columns of an output file: titles for those copied from the input, and the text of each cell."""

import json
import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache

import numpy as np
from numpy.typing import NDArray

from pseudosig_cli.data.io.field_annotations import LEGACY_PREDICTION_KEYS, PREDICTION_MARKER, is_marked
from pseudosig_cli.data.io.label_requests import normalize_label_name
from pseudosig_cli.data.io.records import UNIT_SUFFIX
from pseudosig_cli.data.molecules import MoleculeSet, TextArray

INPUT_PREFIX = "input_"
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")  # a spreadsheet would evaluate such a cell
INERT_CELL = re.compile(r"[-+][.,]?\d[\d.,]*([eE][-+]?\d+)?|--?")  # a number, or a dash for a missing one
PLAIN_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]+([eE][-+]?[0-9]+)?)?")  # not a code such as 007 or 1e5
UNQUOTED_VALUE = re.compile(r"[A-Za-z][\w.:/^+-]*")
# ASE converts numbers, booleans and lists of them even inside quotes, but decodes "_JSON ..." as given.
ASE_CONVERTED_VALUE = re.compile(
    r"(?is)_JSON .*|[\s,]*+(?:(?:[-+]?(?:[\d_.]+(?:e[-+]?[\d_]+)?|nan|inf|infinity)|t|f|true|false)(?:[\s,]++|$))*+"
)


class InputColumnNamer:
    """Gives each input column one title in all chunks of a file.

    A title gets INPUT_PREFIX if the output has it too, or if a reader would take it for a prediction,
    as it would "gap (kcal/mol)" beside the predicted "gap". `is_reserved` identifies the format's own keys.
    """

    def __init__(self, target_names: Collection[str], is_reserved: Callable[[str], bool] = lambda _: False) -> None:
        self._target_names = target_names
        self._is_reserved = is_reserved
        self._output_titles = {"id", PREDICTION_MARKER}
        self._titles: dict[str, str] = {}

    def reserve_titles(self, titles: Iterable[str]) -> None:
        self._output_titles.update(map(str.casefold, titles))

    def get_title(self, title: str, other_titles: Collection[str] = ()) -> str:
        """`other_titles` are those of the input's other columns, which keep theirs."""
        if title not in self._titles:
            new_title = title
            while self._is_taken(new_title) or (new_title != title and new_title in other_titles):
                new_title = INPUT_PREFIX + new_title
            self._titles[title] = new_title
        return self._titles[title]

    def rename_columns(self, molecules: MoleculeSet) -> dict[str, TextArray]:
        """Return the prediction marker, then the input's columns. Predictions in the input stay marked."""
        columns = dict(molecules.columns)
        is_legacy = LEGACY_PREDICTION_KEYS.issubset(columns)
        input_markers = columns.pop(PREDICTION_MARKER, [" ".join(columns) if is_legacy else ""] * len(molecules))
        titles = {title: self.get_title(title, columns) for title in columns}

        @cache
        def extend_marker(marker: str) -> str:
            names = set(marker.split())
            marked = [new.partition(" ")[0] for title, new in titles.items() if title.partition(" ")[0] in names]
            return " ".join([*self._target_names, *marked])

        markers = np.array(list(map(extend_marker, input_markers)), dtype=object)
        return {PREDICTION_MARKER: markers} | {titles[title]: cells for title, cells in columns.items()}

    def _is_taken(self, title: str) -> bool:
        key = title.removesuffix(UNIT_SUFFIX)
        marker = " ".join(self._target_names).casefold()
        return (
            title in self._titles.values()
            or key.casefold() in self._output_titles
            or self._is_reserved(key)
            or any(is_marked(name.casefold(), marker) for name in (key, normalize_label_name(key)))
        )


def format_columns(columns: Mapping[str, NDArray], escape: Callable[[str], str]) -> dict[str, list[str]]:
    """Format each column as text, with empty cells for NaN. `escape` is applied to strings."""
    return {title: _format_cells(np.asarray(values), escape) for title, values in columns.items()}


def _format_cells(values: NDArray, escape: Callable[[str], str]) -> list[str]:
    if values.dtype.kind == "f":
        digits = 12 if values.itemsize > 4 else 9  # 12 keep 0.01 meV of a total energy of 1 MeV
        return ["" if math.isnan(value) else f"{value:.{digits}g}" for value in values.tolist()]
    if values.dtype.kind in "biu":
        return [str(value) for value in values.tolist()]
    return [escape(str(value)) if value else "" for value in values.tolist()]


def escape_formula(text: str) -> str:
    return "'" + text if text.startswith(FORMULA_PREFIXES) and not INERT_CELL.fullmatch(text) else text


def quote_text(text: str) -> str:
    """Encode `text` as an extxyz value that readers keep as a string."""
    return quote_key(f"_JSON {json.dumps(text)}" if ASE_CONVERTED_VALUE.fullmatch(text) else text)


def quote_unless_number(text: str) -> str:
    return text if PLAIN_NUMBER.fullmatch(text) else quote_text(text)


def quote_key(text: str) -> str:
    if UNQUOTED_VALUE.fullmatch(text):
        return text
    return '"' + re.sub(r"[\r\n]", " ", re.sub(r'(["\\])', r"\\\1", text)) + '"'
