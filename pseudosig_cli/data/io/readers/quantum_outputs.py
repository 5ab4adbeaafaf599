"""The result of a quantum-chemistry job, shared by the Gaussian and ORCA readers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from pseudosig_cli.data.io.records import Field, InvalidRecord, Record

CRASHED_MESSAGE = "the job did not terminate normally. Run it again"
UNCONVERGED_MESSAGE = "the job did not converge. Run it to convergence"
GHOST_BASIS = "with ghost basis"  # suffix of the level of theory
XYZ_REMEDY = "Pass the geometry as xyz and the labels with --labels-from"

Atom = tuple[int, str, str, str]  # atomic number and coordinates in Å, as printed


@dataclass(frozen=True)
class JobResult:
    """Ground-state values at one geometry. Energies are in hartree."""

    atoms: Sequence[Atom]
    charge: str
    multiplicity: str
    energy: float
    energy_level: str
    occupied_energies: Sequence[float]  # of both spins
    virtual_energies: Sequence[float]
    orbital_level: str

    def to_record(self) -> Record:
        labels = {Field("energy", "hartree", self.energy_level): self.energy}
        if self.occupied_energies:
            labels[Field("homo", "hartree", self.orbital_level)] = max(self.occupied_energies)
        if self.virtual_energies:
            labels[Field("lumo", "hartree", self.orbital_level)] = min(self.virtual_energies)
        record = Record(
            [atom[0] for atom in self.atoms],
            [float(value) for atom in self.atoms for value in atom[1:]],
            fields=tuple(labels),
            values=list(labels.values()),
            has_all_hydrogens=True,
        )
        record.declare_state("charge", self.charge, "the job")
        record.declare_state("multiplicity", self.multiplicity, "the job")
        return record


def find_last(pattern: re.Pattern[str], text: str) -> re.Match[str] | None:
    return next(reversed(list(pattern.finditer(text))), None)


def split_table(table: str, row_pattern: re.Pattern[str]) -> list[tuple[str, ...]]:
    """Return the groups of `row_pattern` for each line of a coordinate table. Every line must match."""
    rows = []
    for line in filter(str.strip, table.splitlines()):
        if not (match := row_pattern.fullmatch(line.rstrip())):
            raise InvalidRecord(f"the coordinate line '{line.strip()[:80]}' is malformed. Copy the file again")
        rows.append(match.groups())
    return rows


def build_unsupported_error(job_type: str) -> InvalidRecord:
    return InvalidRecord(f"its job type, {job_type}, is not supported. {XYZ_REMEDY}")


def build_missing_error(section: str) -> InvalidRecord:
    return InvalidRecord(f"the output has no {section}. {XYZ_REMEDY}")
