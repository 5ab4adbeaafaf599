"""What every reader yields: one molecule as its file defines it, before validation or unit conversion."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from pseudosig_cli.data.io.electronic_state import Declaration, StateError, is_state_key, parse_declaration

ID_KEYS = ("id", "mol_id", "molecule_id", "name")
ATOM_ARRAY_NAMES = ("initial_charges", "charges", "charge", "initial_magmoms", "magmoms")  # as ASE names them
PARTIAL_CHARGE_TOLERANCE = 0.2  # for rounding errors in the sum
MAX_PARTIAL_CHARGE_SUM = 3.5  # if all have the same sign; larger sums are electron populations
UNIT_SUFFIX = "_unit"
DUMMY_ATOM_MESSAGE = "it has a dummy atom or an unknown element. Remove or replace that atom"
MISSING_SMILES_MESSAGE = "its SMILES is empty. Correct or remove it"
PERIODIC_MESSAGE = 'it is periodic, and only molecules are supported. If it is a molecule in a box, set pbc="F F F"'


class InvalidRecord(Exception):
    """Why one record cannot be used, then the remedy, with no final period."""


class Field(NamedTuple):
    """A per-molecule value that could become a label."""

    key: str
    unit: str = ""  # empty unless the file or its format defines it
    level: str = ""
    origin: str = ""  # the table it came from, if not the molecule's own file
    caption: str = ""  # free text around it, such as a table's title rows, which may mention a unit
    is_cached: bool = False  # a label of a cache, already named and converted
    is_predicted: bool = False  # written by `pseudolabel`
    source_unit: str = ""  # of a cached label
    is_per_atom: bool = False  # its value is a list with one entry per atom


class _KeyRoles(NamedTuple):
    id_key: str | None
    embedded_key: str | None
    state_keys: list[str]
    keys_with_units: list[str]


@lru_cache(maxsize=64)  # the records of a file repeat their keys
def _classify_keys(keys: tuple[str, ...]) -> _KeyRoles:
    keys_by_lowercase = {key.lower(): key for key in keys}
    key_set = set(keys)
    return _KeyRoles(
        next(filter(None, map(keys_by_lowercase.get, ID_KEYS)), None),
        keys_by_lowercase.get("embedded"),
        list(filter(is_state_key, keys)),
        [key for key in keys if key + UNIT_SUFFIX in key_set],
    )


@lru_cache(maxsize=64)
def _create_fields(keys: tuple[str, ...], units: tuple[tuple[str, str], ...]) -> tuple[Field, ...]:
    units_by_key = dict(units)
    return tuple(Field(key, units_by_key.get(key, "")) for key in keys)


@dataclass(slots=True)
class Record:
    numbers: Sequence[int] = ()
    coordinates: Sequence[float] = ()  # x, y and z of each atom in turn, Å
    id: str = ""
    fields: tuple[Field, ...] = ()
    values: Sequence[Any] = ()  # one per field: a number, or text as written
    declarations: tuple[Declaration, ...] = ()  # of charge and multiplicity
    embedded: bool = False
    embedding_protocol: str = ""  # of an embedded geometry, where known
    has_all_hydrogens: bool = False  # guaranteed by the format
    error_message: str = ""  # in the form of InvalidRecord; empty for a valid record
    graph: Any = None  # an RDKit molecule, if `--embed` could replace the geometry
    needs_embedding: bool = False  # the input is a SMILES or a 2D drawing, valid or not
    title: str = ""  # the id, if the file holds several records and defines no other
    file: str = ""
    record_number: int = 0  # in the file, from 1
    columns: Mapping[str, Any] | None = None  # the per-molecule fields as written, by title
    note: str = ""  # how the molecule differs from its input, with no final period

    @property
    def source_location(self) -> str:
        id_suffix = f" ({self.id})" if self.id else ""
        return f"{self.file}, record {self.record_number}{id_suffix}" if self.record_number else self.file

    def declare_state(self, key: str, value: Any, origin: str) -> None:
        """Add a declaration of charge or spin. An empty value adds none; an invalid one sets `error_message`.

        `key` is "charge", "multiplicity", "unpaired" or any other for which `is_state_key` holds.
        `origin` is the noun phrase that error messages use, such as "the column 'charge' of labels.csv".
        """
        try:
            if declaration := parse_declaration(key, value, origin):
                self.declarations += (declaration,)
        except StateError as error:
            self.error_message = self.error_message or str(error)

    def parse_properties(self, properties: Mapping[str, Any], units: Mapping[str, str] | None = None) -> None:
        """Split key-value pairs into id, declarations and fields. KEY_unit defines the unit of KEY."""
        remaining = dict(properties)
        roles = _classify_keys(tuple(remaining))
        if not self.id and roles.id_key:
            self.id = str(remaining.pop(roles.id_key)).strip()
        for key in roles.state_keys:
            self.declare_state(key, remaining.pop(key), f"the field '{key}'")
        if roles.embedded_key:
            self.embedded = str(remaining.pop(roles.embedded_key)).lower() in ("t", "true")
            self.embedding_protocol = str(remaining.pop("embedding_protocol", ""))
        self.columns = dict(remaining)
        units = dict(units or {})
        for key in roles.keys_with_units:
            if key in self.columns and key + UNIT_SUFFIX in remaining:
                units[key] = str(remaining.pop(key + UNIT_SUFFIX))
        self.fields = _create_fields(tuple(remaining), tuple(units.items()))
        self.values = list(remaining.values())

    def add_atom_field(self, key: str, values: Sequence[Any], unit: str = "") -> None:
        """Call this after `parse_properties`. A per-molecule field with the same key takes precedence."""
        if any(field.key.casefold() == key.casefold() for field in self.fields):
            return
        self.fields += (Field(key, unit, is_per_atom=True),)
        self.values = [*self.values, values]
        if self.columns and key + UNIT_SUFFIX in self.columns:
            self.columns = {title: cell for title, cell in self.columns.items() if title != key + UNIT_SUFFIX}

    def replace_geometry(
        self, numbers: Sequence[int], coordinates: Sequence[float], input_indices: Sequence[int]
    ) -> None:
        """Set an embedded geometry, whose first atoms are the input's at `input_indices`, and move atom labels along.

        The remaining atoms are added hydrogens, which get no label.
        """
        padding = [math.nan] * (len(numbers) - len(input_indices))
        self.values = [
            [value[index] for index in input_indices] + padding
            if field.is_per_atom and len(value) == len(self.numbers)
            else value
            for field, value in zip(self.fields, self.values, strict=True)
        ]
        self.numbers = numbers
        self.coordinates = coordinates

    def parse_atom_arrays(self, arrays: Mapping[str, Sequence[float]]) -> None:
        """Declare the sums of per-atom `arrays`, named as in ATOM_ARRAY_NAMES. All zeros is ASE's default."""
        arrays = {name: values for name, values in arrays.items() if name == "magmoms" or any(values)}
        if "initial_charges" in arrays:
            self.declare_state("charge", round(sum(arrays["initial_charges"]), 4), "the sum of initial_charges")
        for name in arrays.keys() & {"charges", "charge"}:
            self.declare_partial_charges(arrays[name], f"the sum of the per-atom {name}")
        # A calculated moment replaces the initial guess, and the total is more exact than its atomic projections.
        name = "magmoms" if "magmoms" in arrays else "initial_magmoms"
        if name in arrays and not any("magmom" in declaration.origin for declaration in self.declarations):
            self.declare_state("magmom", round(sum(arrays[name]), 4), f"the sum of {name}")

    def declare_partial_charges(self, charges: Sequence[float], origin: str) -> None:
        """Declare the sum of `charges`, unless they are placeholders, populations or no partition of an integer."""
        total = sum(charges)
        is_partition = abs(total) < MAX_PARTIAL_CHARGE_SUM or min(charges) < 0 < max(charges)
        if any(charges) and is_partition and abs(total - round(total, 0)) < PARTIAL_CHARGE_TOLERANCE:
            self.declare_state("charge", round(total), origin)
