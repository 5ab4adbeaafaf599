"""The table of formats. A reader's module, and the library that it uses, is imported on first use."""

import re
from collections.abc import Callable, Iterator
from functools import cache
from pkgutil import resolve_name

from pseudosig_cli.data.io.archives import Entry
from pseudosig_cli.data.io.records import Record

Reader = Callable[[Entry], Iterator[Record]]

ASE_FORMATS = {
    ".traj": "traj",
    ".cif": "cif",
    ".cube": "cube",
    ".gen": "gen",
    ".vasp": "vasp",
    ".xsf": "xsf",
    "POSCAR": "vasp",
    "CONTCAR": "vasp",
}

# Keyed by suffix, or by name for a file without one.
READERS = {
    **dict.fromkeys([".xyz", ".extxyz"], "xyz:read_frames"),
    **dict.fromkeys([".sdf", ".sd", ".mol"], "connection_tables:read_sdf"),
    ".mol2": "connection_tables:read_mol2",
    ".pdb": "connection_tables:read_pdb",
    **dict.fromkeys([".tmol", ".coord", "coord"], "turbomole:read_coord"),
    **dict.fromkeys([".smi", ".smiles", ".cxsmiles"], "smiles:read_list"),
    **dict.fromkeys([".csv", ".tsv", ".xlsx"], "smiles:read_table"),
    ".npz": "arrays:read_npz",
    **dict.fromkeys([".h5", ".hdf5"], "arrays:read_cache"),
    **dict.fromkeys([".db", ".json"], "ase_formats:read_database"),
    **dict.fromkeys([".gjf", ".com"], "gaussian_input:read_input"),
    **dict.fromkeys(ASE_FORMATS, "ase_formats:read_frames"),
}

# Any other file is identified by its first bytes.
XYZ_SIGNATURE = rb"\A(\xef\xbb\xbf)?\s*\d+[ \t]*(\r\n?|\n)[^\r\n]*(\r\n?|\n)\s*\w+([ \t]+[-+]?[\d.]\S*){3}"
SIGNATURES = {
    re.compile(rb"Entering Gaussian System|Gaussian, Inc\."): "gaussian:read_gaussian",
    re.compile(rb"\* O   R   C   A \*"): "orca:read_orca",
    re.compile(XYZ_SIGNATURE): "xyz:read_frames",
    re.compile(rb"\A\x89HDF"): "arrays:read_cache",
}
SIGNATURE_BYTES = 2**15

# In a directory or an archive, these are labels, settings, job inputs, earlier results or nested archives.
EXPLICIT_ONLY_SUFFIXES = {".csv", ".tsv", ".xlsx", ".json", ".gjf", ".com", ".h5", ".hdf5", ".tar", ".zip"}


def get_reader(entry: Entry) -> Reader | None:
    if entry.is_member and entry.suffix in EXPLICIT_ONLY_SUFFIXES:
        return None
    name = READERS.get(get_format_key(entry))
    if name is None:
        head = entry.stream.read(SIGNATURE_BYTES)
        entry.stream.seek(0)
        default = "smiles:read_list" if entry.suffix == ".txt" and not entry.is_member else None
        name = next((reader for signature, reader in SIGNATURES.items() if signature.search(head)), default)
    return _import_reader(name) if name else None


def get_format_key(entry: Entry) -> str:
    return entry.suffix or entry.stem.rpartition("/")[2]


@cache
def _import_reader(name: str) -> Reader:
    return resolve_name(f"{__name__}.{name}")
