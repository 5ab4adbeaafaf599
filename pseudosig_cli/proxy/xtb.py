"""A single-point xTB calculation on one molecule."""

import numpy as np
from numpy.typing import NDArray

from pseudosig_cli.array_types import FloatArray
from pseudosig_cli.data.chemistry import BOHR, HARTREE
from pseudosig_cli.tblite_loader import import_tblite

VERSION = 1  # part of the cache file name: increment it whenever a value below changes
MAX_ATOMS = 500  # the cost is cubic: about 15 s at this size
ACCURACY = 100.0  # loose convergence: orbital energies move by 4 meV, far below xTB's own error
SOLVATED_METHOD = "GFN2/ALPB"  # GFN2 in implicit water

EDGE_WIDTH = 0.5  # eV
BAND_CENTERS = np.arange(-15.0, 1.0, 1.0)  # eV; energies at which each atom's density of states is sampled

MOLECULE_COLUMNS = ("homo", "lumo", "homo-1", "lumo+1", "dipole", "energy")
ATOM_COLUMNS = (
    *("homo share", "lumo share", "charge", "occupied edge", "virtual edge", "valence", "bond multiplicity"),
    *(f"states at {center:g} eV" for center in BAND_CENTERS),
)


def count_core_unpaired_electrons(numbers: NDArray[np.uint8]) -> int:
    """Count the unpaired 4f electrons of Ce to Yb, which GFN keeps in the core, configured as in Ln(III)."""
    f_counts = numbers[(numbers > 57) & (numbers < 71)].astype(int) - 57
    return int(np.minimum(f_counts, 14 - f_counts).sum())


def run_calculation(
    method: str,
    numbers: NDArray[np.uint8],
    positions: FloatArray,
    charge: int,
    multiplicity: int,
    solvent: str = "water",
) -> tuple[FloatArray, FloatArray] | None:
    """Return values [MOLECULE_COLUMNS] and [atoms, ATOM_COLUMNS], NaN for absent orbitals, or None if xTB fails.

    `method` is GFN2, GFN1, IPEA1 or SOLVATED_METHOD, which uses `solvent`. `multiplicity` counts 4f electrons too.
    """
    import_tblite()
    from tblite.exceptions import TBLiteRuntimeError, TBLiteValueError
    from tblite.interface import Calculator

    # tblite would silently accept an electron count that contradicts the spin.
    if len(numbers) > MAX_ATOMS or (int(numbers.sum()) - charge - multiplicity + 1) % 2:
        return None
    unpaired_count = multiplicity - 1 - count_core_unpaired_electrons(numbers)
    if unpaired_count < 0:  # a low-spin 4f shell: the valence shell takes its lowest spin
        unpaired_count %= 2
    try:
        hamiltonian = method.removesuffix("/ALPB") + "-xTB"
        calculator = Calculator(hamiltonian, numbers, positions / BOHR, charge, unpaired_count, logger=lambda _: None)
        calculator.set("verbosity", 0)
        calculator.set("accuracy", ACCURACY)
        calculator.set("save-integrals", 1)
        if method == SOLVATED_METHOD:
            calculator.add("alpb-solvation", solvent)
        result = calculator.singlepoint()
    except (TBLiteRuntimeError, TBLiteValueError):
        return None

    energies = result.get("orbital-energies") * HARTREE
    occupied_count = (round(result.get("orbital-occupations").sum()) + unpaired_count) // 2  # of the majority spin
    if not 0 < occupied_count <= len(energies):
        return None
    coefficients = result.get("orbital-coefficients")
    mulliken = coefficients * (result.get("overlap-matrix") @ coefficients)  # [basis functions, orbitals]
    function_atoms = calculator.get("shell-map")[calculator.get("orbital-map")]
    populations = np.add.reduceat(mulliken, np.searchsorted(function_atoms, np.arange(len(numbers)))).clip(0)
    bond_orders = result.get("bond-orders")[:, :, 0]

    occupied = slice(occupied_count - 1, None, -1)
    virtual = slice(occupied_count, None)
    homo, homo_1, homo_population, occupied_edge = _describe_band_edge(energies[occupied], populations[:, occupied], -1)
    lumo, lumo_1, lumo_population, virtual_edge = _describe_band_edge(energies[virtual], populations[:, virtual], 1)
    state_density = populations @ np.exp(-0.5 * ((energies[:, None] - BAND_CENTERS) / 0.7) ** 2)

    molecule = [homo, lumo, homo_1, lumo_1, np.linalg.norm(result.get("dipole")), result.get("energy") * HARTREE]
    atoms = [homo_population, lumo_population, result.get("charges"), occupied_edge, virtual_edge]
    atoms += [bond_orders.sum(1), (bond_orders**2).sum(1), np.sqrt(state_density)]
    return np.array(molecule), np.column_stack(atoms)


def _describe_band_edge(
    energies: FloatArray, populations: FloatArray, direction: int
) -> tuple[float, float, FloatArray, FloatArray]:
    """Return the first two `energies`, and each atom's population of the first orbital and its local band edge.

    Orbitals are ordered away from the gap: `direction` is -1 for occupied and 1 for virtual orbitals.
    """
    if not len(energies):
        missing = np.full(len(populations), np.nan)
        return np.nan, np.nan, missing, missing
    weights = np.exp(-np.abs(energies - energies[0]) / EDGE_WIDTH)
    edge = energies[0] - direction * EDGE_WIDTH * np.log(populations @ weights + 1e-4)
    # Mixing almost degenerate orbitals keeps the population a smooth function of the geometry.
    population = populations @ weights**8
    return energies[0], energies[1] if len(energies) > 1 else np.nan, population / population.sum(), edge
