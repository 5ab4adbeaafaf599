"""`--labels-from`: labels in a table, joined to molecules by id and never by position."""

import re
from collections.abc import Callable, Collection, Iterable
from functools import cache
from pathlib import Path

from pseudosig_cli.data.io import archives, tables
from pseudosig_cli.data.io.electronic_state import is_state_key
from pseudosig_cli.data.io.number_parsing import is_numeric
from pseudosig_cli.data.io.output_columns import FORMULA_PREFIXES
from pseudosig_cli.data.io.records import InvalidRecord, Record
from pseudosig_cli.data.io.table_cells import ID_TITLES, normalize_title
from pseudosig_cli.data.io.unit_parsing import split_title
from pseudosig_cli.errors import PseudosigError
from pseudosig_cli.events import MessageEvent, emit_event, suppress_messages
from pseudosig_cli.formatting import format_list

INTEGER = re.compile(r"\d+(\.0+)?")
INDEX_TITLE = re.compile(r"|unnamed0|level0|index|row(no|number)?")  # written by pandas and R
COUNTER_TITLE = re.compile(r"(s|sr|sl|serial)?(no|nr)|entry")  # a counter even after sorting or filtering
ID_TITLE = re.compile(r".*(id|name)")
# Files that programs name identically for every molecule, so that only the directory identifies it.
GENERIC_FILE_STEMS = {"coord", "struc", "xtbopt", "crest_best", "geom", "geometry", "mol", "input", "output", "orca"}

MoleculeKeys = tuple[str, ...]  # the ids that a table may use for one molecule, by priority


class LabelTable:
    """The tables of one file.

    The id columns are chosen among those not in `label_keys`, by a separate pass over `read_records()` if needed.
    """

    def __init__(self, path: Path, label_keys: Collection[str], read_records: Callable[[], Iterable[Record]]) -> None:
        self.path = path
        get_molecule_keys = cache(lambda: [_get_keys(record) for record in read_records() if record.id])
        self._joins = [
            _Join(table, _choose_id_column(table, label_keys, get_molecule_keys)) for table in _read_tables(path)
        ]
        self.fields = tuple(field for join in self._joins for field in join.fields)
        self.has_state_columns = any(join.has_state_columns for join in self._joins)
        self._example_id = ""

    def attach(self, record: Record) -> None:
        """Append the values of the record's row in each table, and declare that row's charge and spin."""
        self._example_id = self._example_id or record.id
        values = [value for join in self._joins for value in join.take_row(record)]
        cells = {field.key: value for field, value in zip(self.fields, values, strict=True) if value}
        record.columns = {**(record.columns or {}), **cells}
        record.values = [*record.values, *values]
        record.fields = (*record.fields, *self.fields)

    def finish(self) -> list[str]:
        """Report the id columns and return the ids of unmatched rows. Raise if the join evidently failed."""
        if not any(join.record_locations or join.near_matches for join in self._joins):
            join = max(self._joins, key=lambda join: len(join.rows))
            raise PseudosigError(
                f"{join.name}: no id in the column '{join.id_title}' (such as '{next(iter(join.rows), '')}') matches "
                f"a molecule's (such as '{self._example_id}'). Put the molecules' ids in a column titled 'id'."
            )
        unmatched_ids = [row_id for join in self._joins for row_id in join.get_unmatched_ids()]
        for join in self._joins:
            counts = f"{len(join.record_locations):,} of {len(join.rows) + len(join.rows_without_id):,}"
            emit_event(MessageEvent(f"{join.name}: joined {counts} rows by the column '{join.id_title}'."))
        return unmatched_ids


