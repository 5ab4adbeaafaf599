"""Collection of fields into labels, each with one unit and one level of theory."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np

from pseudosig_cli.array_types import FloatArray
from pseudosig_cli.data.io import unit_parsing
from pseudosig_cli.data.io.field_annotations import group_records
from pseudosig_cli.data.io.label_requests import (
    FieldSelection,
    LabelRequest,
    get_field_unit,
    get_label_name,
    match_request,
    resolve_unit,
)
from pseudosig_cli.data.io.number_parsing import MISSING_VALUES, parse_label_value
from pseudosig_cli.data.io.records import Field, Record
from pseudosig_cli.data.io.unit_parsing import are_units_compatible
from pseudosig_cli.data.molecules import Label
from pseudosig_cli.errors import PseudosigError
from pseudosig_cli.events import MessageEvent, emit_event
from pseudosig_cli.formatting import format_list

NO_UNIT = "no unit"
ROUNDING_TOLERANCE = 0.006  # eV; two sources agree if one was rounded to two decimals


class LabelCollector:
    """Turns the fields of successive chunks into labels that keep one unit and one level of theory.

    Without `requests`, it takes every field that has a unit and is not a prediction. `only` restricts those
    to the given names, so that an error in an unused label does not stop a command, and also takes a numeric
    field with such a name and no unit. Names ignore case.
    """

    def __init__(self, requests: Sequence[LabelRequest], only: Iterable[str | None] | None = None) -> None:
        name_counts = Counter(request.name.casefold() for request in requests)
        if repeated := [name for name, count in name_counts.items() if count > 1]:
            raise PseudosigError(f"--label names '{repeated[0]}' twice. Give each label its own name.")
        self._requests = requests
        self._only = None if only is None else {name.casefold(): name for name in only if name}
        self._spellings = {request.name.casefold(): request.name for request in requests} | (self._only or {})
        self._units: dict[str, tuple[str, str]] = {}  # name: the unit, and the file that set it
        self._source_units: dict[str, str] = {}  # name: the first unit given, if it was converted
        self._scopes: dict[str, tuple[str, str]] = {}
        self._levels: dict[str, tuple[str, str]] = {}
        # A cache holds converted values, so UNIT contradicts it only if UNIT describes no other source.
        self._cache_unit_errors: dict[str, str] = {}
        self._names_outside_caches: set[str] = set()
        self._messages: set[str] = set()
        self.keep_cached_labels = False  # take a cache's labels in addition to `requests`
        self.stored_origins: set[str] = set()
        self.stored_keys: set[str] = set()
        self.found_keys: set[str] = set()
        self.unstored: dict[str, str] = {}  # numeric fields that were left out: their unit, if defined
        self.predicted_keys: dict[str, None] = {}  # left out because they hold predictions, in order

    def collect(self, records: Sequence[Record]) -> tuple[dict[str, Label], dict[str, Label]]:
        """Return the molecule and atom labels. A record with an invalid or conflicting value gets an error message."""
        sizes = [len(record.numbers) for record in records]
        labels: dict[str, FloatArray] = defaultdict(lambda: np.full(len(records), np.nan))
        atom_labels: dict[str, FloatArray] = defaultdict(lambda: np.full(sum(sizes), np.nan))
        for fields, indices in group_records(records):
            group = [records[index] for index in indices]
            columns = list(zip(*(record.values for record in group), strict=True))
            selections = self._select_fields(fields, columns, group[0].file)
            for name, label_selections in selections.items():
                if (values := self._merge_values(name, label_selections, columns, group)) is None:
                    continue
                if label_selections[0].field.is_per_atom:
                    atom_labels[name][np.repeat(np.isin(np.arange(len(records)), indices), sizes)] = values
                else:
                    labels[name][indices] = values
            stored_columns = {selection.column for each in selections.values() for selection in each}
            for column, field in enumerate(fields):
                if column not in stored_columns:
                    self._record_unstored(field, columns[column], group[0].file)
        return self._create_labels(labels), self._create_labels(atom_labels)

    def _create_labels(self, values_by_name: dict[str, FloatArray]) -> dict[str, Label]:
        labels = {}
        for name, values in values_by_name.items():
            unit = "" if self._units[name][0] == NO_UNIT else self._units[name][0]
            labels[name] = Label(values, unit, self._levels.get(name, ("",))[0], source_unit=self._source_units[name])
        return labels

    def check_requests(self) -> None:
        """After the last chunk, raise for a request that no field satisfied."""
        for request in self._requests:
            if request.name in self._cache_unit_errors.keys() - self._names_outside_caches:
                raise PseudosigError(self._cache_unit_errors[request.name])
            if request.name not in self._units:
                remedy = (
                    f"Found: {format_list(sorted(self.found_keys))}. Name one with --label {request.name}=FIELD:UNIT."
                    if self.found_keys
                    else "The input has no numeric fields; add a table with --labels-from."
                )
                raise PseudosigError(f"--label {request.name}: no molecule has a field '{request.key}'. {remedy}")

    def _select_fields(
        self, fields: tuple[Field, ...], columns: list[tuple[Any, ...]], file: str
    ) -> dict[str, list[FieldSelection]]:
        """Return the fields that supply each label: at most one from the molecule's file and from each table."""
        candidates = [selection for request in self._requests for selection in match_request(request, fields)]
        for column, field in enumerate(fields):
            is_default = not self._requests or (field.is_cached and self.keep_cached_labels)
            if not is_default or field.is_predicted:
                continue
            if field.is_cached or get_field_unit(field) or self._is_named_number(field, fields, columns[column]):
                candidates.append(FieldSelection(LabelRequest(get_label_name(field), field.key), field, column))
        selections: dict[str, list[FieldSelection]] = defaultdict(list)
        for selection in candidates:
            folded_name = selection.request.name.casefold()
            if self._only is not None and folded_name not in self._only:
                continue
            name = self._spellings.setdefault(folded_name, selection.request.name)
            scope = "one value per atom" if selection.field.is_per_atom else "one value per molecule"
            _check_consistent(self._scopes, name, scope, selection.field.origin or file, "scopes", str.__eq__)
            for other in selections[name]:
                if other.field.origin == selection.field.origin and not other.field.is_cached:
                    raise PseudosigError(
                        f"{other.field.origin or file}: several fields would be stored as '{name}': "
                        f"'{other.field.key}' and '{selection.field.key}'. Rename one, or choose one with "
                        f"`pseudosig prepare --label {shlex.quote(f'{name}={other.field.key}')}`."
                    )
            selections[name].append(selection)
        return selections

    def _is_named_number(self, field: Field, fields: tuple[Field, ...], cells: Sequence[Any]) -> bool:
        """Whether `only` names this field without a unit, no field of that name has one, and it is mostly numeric."""
        name = get_label_name(field).casefold()
        if name not in (self._only or ()):
            return False
        if any(get_field_unit(other) and get_label_name(other).casefold() == name for other in fields):
            return False
        if field.is_per_atom or self._spellings[name] in self._units:
            return True
        values = [cell for cell in cells if str(cell).strip().lower() not in MISSING_VALUES]
        return 0 < len(values) <= 2 * sum(map(_is_number, values))

    def _merge_values(
        self, name: str, selections: list[FieldSelection], columns: list[tuple[Any, ...]], records: list[Record]
    ) -> FloatArray | None:
        """Combine the sources of one label in storage units. Predictions never replace or contradict labels."""
        if any(selection.field.origin and not selection.field.is_predicted for selection in selections):
            selections = [selection for selection in selections if not selection.field.is_predicted]
        merged = None
        sources: list[str] = []
        for request, field, column in sorted(selections, key=lambda selection: selection.field.is_predicted):
            source = field.origin or records[0].file
            values = (_parse_atom_numbers if field.is_per_atom else _parse_numbers)(columns[column], field, records)
            if field.origin and np.isnan(values).all():  # no row of this table matches these records
                continue
            source_unit = self._resolve_unit(request, field, source)
            unit, factor = unit_parsing.get_conversion(source_unit)
            self._source_units.setdefault(name, field.source_unit if factor == 1 else source_unit)
            _check_consistent(self._units, name, unit or NO_UNIT, source, "units", are_units_compatible)
            _check_consistent(self._levels, name, field.level, source, "levels of theory", _are_levels_equal)
            values *= factor
            self.found_keys.add(field.key)
            self.stored_keys.add(field.key)
            if not np.isnan(values).all():
                self.stored_origins.add(field.origin)
                if field.is_predicted:
                    self._emit_once(f"{source}: '{field.key}' holds predictions, which --label stores as labels.")
            if merged is not None and not field.is_predicted:
                tolerance = ROUNDING_TOLERANCE if unit == "eV" else 1e-4 * np.abs(merged)
                for index in np.flatnonzero(np.abs(values - merged) > tolerance):
                    raise PseudosigError(
                        f"{records[index].source_location}: the label '{name}' is {merged[index]:.9g} {unit} in "
                        f"{' or '.join(sources)}, but {values[index]:.9g} {unit} in {source} ('{field.key}'). "
                        "Remove one of the values, or rename the column to store it as another label."
                    )
            merged = values if merged is None else np.where(np.isnan(merged), values, merged)
            sources.append(source)
        return merged

    def _resolve_unit(self, request: LabelRequest, field: Field, source: str) -> str:
        """Like `resolve_unit`, but a cache's error is deferred to `check_requests`."""
        if not (get_field_unit(field) or request.unit) and (field.is_cached or not self._requests):
            return ""
        if not field.is_cached:
            self._names_outside_caches.add(request.name)
            return resolve_unit(request, field, source)
        try:
            return resolve_unit(request, field, source)
        except PseudosigError as error:
            if not (unit := get_field_unit(field)):
                raise
            self._cache_unit_errors[request.name] = str(error)
            return unit

    def _record_unstored(self, field: Field, cells: Sequence[Any], file: str) -> None:
        is_known = field.key in (self.predicted_keys if field.is_predicted else self.unstored)
        if is_known or not any(map(_is_number, chain.from_iterable(cells) if field.is_per_atom else cells)):
            return
        self.found_keys.add(field.key)
        if not field.is_predicted:
            self.unstored[field.key] = get_field_unit(field)
            return
        self.predicted_keys[field.key] = None
        if get_field_unit(field) and not self._requests and (self._only is None or field.key.casefold() in self._only):
            self._emit_once(
                f"{field.origin or file}: '{field.key}' holds predictions, which are not used as labels "
                "unless `pseudosig prepare --label` names them."
            )

    def _emit_once(self, message: str) -> None:
        if message not in self._messages:
            self._messages.add(message)
            emit_event(MessageEvent(message))


