"""`--label` requests: which field each one selects, and in which unit. A unit is never guessed."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from pseudosig_cli.data.io.field_annotations import PREDICTION_MARKER
from pseudosig_cli.data.io.records import Field
from pseudosig_cli.data.io.unit_parsing import are_units_compatible, find_contradicting_unit, split_title
from pseudosig_cli.errors import PseudosigError

LABEL_NAME = re.compile(r"\w[\w.+()-]*")  # safe as an HDF5 name, an extxyz key and a CSV title
RESERVED_NAMES = {"id", "charge", "multiplicity", "embedded", PREDICTION_MARKER}


@dataclass(frozen=True)
class LabelRequest:
    """`--label NAME[=KEY][:UNIT]`: store the field KEY, which is in UNIT, as NAME."""

    name: str
    key: str
    unit: str = ""

    @classmethod
    def parse(cls, text: str) -> "LabelRequest":
        names, _, unit = text.rpartition(":") if ":" in text else (text, "", "")
        name, _, key = (part.strip() for part in names.partition("="))
        if not LABEL_NAME.fullmatch(name) or name.lower() in RESERVED_NAMES:
            raise PseudosigError(
                f"--label {text}: '{name}' is not a valid label name. Write NAME[=KEY][:UNIT] with a NAME of "
                "letters, digits and underscores, as in homo=epsHOMO:hartree."
            )
        return cls(name, key or name, unit.strip())


class FieldSelection(NamedTuple):
    """A field that supplies values for a request."""

    request: LabelRequest
    field: Field
    column: int


def format_label_option(key: str, name: str = "") -> str:
    """Return the option that would store the field `key`, with UNIT as a placeholder."""
    name = name or get_label_name(Field(key))
    return "--label " + shlex.quote(f"{name}:UNIT" if name == key else f"{name}={key}:UNIT")


def get_label_name(field: Field) -> str:
    key = field.key if field.is_cached else split_title(field.key)[0]
    key = re.sub("^[-−]", "minus_", key)  # -HOMO is not HOMO
    name = key if LABEL_NAME.fullmatch(key) else re.sub(r"\W+", "_", key).strip("_") or "label"
    return name + "_" if name.lower() in RESERVED_NAMES else name


def normalize_label_name(title: str) -> str:
    """Return the name of the label in the column `title`: "gap" for "gap (eV)", and "pKa_exp" for "pKa exp"."""
    return get_label_name(Field(title))


def get_field_unit(field: Field) -> str:
    return field.unit or split_title(field.key)[1]


def match_request(request: LabelRequest, fields: tuple[Field, ...]) -> Iterator[FieldSelection]:
    """Yield the fields of each origin that match `request` most closely."""

    def rank_field(field: Field) -> int:
        """Return 0 for no match, and higher numbers for closer ones."""
        key = request.key.casefold()
        short_keys = (split_title(field.key)[0].casefold(), get_label_name(field).casefold())
        criteria = (
            field.is_cached and field.key.casefold() == request.name.casefold(),  # KEY was applied when it was stored
            key in short_keys,
            key in short_keys and bool(request.unit) and are_units_compatible(get_field_unit(field), request.unit),
            field.key.casefold() in (key, f"{key} ({request.unit.casefold()})"),
            key == f"{field.key} ({field.unit})".casefold(),
            request.key == field.key,
        )
        return max((rank for rank, is_met in enumerate(criteria, start=1) if is_met), default=0)

    ranks = [rank_field(field) for field in fields]
    for column, field in enumerate(fields):
        if 0 < ranks[column] == max(ranks[index] for index, other in enumerate(fields) if other.origin == field.origin):
            yield FieldSelection(request, field, column)


def resolve_unit(request: LabelRequest, field: Field, source: str) -> str:
    """Return the unit of the field's values. Raise if it is undefined, or if two statements of it differ."""
    unit = get_field_unit(field)
    title_unit = "" if field.is_cached else split_title(field.key)[1]
    if title_unit and not are_units_compatible(title_unit, unit):
        raise PseudosigError(f"{source} also defines '{field.key}' in {unit}. Correct one of the two units.")
    if not (unit or request.unit):
        raise PseudosigError(
            f"{source} does not define the unit of '{field.key}'. "
            f"State it: {format_label_option(field.key, request.name)}, "
            "where UNIT is eV, hartree, kcal/mol, kJ/mol or any other text."
        )
    if unit and request.unit and not are_units_compatible(unit, request.unit):
        raise PseudosigError(
            f"{source} defines '{field.key}' in {unit}, but --label specifies {request.unit}. "
            "Correct the unit or leave it out: energies are converted to eV automatically."
        )
    if not unit and (mentioned := find_contradicting_unit(request.unit, field.key, field.caption)):
        raise PseudosigError(
            f"{source} mentions the unit {mentioned} for '{field.key}', but --label specifies {request.unit}. "
            f"Correct --label, or rename the field to '{request.name} ({request.unit})' if that is its unit."
        )
    return request.unit or unit
