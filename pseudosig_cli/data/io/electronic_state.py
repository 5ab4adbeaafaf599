"""Charge and spin multiplicity: what the inputs declare, and the one rule that resolves the declarations."""

import math
import re
from collections.abc import Sequence
from enum import Enum, auto
from functools import lru_cache
from typing import Any, NamedTuple

from pseudosig_cli.data.io.number_parsing import MISSING_VALUES

CHARGE = "charge"
MULTIPLICITY = "multiplicity"
MAX_STATE_VALUE = 999  # of a charge or a multiplicity
INTEGER_TOLERANCE = 0.01
MOMENT_TOLERANCE = 0.2

MULTIPLICITY_NAMES = {"singlet": 1, "doublet": 2, "triplet": 3, "quartet": 4, "quintet": 5, "sextet": 6}
CHARGE_PREFIXES = ("", "total", "tot", "net", "formal", "molecular", "molecule", "mol")
CHARGE_KEYS = ("chrg", "chg", *(f"{prefix}charge" for prefix in CHARGE_PREFIXES))
MULTIPLICITY_KEYS = ("multiplicity", "spinmultiplicity", "molecularmultiplicity", "mult", "spinmult", "2s1")
UNPAIRED_KEYS = ("uhf", "unpaired", "unpairedelectrons", "numunpairedelectrons", "nunpaired")
MOMENT_KEYS = ("magmom",)  # the unpaired electron count, signed and approximate
SPIN_KEYS = ("spin", "totalspin")  # 2S or 2S + 1, depending on the program
STATE_KEYS = frozenset(CHARGE_KEYS + MULTIPLICITY_KEYS + UNPAIRED_KEYS + MOMENT_KEYS + SPIN_KEYS)


class StateError(ValueError):
    """The cause, then the remedy, with no final period."""


class DeclarationKind(Enum):
    EXPLICIT = auto()
    # A bond graph without formal charges also describes the molecule's radical ions.
    NEUTRAL_GRAPH = auto()
    # The values are equally plausible, so another declaration must select one.
    AMBIGUOUS = auto()


class Declaration(NamedTuple):
    quantity: str  # CHARGE or MULTIPLICITY
    values: tuple[int, ...]  # the allowed values, the preferred one first
    origin: str  # a noun phrase, such as "the field 'charge'"
    kind: DeclarationKind = DeclarationKind.EXPLICIT

    def __str__(self) -> str:
        return f"{self.origin} gives {self.quantity} {' or '.join(map(str, sorted(self.values)))}"


@lru_cache(maxsize=1024)
def _normalize_key(key: str) -> str:
    """Reduce a title such as "Total charge (e)" or "multiplicity [2S+1]" to its lowercase letters."""
    return re.sub(r"[(\[](e|2s ?\+ ?1)[)\]]|[\W_]", "", key.lower())


def is_state_key(key: str) -> bool:
    """Whether a field or column named `key` holds a charge or a spin."""
    return _normalize_key(key) in STATE_KEYS


@lru_cache(maxsize=1024)
def parse_declaration(key: str, value: Any, origin: str) -> Declaration | None:
    """Interpret `value` as the state key `key` defines it. Return None for an empty value."""
    name = _normalize_key(key)
    text = str(value).strip().replace("−", "-")
    if text.lower() in MISSING_VALUES:
        return None
    if name not in CHARGE_KEYS and text.lower() in MULTIPLICITY_NAMES:
        return Declaration(MULTIPLICITY, (MULTIPLICITY_NAMES[text.lower()],), origin)
    number = _parse_number(text)
    tolerance = INTEGER_TOLERANCE
    if name in MOMENT_KEYS:
        name = "unpaired"
        number = abs(number)
        tolerance = MOMENT_TOLERANCE
    if name in SPIN_KEYS and number % 1 == 0.5:  # only S itself is half-integer
        name = "unpaired"
        number *= 2
    if not abs(number) <= MAX_STATE_VALUE or abs(number - round(number)) > tolerance:
        raise StateError(f"{origin} is '{text[:40]}', not an integer of at most {MAX_STATE_VALUE}. Correct it")
    integer = round(number)
    if name in CHARGE_KEYS:
        return Declaration(CHARGE, (integer,), origin)
    if name in SPIN_KEYS:
        return Declaration(MULTIPLICITY, (integer, integer + 1), origin)
    return Declaration(MULTIPLICITY, (integer + (name in UNPAIRED_KEYS),), origin)


def _parse_number(text: str) -> float:
    """Parse a number, "2-" or "3/2". Return NaN for anything else."""
    text = text.rstrip("=)]}").replace(",", ".")  # xyz2mol writes charge=-1=
    try:
        if text.endswith(("+", "-")):
            return float(text[-1] + text[:-1])
        return float(text.removesuffix("/2")) / (2 if text.endswith("/2") else 1)
    except ValueError:
        return math.nan


@lru_cache(maxsize=4096)
def resolve_state(declarations: tuple[Declaration, ...], proton_count: int) -> tuple[int, int]:
    """Return the charge and the multiplicity that satisfy all `declarations`, or raise StateError.

    The undeclared charge is 0, and the undeclared multiplicity is the lowest that the electron count allows.
    """
    if not declarations and proton_count % 2:
        raise StateError(
            f"it has an odd electron count ({proton_count}) and no declared charge or multiplicity. If no atom is "
            "missing, add a charge or multiplicity field (in Python, to `atoms.info`), or pass --charge or "
            "--multiplicity to `pseudosig prepare`"
        )
    explicit_quantities = {each.quantity for each in declarations if each.kind is DeclarationKind.EXPLICIT}
    if len(explicit_quantities) == 2:
        declarations = tuple(each for each in declarations if each.kind is not DeclarationKind.NEUTRAL_GRAPH)
    charges = [each for each in declarations if each.quantity == CHARGE]
    spins = [each for each in declarations if each.quantity == MULTIPLICITY]
    charge = _intersect_values(charges)[0] if charges else 0
    electron_count = proton_count - charge
    candidates = _intersect_values(spins) if spins else [1 + electron_count % 2]
    multiplicities = [value for value in candidates if 0 < value <= electron_count + 1 and (electron_count + value) % 2]
    if not multiplicities:
        charge_text = str(charges[0]) if charges else "no charge is declared"
        raise StateError(
            f"{' and '.join([charge_text, *map(str, spins)])}, which is impossible with {electron_count} electrons. "
            "Correct the charge or the multiplicity, or add the missing atom"
        )
    if len(multiplicities) > 1 and all(each.kind is DeclarationKind.AMBIGUOUS for each in spins):
        raise StateError(f"{spins[0]}. Add a multiplicity field, or pass --multiplicity to `pseudosig prepare`")
    return charge, multiplicities[0]


def _intersect_values(declarations: Sequence[Declaration]) -> list[int]:
    values = list(declarations[0].values)
    for index, declaration in enumerate(declarations):
        values = [value for value in values if value in declaration.values]
        if not values:
            earlier = declarations[:index]
            conflicts = [each for each in earlier if set(each.values).isdisjoint(declaration.values)] or earlier
            has_graph = any(each.kind is DeclarationKind.NEUTRAL_GRAPH for each in (*conflicts, declaration))
            raise StateError(
                f"{' and '.join(map(str, conflicts))}, but {declaration}. Correct or remove one of them"
                + (", or declare the multiplicity too if it is a radical ion" if has_graph else "")
            )
    return values