def _are_levels_equal(first: str, second: str) -> bool:
    return first.casefold() == second.casefold()


def _check_consistent(
    seen: dict[str, tuple[str, str]],
    name: str,
    value: str,
    file: str,
    description: str,
    are_equal: Callable[[str, str], bool],
) -> None:
    """Raise if `value` differs from the first one that `seen` recorded for the label `name`."""
    if not value:
        return
    first_value, first_file = seen.setdefault(name, (value, file))
    if not are_equal(value, first_value):
        raise PseudosigError(
            f"The label '{name}' mixes {description}: {first_value} in {first_file}, {value} in {file}. "
            "Use those files separately, or choose other labels with `pseudosig prepare --label`."
        )


def _parse_numbers(cells: Sequence[Any], field: Field, records: Sequence[Record]) -> FloatArray:
    try:
        values = np.fromiter(map(float, cells), np.float64, len(cells))
        if not np.isinf(values).any() and "_" not in "".join([cell for cell in cells if isinstance(cell, str)]):
            return values
    except ValueError:
        values = np.empty(len(cells))
    for index, cell in enumerate(cells):
        try:
            values[index] = parse_label_value(cell)
        except ValueError:
            values[index] = np.nan
            origin = f" in {field.origin}" if field.origin else ""
            records[index].error_message = (
                f"its {field.key} '{str(cell)[:40]}'{origin} is not a finite, unambiguous number. "
                "Write it like -1234.5, or leave it empty"
            )
    return values


def _parse_atom_numbers(cell_lists: Sequence[Sequence[Any]], field: Field, records: Sequence[Record]) -> FloatArray:
    """Return the values of all atoms of `records`."""
    cells: list[Any] = []
    owners = []
    for record, cell_list in zip(records, cell_lists, strict=True):
        atom_count = len(record.numbers)
        if len(cell_list) != atom_count:
            record.error_message = (
                f"its {field.key} has {len(cell_list)} values for {atom_count} atoms. "
                "Give one per atom, with NaN where it is missing"
            )
        cells.extend(cell_list if len(cell_list) == atom_count else [np.nan] * atom_count)
        owners += [record] * atom_count
    return _parse_numbers(cells, field, owners)


def _is_number(cell: Any) -> bool:
    try:
        return not np.isnan(parse_label_value(cell))
    except ValueError:
        return False
