"""Gaussian input files: Cartesian coordinates or a Z-matrix, with variables, fragments and several steps."""

import re
from collections.abc import Iterator

import numpy as np

from pseudosig_cli.array_types import FloatArray
from pseudosig_cli.data.chemistry import ATOMIC_NUMBERS, BOHR
from pseudosig_cli.data.io import limits
from pseudosig_cli.data.io.archives import Entry
from pseudosig_cli.data.io.number_parsing import parse_fortran_float
from pseudosig_cli.data.io.records import PERIODIC_MESSAGE, InvalidRecord, Record

COMMENT = re.compile(r"(?m)^[ \t]*!.*\n|!.*")
ROUTE_START = re.compile(r"(?m)^[ \t]*#")
UNITS = re.compile(r"\bunits?\s*(?:=\s*)?(\([^)]*\)|\w+)")
CHECKPOINT_GEOMETRY = re.compile(r"\bgeom\w*\s*[=(][\w\s=(,]*?\b(all)?(check|chk)")
STATE = re.compile(r"\s*([-+]?\d+)[\s,]+(\d+)[-+\d\s,]*")  # further pairs belong to fragments or ONIOM layers
VARIABLE = re.compile(r"(?m)^[ \t]*([a-z]\w*)[ \t=,]+([-+]?\.?\d\S*)")
ONIOM_LAYERS = ("h", "m", "l")
ATOM_LABEL = re.compile(r"[a-z]+|\d+")  # the start of c12, c-ct-0.1 or 6


def read_input(entry: Entry) -> Iterator[Record]:
    """Yield the molecule of each step, unless the step reads it from a checkpoint."""
    for step in COMMENT.sub("", entry.read_text().lower()).split("--link1--"):
        if not (route_start := ROUTE_START.search(step)):
            raise InvalidRecord("it has no route line. Add one that starts with #")
        route, *sections = re.split(r"\n\s*\n", step[route_start.start() :].strip())
        if not CHECKPOINT_GEOMETRY.search(route):
            first_line, _, remainder = "".join(sections[:1]).partition("\n")
            has_title = not (remainder and STATE.fullmatch(first_line))  # converters leave it blank
            yield _parse_molecule(sections[has_title:], " ".join(UNITS.findall(route)))


def _parse_molecule(sections: list[str], units: str) -> Record:
    """`sections` follow the title: the molecule specification, then any variables."""
    if "rad" in units:
        raise InvalidRecord("its route has Units=Rad, which is not supported. Write the angles in degrees")
    specification = re.split(r"(?m)^\s*(?:variables|constants):?\s*$", "".join(sections[:1]))
    state_line, *atom_lines = specification[0].strip().split("\n")
    if not (atom_lines and (state := STATE.fullmatch(state_line))):
        raise InvalidRecord("its title is not followed by a blank line, charge and multiplicity, and atoms. Add them")
    if len(atom_lines) > limits.MAX_ATOM_COUNT:
        raise InvalidRecord(limits.TOO_MANY_ATOMS)
    # Reversed, so that the first definition takes precedence over later sections such as a basis set.
    variables = dict(reversed(VARIABLE.findall("\n".join(specification[1:] + sections[1:3]))))
    atoms = [re.sub(r"\(.*?\)|,", " ", line).split() for line in atom_lines]
    try:
        numbers = np.array([_parse_element(words[0]) for words in atoms])
        positions = (_parse_z_matrix if len(atoms[0]) == 1 else _parse_cartesian)(atoms, variables)
    except (KeyError, ValueError, IndexError, RuntimeError) as error:
        raise InvalidRecord(f"its molecule specification is malformed ({error}). Correct it, or use xyz") from None
    positions *= BOHR if re.search(r"\b(au|bohrs?)\b", units) else 1.0
    record = Record(numbers[numbers > 0].tolist(), positions[numbers > 0].ravel().tolist())
    record.declare_state("charge", state[1], "the molecule specification")
    record.declare_state("multiplicity", state[2], "the molecule specification")
    return record


def _parse_element(label: str) -> int:
    """Return the atomic number, or 0 for a dummy or ghost atom."""
    symbol = match[0] if (match := ATOM_LABEL.match(label)) else label
    if symbol == "tv":
        raise InvalidRecord(PERIODIC_MESSAGE.replace('set pbc="F F F"', "delete the Tv lines"))
    if symbol in ("x", "xx", "bq") or "-bq" in label:
        return 0
    return int(symbol) if symbol.isdecimal() else ATOMIC_NUMBERS[symbol.capitalize()]


def _parse_value(word: str, variables: dict[str, str]) -> float:
    name = word.lstrip("+-")
    return (-1 if word.startswith("-") else 1) * parse_fortran_float(variables.get(name, name))


def _parse_cartesian(atoms: list[list[str]], variables: dict[str, str]) -> FloatArray:
    positions = []
    for _, *words in atoms:
        has_freeze_code = len(words) > 3 and re.fullmatch(r"0|-\d+", words[0]) and words[3] not in ONIOM_LAYERS
        coordinates = words[bool(has_freeze_code) :]
        if len(coordinates) < 3 or (coordinates[3:] and coordinates[3] not in ONIOM_LAYERS):
            raise ValueError(f"'{' '.join(words)[:60]}' is not three coordinates")
        positions.append([_parse_value(word, variables) for word in coordinates[:3]])
    return np.array(positions)


def _parse_z_matrix(atoms: list[list[str]], variables: dict[str, str]) -> FloatArray:
    from ase.io.zmatrix import parse_zmatrix

    serial_numbers = {words[0]: str(number) for number, words in enumerate(atoms, start=1)}
    lines = []
    for index, (_, *words) in enumerate(atoms):
        word_count = 2 * min(index, 3)
        if len(words) < word_count or words[word_count : word_count + 1] in (["1"], ["-1"]):
            raise ValueError(f"atom {index + 1} needs a bond length, an angle and a dihedral")
        pairs = zip(words[:word_count:2], words[1:word_count:2], strict=True)
        cells = [
            f"{reference if reference.isdecimal() else serial_numbers[reference]} {_parse_value(value, variables)}"
            for reference, value in pairs
        ]
        lines.append(" ".join(["H", *cells]))
    return parse_zmatrix(lines).positions
