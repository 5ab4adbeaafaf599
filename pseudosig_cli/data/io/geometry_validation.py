"""Detection of geometries that no molecule has. Molecules of equal size are checked together.

A "ratio" is a distance divided by the sum of the two covalent radii: about 1 for a single bond, 0.77 for N2.
"""

from collections.abc import Iterator

import numpy as np
from ase.data import covalent_radii
from numpy.typing import NDArray

from pseudosig_cli.array_types import BoolArray, FloatArray, IndexArray
from pseudosig_cli.data.chemistry import BOND_RADIUS_FACTOR, SYMBOLS
from pseudosig_cli.data.molecules import MoleculeSet

MAX_ABS_COORDINATE = 1e6  # Å
MIN_RATIO = 0.5  # the shortest real bond, in Cr2, has 0.60
COMPRESSED_RATIO = 0.6  # bonds converted from bohr twice have 0.41 to 0.56
UNBONDED_RATIO = 1.35  # bonds in bohr have at least 1.45
HOMONUCLEAR_UNBONDED_RATIO = 1.6  # H3, F3- and Zn3 have up to 1.55
MAX_UNBONDED_FRACTION = 0.75
MAX_BOHR_RATIO = 2.4
MAX_DIATOMIC_RATIO = 30  # below it, a diatomic may be a point of a dissociation curve
DRAWN_BOND_RATIO = 0.65
MULTIPLE_BOND_RATIO = 0.9  # double and triple bonds are shorter, aromatic bonds longer
PAULING_LENGTH = 0.3  # Å; the bond order grows by a factor of e when a bond shortens by this length
MIN_CARBON_VALENCE = 3.25  # an aromatic CH without its hydrogen has 3.1, a carbon in a cluster at least 3.3
MAX_FREE_VALENCE_WITH_CH = 6  # three carbene centers
MAX_CH_BOND_LENGTH = 1.3  # Å
PAIRS_PER_BLOCK = 2**16  # fits the CPU cache
RADII = covalent_radii.astype(np.float32)
NOBLE_GASES = [2, 10, 18, 36, 54, 86]
ORGANIC_ELEMENTS = [6, 7, 8, 16]

NON_FINITE_MESSAGE = f"a coordinate is not a finite number below {MAX_ABS_COORDINATE:g} Å. Correct it"
DRAWING_MESSAGE = "its coordinates are 2D. Supply 3D ones, or pass SMILES or SDF to `pseudosig prepare --embed`"