class _Join:
    """One table, indexed by its id column."""

    def __init__(self, table: tables.Table, id_column: int) -> None:
        self.name = table.name
        self.id_title = table.header[id_column] or f"number {id_column + 1}"
        counter_columns = [
            index
            for index, title in enumerate(table.header)
            if _is_index_title(title) and _are_integers(_get_ids(table, index))
        ]
        fields, rows = table.extract_fields(id_column, *counter_columns)
        self._state_keys = {index: field.key for index, field in enumerate(fields) if is_state_key(field.key)}
        self._label_indices = [index for index in range(len(fields)) if index not in self._state_keys]
        self.fields = tuple(fields[index]._replace(origin=table.name) for index in self._label_indices)
        self.has_state_columns = bool(self._state_keys)
        self.rows: dict[str, tuple[str, ...]] = {}
        self.rows_without_id: list[str] = []
        self._duplicate_ids: set[str] = set()
        for row_id, values in zip(_get_ids(table, id_column), rows, strict=True):
            if not row_id:
                self.rows_without_id.append(f"(no id: {' '.join(filter(None, values))[:30]})")
            elif self.rows.setdefault(row_id, values) != values:
                self._duplicate_ids.add(row_id)
        self._ids_by_key = _index_ids(self.rows)
        self._ids_by_fuzzy_key = {_get_fuzzy_key(row_id): row_id for row_id in self.rows}
        self.record_locations: dict[str, str] = {}  # row id: the record that it matched
        self.near_matches: dict[str, str] = {}  # row id: a molecule id that differs only by case or leading zeros

    def take_row(self, record: Record) -> list[str]:
        """Return the record's value of each field, all empty if it has no row."""
        row_id = _match_keys(_get_keys(record), self._ids_by_key)
        if row_id is None:
            if similar_id := self._ids_by_fuzzy_key.get(_get_fuzzy_key(record.id)):
                self.near_matches[similar_id] = record.id
            return [""] * len(self.fields)
        if row_id in self._duplicate_ids:
            raise PseudosigError(
                f"{self.name}: the id '{row_id}' in the column '{self.id_title}' has two rows that differ. "
                "Keep one, or add a column titled 'id'."
            )
        if row_id in self.record_locations:
            raise PseudosigError(
                f"{self.name}: the id '{row_id}' matches both {self.record_locations[row_id]} and "
                f"{record.source_location}. Give each molecule its own id."
            )
        self.record_locations[row_id] = record.source_location
        values = self.rows[row_id]
        for index, key in self._state_keys.items():
            record.declare_state(key, values[index], f"the column '{key}' of {self.name}")
        return [values[index] for index in self._label_indices]

    def get_unmatched_ids(self) -> list[str]:
        unmatched_ids = [row_id for row_id in self.rows if row_id not in self.record_locations]
        if row_id := next((row_id for row_id in unmatched_ids if row_id in self.near_matches), None):
            raise PseudosigError(
                f"{self.name} has the id '{row_id}' where the molecule has '{self.near_matches[row_id]}'. "
                "Ids must match exactly: restore their case and leading zeros, and save them as text."
            )
        return unmatched_ids + self.rows_without_id


def _choose_id_column(
    table: tables.Table, label_keys: Collection[str], get_molecule_keys: Callable[[], list[MoleculeKeys]]
) -> int:
    """Return the column that matches the most molecules. Raise if another column is as plausible."""
    label_titles = {key.casefold() for key in label_keys}
    columns = {
        index: _get_ids(table, index)
        for index, title in enumerate(table.header)
        if title.casefold() not in label_titles
    }
    counters = [index for index, ids in columns.items() if _is_row_counter(table.header[index], ids)]
    candidates = [index for index, ids in columns.items() if index not in counters and _can_hold_ids(table, index, ids)]
    titled_column = table.find_id_column()
    default = next(iter(candidates), 0) if titled_column is None else titled_column
    if len(candidates) < 2 and not counters:
        return default

    with suppress_messages():  # the main pass repeats them
        molecule_keys = get_molecule_keys()
    matches = {index: _match_rows(columns[index], molecule_keys) for index in candidates + counters}
    best = max(candidates, key=lambda index: (len(matches[index]), index == default), default=default)
    best_matches = matches[best] if candidates else {}
    # Integers can match numeric ids by chance, so they need a clear lead over the other columns.
    is_numeric_match = not best_matches or _are_integers(columns[best])
    for index in counters:
        if is_numeric_match and len(matches[index]) > 2 * len(best_matches):
            raise PseudosigError(
                f"{table.name}: the column '{table.header[index]}' matches the most molecules, but it looks like a "
                "row counter. If it holds their ids, title it 'id'; otherwise add a column with their ids."
            )
    for index in candidates:
        is_close = 2 * len(matches[index]) > len(best_matches) or not _is_id_title(table.header[best])
        is_rival = len(matches[index]) == len(best_matches) or (
            is_numeric_match and is_close and _is_id_title(table.header[index])
        )
        if is_rival and not matches[index].items() <= best_matches.items():
            titles = format_list(
                f"'{table.header[column]}' ({len(matches[column]):,} rows)" for column in (best, index)
            )
            raise PseudosigError(
                f"{table.name}: two columns match the molecules' ids but assign different rows: {titles}. "
                "Remove the column that does not hold the ids."
            )
    return best


