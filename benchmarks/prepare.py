"""`pseudosig prepare` on raw QM9 files in a tar.bz2, as published, beside an ASE loop over one plain extxyz file.

Both read the same molecules and labels, and both run as new processes, so imports count.
"""

import io
import tarfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.commands import run_pseudosig, run_python
from benchmarks.measurement import Measurement, Results
from benchmarks.session import Session
from pseudosig_cli.data import cache
from pseudosig_cli.data.chemistry import HARTREE, SYMBOLS, format_formula
from pseudosig_cli.data.io import sources
from pseudosig_cli.data.io.readers.xyz_comments import QM9_UNITS

MOLECULE_COUNT = 130_000
REPEAT_COUNT = 3
MIN_SPEEDUP = 3
ASE_LOOP = """
import sys, ase.io
read = [(atoms.numbers, atoms.positions, atoms.info["homo"]) for atoms in ase.io.iread(sys.argv[1])]
assert len(read) == int(sys.argv[2])
"""


def measure_prepare(session: Session) -> Results:
    count = 2000 if session.is_quick else MOLECULE_COUNT
    archive, extxyz, output = (session.directory / name for name in ("raw.tar.bz2", "all.extxyz", "prepared.h5"))
    _write_inputs(archive, extxyz, count)
    rates = []
    ase_rates = []
    for _ in range(1 if session.is_quick else REPEAT_COUNT):
        rates.append(count / run_pseudosig("prepare", archive, "-o", output, "--overwrite").seconds)
        ase_rates.append(count / run_python("-c", ASE_LOOP, extxyz, count).seconds)
    assert cache.describe(output)["molecules"] == count
    name = f"prepare, {count:,} raw QM9 files in tar.bz2"
    yield Measurement(name, rates, "mol/s", "ASE on extxyz", ase_rates, MIN_SPEEDUP)


def _generate_records(count: int) -> Iterator[tuple[str, str, str]]:
    """Yield each molecule's file name, raw text and extxyz text.

    Partial charges, frequencies and all labels but three are random, to the real number of digits.
    """
    qm9 = sources.load_molecules("qm9")
    random = np.random.default_rng(0)
    for index in np.linspace(0, len(qm9) - 1, count).astype(int):
        atoms = qm9.get_atom_slice(index)
        numbers = qm9.numbers[atoms].tolist()
        gdb_number = int(qm9.ids[index].removeprefix("gdb_"))
        values = dict(zip(QM9_UNITS, random.uniform(0, 9, len(QM9_UNITS)).round(5).tolist(), strict=True))
        values |= {name: round(qm9.labels[name].values[index] / HARTREE, 4) for name in ("homo", "lumo", "gap")}
        lines = [
            f"{SYMBOLS[number]}\t{x: .10f}\t{y: .10f}\t{z: .10f}"
            for number, (x, y, z) in zip(numbers, qm9.positions[atoms].tolist(), strict=True)
        ]
        charges = random.uniform(-0.5, 0.5, len(lines)).tolist()
        frequencies = np.sort(random.uniform(50, 3800, max(3 * len(lines) - 6, 1))).round(4).tolist()
        name = format_formula(numbers)
        raw = [
            str(len(lines)),
            "\t".join([f"gdb {gdb_number}", *map(str, values.values()), ""]),
            *(f"{line}\t{charge: .6f}" for line, charge in zip(lines, charges, strict=True)),
            "\t".join(map(str, frequencies)),
            f"{name}\t{name}\t",
            f"InChI=1S/{name}\tInChI=1S/{name}\n",
        ]
        pairs = " ".join(f"{key}={value}" for key, value in values.items())
        extended = [str(len(lines)), f'Properties=species:S:1:pos:R:3 {pairs} pbc="F F F"', *lines, ""]
        yield f"dsgdb9nsd_{gdb_number:06}.xyz", "\n".join(raw), "\n".join(extended)


def _write_inputs(archive: Path, extxyz: Path, count: int) -> None:
    with tarfile.open(archive, "w:bz2", format=tarfile.GNU_FORMAT) as tar, extxyz.open("w") as file:
        for name, raw, extended in _generate_records(count):
            member = tarfile.TarInfo(name)
            member.size = len(raw)
            tar.addfile(member, io.BytesIO(raw.encode()))
            file.write(extended)