def find_geometry_errors(
    molecules: MoleculeSet, has_all_hydrogens: BoolArray, has_declared_state: BoolArray
) -> dict[int, str]:
    """Return the first error message of each invalid molecule, by index. Both masks are [molecules]."""
    numbers = molecules.numbers

    def count_atoms(mask: BoolArray) -> IndexArray:
        return np.add.reduceat(mask, molecules.offsets[:-1], dtype=np.int64)

    def has_atom(mask: BoolArray) -> BoolArray:
        return np.logical_or.reduceat(mask, molecules.offsets[:-1])

    is_non_finite = ~(np.abs(molecules.positions) < MAX_ABS_COORDINATE)
    positions = np.where(is_non_finite, 0.0, molecules.positions)
    min_ratios, bond_counts = _compute_contacts(molecules, positions)
    is_hydrogen = numbers == 1
    is_carbon = numbers == 6
    is_bonded = bond_counts > 0

    is_compressed = has_atom(numbers < 10) & (2 * count_atoms(min_ratios < COMPRESSED_RATIO) > molecules.sizes)
    is_reactive = ~np.isin(numbers, NOBLE_GASES)
    is_homonuclear = ~has_atom(numbers != np.repeat(numbers[molecules.offsets[:-1]], molecules.sizes))
    max_ratios = np.repeat(np.where(is_homonuclear, HOMONUCLEAR_UNBONDED_RATIO, UNBONDED_RATIO), molecules.sizes)
    reactive_counts = count_atoms(is_reactive)
    unbonded_counts = count_atoms(is_reactive & (min_ratios > max_ratios))
    is_expanded = (reactive_counts > 2) & (unbonded_counts > MAX_UNBONDED_FRACTION * reactive_counts)
    is_expanded |= (molecules.sizes > 1) & ~has_atom(min_ratios < MAX_DIATOMIC_RATIO)

    # A real planar molecule has no four-coordinate carbon, and its bonds to hydrogen are shorter than the others.
    is_drawing = (molecules.sizes > 2) & ~has_atom(np.abs(positions[:, 2]) > 1e-4)
    is_drawing &= has_atom(is_carbon & ((bond_counts > 3) | (min_ratios < DRAWN_BOND_RATIO))) | (
        has_atom(is_hydrogen) & has_atom(is_carbon & is_bonded) & ~has_atom(is_hydrogen & is_bonded)
    )

    # The hydrogen check is slow, so it runs only with few hydrogens or several chain carbons with long bonds.
    polar_site_counts = 2 * count_atoms(numbers == 7) + count_atoms(numbers == 8)
    is_unsaturated = is_carbon & is_bonded & (bond_counts < 4)
    has_few_hydrogens = has_atom(is_unsaturated) & (count_atoms(is_hydrogen) <= polar_site_counts)
    has_bare_chain = count_atoms(is_unsaturated & (bond_counts < 3) & (min_ratios > MULTIPLE_BOND_RATIO)) > 1

    errors: dict[int, str] = {}

    def iter_pending(mask: BoolArray) -> Iterator[tuple[int, slice]]:
        return (
            (index, molecules.get_atom_slice(index)) for index in np.flatnonzero(mask).tolist() if index not in errors
        )

    for index, _ in iter_pending(has_atom(is_non_finite[:, 0] | is_non_finite[:, 1] | is_non_finite[:, 2])):
        errors[index] = NON_FINITE_MESSAGE
    for index, atoms in iter_pending(has_atom(min_ratios < MIN_RATIO) | is_compressed):
        errors[index] = _format_short_distance(numbers[atoms], positions[atoms], min_ratios[atoms])
    for index, atoms in iter_pending(is_expanded):
        errors[index] = _format_long_distances(float(np.median(min_ratios[atoms])))
    for index, _ in iter_pending(is_drawing):
        errors[index] = DRAWING_MESSAGE
    for index, atoms in iter_pending((has_few_hydrogens | has_bare_chain) & ~has_all_hydrogens):
        if not has_bare_chain[index] and _has_ch_bond(numbers[atoms], positions[atoms]):
            continue
        state_valence = abs(int(molecules.charge[index])) + int(molecules.multiplicity[index]) - 1
        if message := _check_hydrogens(numbers[atoms], positions[atoms], has_declared_state[index], state_valence):
            errors[index] = message
    return errors


def _compute_contacts(molecules: MoleculeSet, positions: FloatArray) -> tuple[NDArray[np.float32], IndexArray]:
    """Return each atom's smallest ratio, which is infinite for a single atom, and its bond count."""
    min_ratios = np.empty(len(positions), dtype=np.float32)
    bond_counts = np.empty(len(positions), dtype=np.int64)
    x, y, z = np.ascontiguousarray(positions.T, dtype=np.float32)
    radii = RADII[molecules.numbers]
    for centers, others in _iter_blocks(molecules):
        squared_ratios = np.square(x[centers][:, None] - x[others])
        squared_ratios += np.square(y[centers][:, None] - y[others])
        squared_ratios += np.square(z[centers][:, None] - z[others])
        squared_ratios[centers[:, 0, None] == others[:, 0]] = np.inf
        squared_ratios /= np.square(radii[centers][:, None] + radii[others])
        min_ratios[centers] = np.sqrt(squared_ratios.min(axis=1))
        bond_counts[centers] = (squared_ratios < BOND_RADIUS_FACTOR**2).sum(axis=1, dtype=np.int16)
    return min_ratios, bond_counts


