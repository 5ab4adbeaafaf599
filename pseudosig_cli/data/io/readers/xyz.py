"""xyz frames: an atom count, a comment, then one line per atom. xyz_comments.py parses the comment."""

from collections.abc import Iterator
from itertools import chain, islice

from pseudosig_cli.data.chemistry import ATOMIC_NUMBERS
from pseudosig_cli.data.io import limits
from pseudosig_cli.data.io.archives import Entry
from pseudosig_cli.data.io.number_parsing import parse_fortran_float
from pseudosig_cli.data.io.readers import xyz_comments
from pseudosig_cli.data.io.records import ATOM_ARRAY_NAMES, InvalidRecord, Record


def read_frames(entry: Entry) -> Iterator[Record]:
    lines = remaining_lines = entry.iter_lines()
    pushed_back_lines: Iterator[str] = iter(())  # consumed by an invalid frame; they may start the next one
    record = None  # pending until the next atom count confirms that all its atoms were read
    line_count = 0  # since the last atom count
    while (line := next(remaining_lines, None)) is not None:
        line_count += 1
        if line_count > limits.MAX_LINES_PER_RECORD:
            break
        words = line.split(maxsplit=4)
        if len(words) == 1 and words[0].isdecimal() and len(words[0]) < 20:
            if record:
                yield record
            atom_count = int(words[0])
            line_count = 0
            if atom_count > limits.MAX_ATOM_COUNT:
                record = Record(error_message=limits.TOO_MANY_ATOMS)
                continue
            comment = next(remaining_lines, "")
            atom_lines = list(islice(remaining_lines, atom_count))
            try:
                record = _parse_frame(comment, atom_lines, atom_count, entry.name)
            except InvalidRecord as error:
                record = Record(error_message=str(error))
                pushed_back_lines = iter([*atom_lines, *pushed_back_lines])
                remaining_lines = chain(pushed_back_lines, lines)
        elif words and not (record and record.error_message):
            if record and len(words) > 3 and words[0] in ATOMIC_NUMBERS:
                record.error_message = (
                    f"it has more atoms than its atom count, {len(record.numbers)}. Correct the count"
                )
            elif not (record and record.has_all_hydrogens):  # QM9 and PC9 append frequencies, SMILES and InChI
                if record:
                    yield record
                record = Record(error_message=f"expected an atom count, found '{line.strip()[:60]}'. Remove that line")
    if record:
        yield record
    if line_count > limits.MAX_LINES_PER_RECORD:
        raise InvalidRecord(limits.TOO_MANY_LINES)


def _parse_frame(comment: str, atom_lines: list[str], atom_count: int, file_name: str) -> Record:
    if len(atom_lines) < atom_count:
        raise InvalidRecord(f"the file ends after {len(atom_lines)} of {atom_count} atoms. Restore the rest")
    columns, scalar_columns = xyz_comments.get_columns(comment)
    try:
        record = _parse_regular_atoms(atom_lines, columns["species"], columns["pos"])
    except (KeyError, ValueError):
        record = _parse_irregular_atoms(atom_lines, columns["species"], columns["pos"])
    xyz_comments.parse_comment(comment, record, file_name)
    if len(columns) > 2:
        names = [name for name in ATOM_ARRAY_NAMES if name in columns]
        record.parse_atom_arrays({name: _parse_column(atom_lines, name, columns[name]) for name in names})
    if scalar_columns:
        rows = list(map(str.split, atom_lines))
        for name, column in scalar_columns.items():
            record.add_atom_field(name, [words[column] for words in rows if len(words) > column])
    return record


def _parse_regular_atoms(atom_lines: list[str], species_column: int, x_column: int) -> Record:
    """The fast path, for lines with equal word counts and numbers that `float` accepts."""
    words = " ; ".join([*atom_lines, ""]).split()
    width = words.index(";") + 1
    if words[width - 1 :: width] != [";"] * len(atom_lines) or width <= max(species_column + 1, x_column + 3):
        raise ValueError("unequal word counts")
    coordinates = [""] * (3 * len(atom_lines))
    coordinates[::3] = words[x_column::width]
    coordinates[1::3] = words[x_column + 1 :: width]
    coordinates[2::3] = words[x_column + 2 :: width]
    return Record(list(map(ATOMIC_NUMBERS.__getitem__, words[species_column::width])), list(map(float, coordinates)))


def _parse_irregular_atoms(atom_lines: list[str], species_column: int, x_column: int) -> Record:
    """The slow path, for Fortran and Mathematica exponents, numbered atoms (C12) and error messages."""
    numbers = []
    coordinates = []
    for atom_number, words in enumerate(map(str.split, atom_lines), start=1):
        try:
            symbol = words[species_column]
            numbers.append(ATOMIC_NUMBERS.get(symbol) or ATOMIC_NUMBERS[symbol.rstrip("0123456789")])
            coordinates += [parse_fortran_float(words[x_column + axis].replace(",", ".")) for axis in range(3)]
        except (KeyError, ValueError, IndexError):
            raise InvalidRecord(
                f"atom {atom_number} of {len(atom_lines)} reads '{' '.join(words)[:60]}', not an element and three "
                "coordinates. Correct that line or the atom count"
            ) from None
    return Record(numbers, coordinates)


def _parse_column(atom_lines: list[str], name: str, column: int) -> list[float]:
    try:
        return [float(line.split()[column]) for line in atom_lines]
    except (ValueError, IndexError):
        raise InvalidRecord(f"its {name} column is incomplete. Correct it") from None
