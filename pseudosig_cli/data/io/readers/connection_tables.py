"""SDF, MOL and PDB, through RDKit, and mol2."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from rdkit import Chem, rdBase

from pseudosig_cli.data.chemistry import ATOMIC_NUMBERS, SYMBOLS
from pseudosig_cli.data.io import limits
from pseudosig_cli.data.io.archives import Entry
from pseudosig_cli.data.io.number_parsing import is_numeric
from pseudosig_cli.data.io.readers.bond_graphs import NONMETALS, get_graph_declarations
from pseudosig_cli.data.io.readers.xyz_comments import XTB_ENERGY_FIELD, XTB_TITLE
from pseudosig_cli.data.io.records import PERIODIC_MESSAGE, UNIT_SUFFIX, InvalidRecord, Record

SDF_DATA_ITEM = re.compile(r"(?m)^>[^<\n]*<([^\n]+)>[^\n]*((?:\n(?!>[^<\n]*<)[ \t]*\S[^\n]*)*)")
ATOM_LIST_KEY = re.compile(r"atom\.[di]prop\.(.+)")
# NMRShiftDB2 writes each peak as shift;intensity;atom index. Its 1H peaks are assigned to heavy atoms.
CARBON_SPECTRUM_KEY = re.compile(r"Spectrum 13C( \d+)?")
SPECTRUM_PEAK = re.compile(r"([^;|]+);[^;|]*;(\d{1,9})(?:\||$)")
V3000_ATOM_COUNT = re.compile(r"(?m)^M  V30 COUNTS +(\d{1,18})")
V2000_RADICALS = re.compile(r"(?m)^M  RAD *\d+((?: +\d+ +\d+)*)")
V3000_SINGLET = re.compile(r"(?m)^M  V30 (\d+) .* RAD=1\b")
EMBED_REMEDY = "or build a geometry with `pseudosig prepare --embed`"
MOL2_START = "@<TRIPOS>MOLECULE"
MOL2_FORMAL_CHARGE = re.compile(r"(?m)^charge +([-+]?\d+)")
MAX_ORGANIC_BOND_LENGTH = 1.75  # Å, from an H, C, N or O atom to its nearest neighbor


def read_sdf(entry: Entry) -> Iterator[Record]:
    blocks = _split_blocks(entry, lambda line: line.startswith("$$$$"))
    return _parse_blocks(_parse_sdf_block, (block for block in blocks if block.strip()))


def read_mol2(entry: Entry) -> Iterator[Record]:
    blocks = _split_blocks(entry, lambda line: line.startswith(MOL2_START))
    next(blocks)  # comments before the first molecule
    return _parse_blocks(_parse_mol2_block, blocks)


def read_pdb(entry: Entry) -> Iterator[Record]:
    is_periodic = False
    for block in _split_blocks(entry, lambda line: line.rstrip() in ("END", "ENDMDL")):
        # In PDB, a cell of 1 Å means that there is none.
        is_periodic |= any(float(edge) > 1 for edge in re.findall(r"(?m)^CRYST1 *(\d+\.\d{3})", block))
        if not re.search("(?m)^(ATOM|HETATM)", block):
            continue
        if is_periodic:
            yield Record(error_message=PERIODIC_MESSAGE.replace('set pbc="F F F"', "delete the CRYST1 line"))
        else:
            yield from _parse_blocks(_parse_pdb_block, [block])


def _split_blocks(entry: Entry, is_separator: Callable[[str], bool]) -> Iterator[str]:
    block: list[str] = []
    for line in entry.iter_lines():
        if is_separator(line):
            yield "".join(block)
            block = []
        elif len(block) > limits.MAX_LINES_PER_RECORD:
            raise InvalidRecord(limits.TOO_MANY_LINES)
        else:
            block.append(line + "\n")
    yield "".join(block)


def _parse_blocks(parse_block: Callable[[str], Record], blocks: Iterable[str]) -> Iterator[Record]:
    for block in blocks:
        try:
            with rdBase.BlockLogs():
                record = parse_block(block)
        except InvalidRecord as error:
            record = Record(error_message=str(error))
        yield record


def _create_record(molecule: Any, format_name: str) -> Record:
    if molecule is None or not molecule.GetNumConformers():
        raise InvalidRecord(f"it is not a complete {format_name} record. Export it again")
    numbers = [atom.GetAtomicNum() for atom in molecule.GetAtoms()]
    return Record(numbers, molecule.GetConformer().GetPositions().ravel().tolist())


def _parse_sdf_block(block: str) -> Record:
    lines = block.split("\n")
    # The header is the three lines before the counts line, regardless of blank lines after the previous record.
    counts_index = next((index for index, line in enumerate(lines) if line.rstrip().endswith(("V2000", "V3000"))), 3)
    lines = ["", "", "", *lines][counts_index:]
    table, end_marker, data_items = "\n".join(lines).partition("\nM  END")
    # RDKit allocates memory for the count in the header before it reads any atom.
    if (atom_count := V3000_ATOM_COUNT.search(table)) and int(atom_count[1]) > limits.MAX_ATOM_COUNT:
        raise InvalidRecord(limits.TOO_MANY_ATOMS)
    molecule = Chem.MolFromMolBlock(table + end_marker + "\n", sanitize=False, removeHs=False, strictParsing=False)
    record = _create_record(molecule if end_marker else None, "SDF or MOL")
    if "\nM  END" in data_items:
        raise InvalidRecord("two records have no $$$$ line between them. Add it")
    molecule.UpdatePropertyCache(strict=False)
    record.declarations = get_graph_declarations(molecule, "the connection table", _find_singlet_atoms(table), True)
    xtb_title = XTB_TITLE.match(lines[0])
    record.id = "" if xtb_title else lines[0].strip()
    _parse_data_items(data_items, record)
    if xtb_title and "energy" not in (field.key for field in record.fields):
        record.fields += (XTB_ENERGY_FIELD,)
        record.values = [*record.values, xtb_title[1]]
    if not record.error_message:
        _check_connection_table(record, molecule, lines[1][20:22].upper() == "2D", f"Add them, {EMBED_REMEDY}")
    return record


def convert_rdkit_molecule(molecule: Any) -> Record:
    """A 3D conformer is used as given. Without one, the record needs embedding."""
    molecule = Chem.Mol(molecule)  # embedding modifies it
    molecule.UpdatePropertyCache(strict=False)
    if molecule.GetNumConformers():
        record = _create_record(molecule, "RDKit")
        remedy = "Read it with removeHs=False, or add them with Chem.AddHs(molecule, addCoords=True)"
        _check_connection_table(record, molecule, not molecule.GetConformer().Is3D(), remedy)
    else:
        record = Record(error_message="it has no conformer", graph=molecule, needs_embedding=True)
    record.declarations = get_graph_declarations(molecule, "the RDKit molecule")
    record.id = molecule.GetProp("_Name") if molecule.HasProp("_Name") else ""
    record.parse_properties({key: molecule.GetProp(key) for key in molecule.GetPropNames()})
    return record


def _check_connection_table(record: Record, molecule: Any, is_declared_2d: bool, hydrogen_remedy: str) -> None:
    """Set the error message of a drawing or a geometry without hydrogens, and keep the graph for embedding."""
    is_flat = len(record.numbers) > 1 and not any(record.coordinates[2::3])
    missing_count = sum(atom.GetTotalNumHs() for atom in molecule.GetAtoms() if atom.GetAtomicNum() in NONMETALS)
    if (is_flat and is_declared_2d) or (missing_count and (is_flat or len(record.numbers) == 1)):
        record.error_message = f"its coordinates are 2D. Supply 3D ones, {EMBED_REMEDY}"
        record.needs_embedding = True
    elif missing_count:
        record.error_message = f"{missing_count} of its hydrogens are missing. {hydrogen_remedy}"
    record.graph = molecule if is_flat or missing_count else None


def _find_singlet_atoms(table: str) -> set[int]:
    """Return the indices of the atoms with radical code 1, which RDKit does not distinguish from triplets."""
    if "RAD" not in table:
        return set()
    words = " ".join(V2000_RADICALS.findall(table)).split()
    serial_numbers = [number for number, code in zip(words[::2], words[1::2], strict=True) if code == "1"]
    return {int(number) - 1 for number in serial_numbers + V3000_SINGLET.findall(table)}


def _parse_data_items(text: str, record: Record) -> None:
    atom_count = len(record.numbers)
    items = {}
    atom_lists = {}
    for key, value in SDF_DATA_ITEM.findall(text):
        words = value.split()
        if (match := ATOM_LIST_KEY.fullmatch(key)) and not key.endswith(UNIT_SUFFIX):
            # RDKit starts the list with a custom missing value in brackets.
            missing_value = words.pop(0)[1:-1] if words and re.fullmatch(r"\[.*\]", words[0]) else None
            atom_lists[match[1]] = ["" if word == missing_value else word for word in words], ""
        elif CARBON_SPECTRUM_KEY.fullmatch(key):
            shifts = {int(index): shift for shift, index in SPECTRUM_PEAK.findall("".join(words))}
            list_length = max(atom_count, min(max(shifts, default=0), limits.MAX_ATOM_COUNT) + 1)
            atom_lists[key] = [shifts.get(index, "") for index in range(list_length)], "ppm"
        elif 1 < atom_count == len(words) and all(map(is_numeric, words)):
            atom_lists[key] = words, ""
        else:
            items[match[1] if match else key] = value.strip().replace("\n", " ")
    record.parse_properties(items)
    for key, (values, unit) in atom_lists.items():
        record.add_atom_field(key, values, unit)


def _parse_mol2_block(block: str) -> Record:
    header, *parts = block.split("@<TRIPOS>")
    sections = {name.strip().upper(): body for name, _, body in (part.partition("\n") for part in parts)}
    rows = [words for words in map(str.split, sections.get("ATOM", "").split("\n")) if words and words[0][0] != "#"]
    title, _, counts = re.sub(r"(?m)^#.*\n", "", header).partition("\n")
    if len(rows) > limits.MAX_ATOM_COUNT:
        raise InvalidRecord(limits.TOO_MANY_ATOMS)
    try:
        if int(counts.split()[0]) != len(rows):
            raise ValueError(f"the header counts {counts.split()[0]} atoms, and {len(rows)} are listed")
        rows = [row for row in rows if row[5].upper() != "LP"]  # lone pairs
        positions = np.array([row[2:5] for row in rows], dtype=np.float64).reshape(-1, 3)
        partial_charges = [float(row[8]) for row in rows if len(row) > 8]
    except (ValueError, IndexError) as error:
        raise InvalidRecord(f"it is not a complete mol2 record ({error}). Export it again") from None
    numbers = [_get_mol2_element(row[5], row[1], positions, index) for index, row in enumerate(rows)]
    record = Record(numbers, positions.ravel().tolist(), "" if XTB_TITLE.match(title) else title.strip().strip("*"))
    if formal_charges := MOL2_FORMAL_CHARGE.findall(sections.get("UNITY_ATOM_ATTR", "")):
        record.declare_state("charge", sum(map(int, formal_charges)), "the sum of formal charges")
    if len(partial_charges) == len(rows):
        record.declare_partial_charges(partial_charges, "the sum of partial charges")
    return record


def _get_mol2_element(atom_type: str, atom_name: str, positions: np.ndarray, index: int) -> int:
    """Return the atomic number of a SYBYL type (C.3, Ca) or a force-field type (c3, ca, CT), or 0."""
    prefix, dot, _ = atom_type.partition(".")
    if dot or prefix in SYMBOLS:
        return ATOMIC_NUMBERS.get(prefix, 0)
    if prefix.upper() in ("DU", "ANY", "HAL", "HET", "HEV"):
        return 0
    if not re.match(r"(?i)\d*([CHNOPS]|[A-Z]{2}|[BFI]$)", prefix):  # a custom type, such as M1 for a metal site
        prefix = atom_name
    letters = "".join(re.findall("[A-Za-z]+", prefix)[:1])
    symbol = letters.capitalize()
    is_symbol = symbol in SYMBOLS[1:87]
    if is_symbol and symbol[0] in "HCNO" and symbol != "Cl":  # ca is an aromatic carbon, and a CA ion is calcium
        distances = np.linalg.norm(np.delete(positions, index, axis=0) - positions[index], axis=1)
        is_symbol = distances.min(initial=np.inf) > MAX_ORGANIC_BOND_LENGTH
    is_symbol &= letters not in ("pb", "pd")  # phosphorus types of GAFF
    return ATOMIC_NUMBERS.get(symbol if is_symbol else symbol[:1], 0)


def _parse_pdb_block(block: str) -> Record:
    molecule = Chem.MolFromPDBBlock(block, sanitize=False, removeHs=False, proximityBonding=False)
    record = _create_record(molecule, "PDB")
    if any(atom.GetFormalCharge() for atom in molecule.GetAtoms()):  # most programs leave the column empty
        record.declare_state("charge", Chem.GetFormalCharge(molecule), "the sum of formal charges")
    return record