def _iter_blocks(molecules: MoleculeSet) -> Iterator[tuple[IndexArray, IndexArray]]:
    """Yield atom indices [some atoms, molecules] and [all atoms, molecules] of at most PAIRS_PER_BLOCK pairs."""
    for size in set(molecules.sizes.tolist()):
        atom_indices = np.arange(size)[:, None] + molecules.offsets[:-1][molecules.sizes == size]
        molecules_per_block = max(1, PAIRS_PER_BLOCK // size**2)
        centers_per_block = max(1, PAIRS_PER_BLOCK // size)
        for first_molecule in range(0, atom_indices.shape[1], molecules_per_block):
            others = atom_indices[:, first_molecule : first_molecule + molecules_per_block]
            for first_center in range(0, size, centers_per_block):
                yield others[first_center : first_center + centers_per_block], others


def _format_short_distance(numbers: NDArray[np.uint8], positions: FloatArray, min_ratios: NDArray[np.float32]) -> str:
    first = int(min_ratios.argmin())
    distances = np.linalg.norm(positions - positions[first], axis=1)
    distances[first] = np.inf
    bond_lengths = RADII[numbers] + RADII[numbers[first]]
    second = int((distances / bond_lengths).argmin())
    return (
        f"atoms {first + 1} ({SYMBOLS[numbers[first]]}) and {second + 1} ({SYMBOLS[numbers[second]]}) overlap: "
        f"their distance is {distances[second]:.2f} Å, and a bond is about {bond_lengths[second]:.2f} Å. "
        "Correct their positions, or convert the coordinates if their unit is not Å"
    )


def _format_long_distances(median_ratio: float) -> str:
    cause = f"its atoms are not bonded: the median nearest-neighbor distance is {median_ratio:.1f} bond lengths"
    if median_ratio < MAX_BOHR_RATIO:
        return f"{cause}. If the unit is bohr, multiply the coordinates by 0.529177; otherwise add the missing atoms"
    return f"{cause}. Convert the coordinates if their unit is not Å (1 Å is 100 pm)"


def _has_ch_bond(numbers: NDArray[np.uint8], positions: FloatArray) -> bool:
    carbon_positions = positions[numbers == 6]
    squared_distances = (np.square(carbon_positions - hydrogen).sum(axis=1) for hydrogen in positions[numbers == 1])
    return any(each.min() < MAX_CH_BOND_LENGTH**2 for each in squared_distances)


def _check_hydrogens(
    numbers: NDArray[np.uint8], positions: FloatArray, has_declared_state: bool, state_valence: int
) -> str:
    """Return an error message if the carbons have more free valences than a real species could.

    `state_valence` is the number of free valences that the charge and the unpaired electrons explain.
    """
    free_valences = []
    for position in positions[numbers == 6]:
        vectors = positions - position
        distances = np.linalg.norm(vectors, axis=1)
        is_neighbor = (distances > 0) & (distances < BOND_RADIUS_FACTOR * (RADII[numbers] + RADII[6]))
        free_valences.append(_count_free_valences(numbers[is_neighbor], vectors[is_neighbor]))
    free_valence = sum(free_valences)
    is_single_center = free_valence == max(free_valences) <= 2
    if _has_ch_bond(numbers, positions):
        max_free_valence = MAX_FREE_VALENCE_WITH_CH + state_valence
    elif (numbers == 6).all():  # a carbon cluster may have a few two-coordinate edge atoms
        max_free_valence = len(numbers) // 5
    elif 1 in numbers or (is_single_center and has_declared_state):
        max_free_valence = max(2, state_valence)
    else:
        max_free_valence = state_valence
    if free_valence <= max_free_valence:
        return ""
    alternative = ", or declare its multiplicity if it is a carbene or a radical" if is_single_center else ""
    return f"its hydrogens are missing: the carbons have about {free_valence} free valences. Add them{alternative}"


def _count_free_valences(neighbors: NDArray[np.uint8], vectors: FloatArray) -> int:
    """Estimate how many hydrogens a carbon lacks, from the atomic numbers of its `neighbors` and its bond vectors."""
    if not 0 < len(neighbors) < 4 or not np.isin(neighbors, ORGANIC_ELEMENTS).any():
        return 0
    distances = np.linalg.norm(vectors, axis=1)
    single_bond_lengths = RADII[neighbors] + RADII[6]
    ratios = distances / single_bond_lengths
    # The unit bond vectors of a linear or planar center cancel; those of a CH or CH2 group sum to about 1.
    imbalance = np.linalg.norm((vectors / distances[:, None]).sum(axis=0))
    if len(neighbors) == 1:
        has_vacancy = ratios[0] > MULTIPLE_BOND_RATIO
    elif len(neighbors) == 2:  # the acute corners of C3 and C4 rings differ from cyclopropane by shorter bonds
        has_vacancy = imbalance > 0.6 and (imbalance < 1.6 or ratios.mean() > 0.97)
    else:
        has_vacancy = imbalance > 0.85
    valence = np.exp((single_bond_lengths - distances) / PAULING_LENGTH).sum()
    return min(round(4 - valence), 4 - len(neighbors)) if has_vacancy and valence < MIN_CARBON_VALENCE else 0