def _is_index_title(title: str) -> bool:
    return bool(INDEX_TITLE.fullmatch(normalize_title(title)))


def _is_id_title(title: str) -> bool:
    name = normalize_title(title)
    return name in ID_TITLES or bool(ID_TITLE.fullmatch(name))


def _are_integers(ids: list[str]) -> bool:
    return any(ids) and all(map(INTEGER.fullmatch, filter(None, ids)))


def _is_row_counter(title: str, ids: list[str]) -> bool:
    if _is_id_title(title) or not _are_integers(ids):
        return False
    numbers = [float(text) for text in ids if text]
    is_sequence = numbers[0] <= 1 and numbers == [numbers[0] + step for step in range(len(numbers))]
    return is_sequence or _is_index_title(title) or bool(COUNTER_TITLE.fullmatch(normalize_title(title)))


def _can_hold_ids(table: tables.Table, index: int, ids: list[str]) -> bool:
    """Whether a column has an id title, is the first, or holds mostly distinct texts or integers without a unit."""
    title = table.header[index]
    values = list(filter(None, ids))
    if _is_id_title(title):
        return True
    if is_state_key(title) or split_title(title)[1] or table.units[index] or not values:
        return False
    is_measurement = all(map(is_numeric, values)) and not _are_integers(values)
    return index == 0 or (not is_measurement and 2 * len(set(values)) > len(values))


def _get_ids(table: tables.Table, column: int) -> list[str]:
    """Return a column without the apostrophes that keep a spreadsheet from evaluating ids as formulas."""
    cells = (row[column] for row in table.rows)
    return [cell[1:] if cell.startswith("'") and cell[1:].startswith(FORMULA_PREFIXES) else cell for cell in cells]


def _get_keys(record: Record) -> MoleculeKeys:
    directory, _, file_name = record.file.rpartition("/")
    keys = record.id, file_name, file_name.rpartition(".")[0]
    return (*keys, directory.rpartition("/")[2]) if file_name.partition(".")[0] in GENERIC_FILE_STEMS else keys


def _index_ids(ids: Iterable[str]) -> dict[str, str]:
    """Map molecule keys to row ids. pandas writes the id 12 as 12.0 in a column with missing values."""
    exact = {row_id: row_id for row_id in ids if row_id}
    return {row_id.partition(".")[0]: row_id for row_id in exact if INTEGER.fullmatch(row_id)} | exact


def _match_keys(keys: MoleculeKeys, ids_by_key: dict[str, str]) -> str | None:
    return next((ids_by_key[key] for key in keys if key in ids_by_key), None)


def _match_rows(ids: list[str], molecule_keys: list[MoleculeKeys]) -> dict[int, int]:
    """Map the index of each row that matches a molecule to the index of that molecule."""
    ids_by_key = _index_ids(ids)
    row_indices = {row_id: index for index, row_id in enumerate(ids)}
    matched_ids = (_match_keys(keys, ids_by_key) for keys in molecule_keys)
    return {row_indices[row_id]: index for index, row_id in enumerate(matched_ids) if row_id}


def _get_fuzzy_key(molecule_id: str) -> str:
    return molecule_id.casefold().removesuffix(".0").lstrip("0")


def _read_tables(path: Path) -> list[tables.Table]:
    if not path.is_file():
        raise PseudosigError(f"{path}: no such file. Give --labels-from a CSV or Excel table.")
    with archives.translate_archive_errors(path):
        if all_tables := [table for entry in archives.iter_entries(path) for table in tables.read_tables(entry)]:
            return all_tables
        raise InvalidRecord("it is empty. Check the file")
