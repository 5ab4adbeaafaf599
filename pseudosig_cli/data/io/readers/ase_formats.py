"""Formats that ASE reads: its trajectories and databases, and other programs' geometry files."""

from collections.abc import Iterator
from contextlib import contextmanager

import ase.db
import ase.io
from ase.neighborlist import neighbor_list

from pseudosig_cli.data.chemistry import BOHR
from pseudosig_cli.data.io.archives import Entry
from pseudosig_cli.data.io.readers import ASE_FORMATS, get_format_key
from pseudosig_cli.data.io.readers.atoms import create_record
from pseudosig_cli.data.io.records import InvalidRecord, Record
from pseudosig_cli.errors import PseudosigError

LENGTH_FACTORS = {"ang": 1.0, "angstrom": 1.0, "a": 1.0, "å": 1.0, "bohr": BOHR, "a0": BOHR, "nm": 10.0, "pm": 0.01}
MIN_IMAGE_DISTANCE = 3.0  # Å, between a molecule in a box and its periodic images


def read_frames(entry: Entry) -> Iterator[Record]:
    with entry.as_file() as path, _translate_errors():
        for atoms in ase.io.iread(path, ":", ASE_FORMATS[get_format_key(entry)], do_not_split_by_at_sign=True):
            if entry.suffix == ".cube":  # ASE reports the grid as a periodic cell
                atoms.pbc = neighbor_list("S", atoms, MIN_IMAGE_DISTANCE).any()
            yield create_record(atoms, atoms.info, {})


def read_database(entry: Entry) -> Iterator[Record]:
    """Labels are key-value pairs or, as SchNetPack stores them, data with units in the metadata."""
    with entry.as_file() as path, _translate_errors():
        database = ase.db.connect(path, type=entry.suffix[1:], use_lock_file=False)
        database.count()  # ASE loads the metadata on its first query
        # SchNetPack also accepts a conversion factor, which does not name a unit.
        property_units = database.metadata.get("_property_unit_dict", {})
        units = {key: unit for key, unit in property_units.items() if isinstance(unit, str)}
        length_unit = database.metadata.get("_distance_unit") or "Ang"
        length_factor = LENGTH_FACTORS.get(length_unit.lower()) if isinstance(length_unit, str) else length_unit
        if length_factor is None:
            raise InvalidRecord(f"its _distance_unit '{length_unit}' is unknown. Use Ang, Bohr, nm or pm")
        for row in database.select():
            atoms = row.toatoms()
            atoms.positions *= length_factor
            yield create_record(atoms, {**row.data, **row.key_value_pairs}, units)


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except (PseudosigError, InvalidRecord):
        raise
    except Exception as error:  # ASE's parsers raise arbitrary exception types on a malformed file
        raise InvalidRecord(f"ASE cannot read it ({error!r}). Export it again, for example as extxyz") from error
