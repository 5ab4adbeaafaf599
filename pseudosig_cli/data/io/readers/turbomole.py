"""Turbomole coord files, and the data groups in them or in `control` that declare charge and spin."""

import re
from collections.abc import Iterator
from fractions import Fraction

from pseudosig_cli.data.chemistry import ATOMIC_NUMBERS, BOHR
from pseudosig_cli.data.io.archives import Entry
from pseudosig_cli.data.io.number_parsing import parse_fortran_float
from pseudosig_cli.data.io.records import InvalidRecord, Record

DATA_GROUP = re.compile(r"(?m)^[ \t]*\$(\w+)([^\n]*)([^$]*)")  # name, options, body
STATE_GROUP_KEYS = {"chrg": "charge", "charge": "charge", "spin": "unpaired"}
SHELL = re.compile(
    r"(?m)^\s*([a-z])\S*\s+([\d, -]+)\(\s*(\d+(?:\.\d*|/[1-9]\d*)?)\s*\)"
)  # irrep, orbital ranges, occupation
IRREP_DIMENSIONS = {"e": 2, "t": 3, "g": 4, "h": 5}

Groups = dict[str, tuple[str, str]]  # name: options and body


def read_coord(entry: Entry) -> Iterator[Record]:
    groups = _parse_groups(entry.read_text())
    if "coord" not in groups:
        raise InvalidRecord("it has no $coord group. Export it again")
    options, body = groups["coord"]
    if "frac" in options or groups.get("periodic", ("0",))[0].strip() != "0":
        raise InvalidRecord("it is periodic, and only molecules are supported. Remove $periodic from a boxed molecule")
    length_factor = 1.0 if "ang" in options else BOHR
    numbers = []
    coordinates = []
    for words in filter(None, map(str.split, body.split("\n"))):
        try:
            numbers.append(ATOMIC_NUMBERS[words[3]])
            coordinates += [parse_fortran_float(word) * length_factor for word in words[:3]]
        except (KeyError, ValueError, IndexError):
            raise InvalidRecord(
                f"'{' '.join(words)[:80]}' is not three coordinates and an element. Correct it"
            ) from None
    record = Record(numbers, coordinates)
    for key, value, group_name in _iter_states(groups):
        record.declare_state(key, value, group_name)
    yield record


def parse_control(text: str) -> list[tuple[str, str, str]]:
    """Return the key, value and data group of each declaration in a `control` file."""
    groups = _parse_groups(text)
    states = list(_iter_states(groups))
    if "alpha" in groups:
        alpha_count, beta_count = (_count_electrons(groups.get(name, ("", ""))[1]) for name in ("alpha", "beta"))
        states.append(("magmom", str(alpha_count - beta_count), "$alpha shells"))
    return states


def _parse_groups(text: str) -> Groups:
    text = re.sub("#.*", "", text).lower().partition("$end")[0]
    return {name: (options, body) for name, options, body in DATA_GROUP.findall(text)}


def _iter_states(groups: Groups) -> Iterator[tuple[str, str, str]]:
    for key, value in re.findall(r"(charge|unpaired)\s*=\s*(\S+)", " ".join(groups.get("eht", ()))):
        yield key, value, "$eht"
    for name, key in STATE_GROUP_KEYS.items():
        if name in groups:
            words = re.sub(r"^\s*from \w+", "", " ".join(groups[name])).split()  # "$charge from ridft"
            yield key, "".join(words[:1]), f"${name}"


def _count_electrons(shells: str) -> float:
    electron_count = 0.0
    for irrep, ranges, occupation in SHELL.findall(shells):
        bounds = re.findall(r"(\d+)(?: *- *(\d+))?", ranges)
        orbital_count = sum(int(last or first) - int(first) + 1 for first, last in bounds)
        electron_count += orbital_count * IRREP_DIMENSIONS.get(irrep, 1) * float(Fraction(occupation))
    return electron_count
