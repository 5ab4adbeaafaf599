"""The named feature blocks of the kernel model for per-atom targets.

An atom's features depend on its molecule alone, and not on that molecule's orientation or atom order.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from ase.data import covalent_radii
from numpy.typing import NDArray

from pseudosig_cli.array_types import FloatArray
from pseudosig_cli.data.graph_hash import BOND_RADIUS_FACTOR
from pseudosig_cli.data.molecules import MoleculeSet
from pseudosig_cli.data.rows import Rows
from pseudosig_cli.proxy import xtb
from pseudosig_cli.proxy.labels import ATOM_COLUMNS, PRIMARY_METHOD, ProxyLabels

MAX_ATOM_COUNT = 2000  # of a molecule; the pair arrays grow with its square
SHELL_COUNT = 3  # bonds
RING_SIZES = range(3, 8)
CUTOFF = 6.0  # Å, of the densities
DENSITY_RADII = np.array([1.2, 2.0, 2.6, 3.3, 4.2])  # Å
DENSITY_WIDTH = 0.45  # Å
PARTNER_STRETCH_SCALE = 0.04  # Å; a double bond is about 0.2 Å shorter than a single one
XTB_NAMES = xtb.ATOM_COLUMNS[2:]  # the frontier populations depend on the whole molecule
XTB_SCALARS = XTB_NAMES[:5]  # the density of states follows
GEOMETRY_SCALARS = ("mean stretch", "max stretch", "min stretch", "asymmetry", "thickness", "width", "length")
_XTB_INDICES = [ATOM_COLUMNS.index((PRIMARY_METHOD, name)) for name in XTB_NAMES]


@dataclass(frozen=True)
class _Environments:
    """What the blocks read about the atoms of one molecule. Pair arrays are [center, neighbor, ...]."""

    numbers: NDArray[np.uint8]  # [atoms]
    positions: FloatArray  # [atoms, 3], Å
    state: tuple[int, int]  # charge and multiplicity
    xtb: FloatArray  # [atoms, XTB_NAMES]; NaN where missing
    elements: NDArray[np.uint8]  # those that have a column

    @cached_property
    def distances(self) -> FloatArray:
        """Infinite from an atom to itself."""
        distances = np.linalg.norm(self.positions - self.positions[:, None], axis=2)
        np.fill_diagonal(distances, np.inf)
        return distances

    @cached_property
    def harmonics(self) -> list[FloatArray]:
        """For degrees 1 to 3, the real spherical harmonics of each pair's direction, as a vector of unit length."""
        directions = (self.positions - self.positions[:, None]) / self.distances[..., None]
        x, y, z = np.moveaxis(directions, 2, 0)
        second = [x * y, y * z, x * z, (x * x - y * y) / 2, (3 * z * z - 1) / 12**0.5]
        third = [y * (3 * x * x - y * y), x * (x * x - 3 * y * y), 24**0.5 * x * y * z, 6**0.5 * z * (x * x - y * y)]
        third += [0.6**0.5 * x * (5 * z * z - 1), 0.6**0.5 * y * (5 * z * z - 1), 0.4**0.5 * z * (5 * z * z - 3)]
        return [directions, 3**0.5 * np.stack(second, 2), (5 / 8) ** 0.5 * np.stack(third, 2)]

    @cached_property
    def radius_sums(self) -> FloatArray:
        return covalent_radii[self.numbers] + covalent_radii[self.numbers, None]

    @cached_property
    def bonds(self) -> FloatArray:
        return (self.distances < BOND_RADIUS_FACTOR * self.radius_sums).astype(float)

    @cached_property
    def shells(self) -> list[FloatArray]:
        """For 0 to SHELL_COUNT bonds, the mask of the pairs that are that far apart."""
        shells: list[FloatArray] = [np.eye(len(self.numbers))]
        for _ in range(SHELL_COUNT):
            shells.append(np.where(sum(shells), 0.0, shells[-1] @ self.bonds > 0))
        return shells

    @cached_property
    def stretches(self) -> FloatArray:
        """Bond lengths minus the covalent radii, which measure bond orders; zero for other pairs."""
        return np.where(self.bonds, self.distances - self.radius_sums, 0)

    @cached_property
    def bond_moments(self) -> list[FloatArray]:
        """The `harmonics` summed over each atom's bonds."""
        return [np.einsum("ij,ijm->im", self.bonds, harmonics) for harmonics in self.harmonics]

    @cached_property
    def geometry(self) -> FloatArray:
        """[atoms, GEOMETRY_SCALARS]. The last three are the principal moments of the bond directions."""
        degrees = self.bonds.sum(1)
        stretches = np.where(self.bonds + np.diag(degrees == 0), self.stretches, np.nan)
        directions = self.harmonics[0] * self.bonds[..., None]
        return np.column_stack(
            [
                self.stretches.sum(1) / degrees.clip(1),
                np.fmax.reduce(stretches, 1),
                np.fmin.reduce(stretches, 1),
                np.linalg.norm(self.bond_moments[0], axis=1),
                np.linalg.eigvalsh(directions.transpose(0, 2, 1) @ directions),
            ]
        )

    @cached_property
    def element_masks(self) -> FloatArray:
        return (self.numbers[:, None] == self.elements).astype(float)

    @cached_property
    def types(self) -> FloatArray:
        """Masks of the elements, then of C, N and O with one, two and three bonds."""
        is_type = (self.numbers[:, None, None] == [[6], [7], [8]]) & (self.bonds.sum(1)[:, None, None] == [1, 2, 3])
        return np.hstack([self.element_masks, is_type.reshape(-1, 9)])

    @cached_property
    def element_classes(self) -> FloatArray:
        """Masks of H, of the elements up to C, of N, of O, and of the heavier ones."""
        return np.eye(5)[np.searchsorted([1, 6, 7, 8], self.numbers)]

    @cached_property
    def rings(self) -> FloatArray:
        """[atoms, RING_SIZES]: half the count of the atom's bonds whose smallest ring has each size."""
        is_inner = self.bonds.sum(1) > 1
        sources, targets = np.nonzero(self.bonds * is_inner * is_inner[:, None])
        steps = ((targets[:, None] == sources) & (sources[:, None] != targets)).astype(np.float32)  # without reversal
        walks = steps @ steps
        is_closed = np.array([(walks := walks @ steps).diagonal() > 0 for _ in RING_SIZES])
        return self.shells[0][:, sources] @ (is_closed & (is_closed.cumsum(0) == 1)).T / 2

    @cached_property
    def radial_basis(self) -> FloatArray:
        distances = self.distances.clip(max=CUTOFF)[..., None]
        envelope = np.cos(0.5 * np.pi * distances / CUTOFF) ** 2
        return envelope * np.exp(-0.5 * ((distances - DENSITY_RADII) / DENSITY_WIDTH) ** 2)

    def average_shell(self, bond_count: int, values: FloatArray) -> FloatArray:
        """Return the mean of `values` [atoms, columns] over the heavy atoms that are `bond_count` bonds away."""
        weights = self.shells[bond_count] * (self.numbers > 1)
        return weights @ values / weights.sum(1, keepdims=True).clip(1)

    def average_partners(self, values: FloatArray) -> FloatArray:
        """Return the mean of `values` over the bonded heavy atoms, weighted toward the bond of the highest order."""
        weights = self.bonds * (self.numbers > 1) * np.exp(-self.stretches / PARTNER_STRETCH_SCALE)
        return weights @ values / weights.sum(1, keepdims=True).clip(1e-12)

    def expand_density(self, weights: FloatArray) -> list[FloatArray]:
        """For each degree, return the coefficients [atoms, radii × channels, orders] of `weights` [atoms, channels]."""
        count = len(weights)
        densities = (self.radial_basis[..., None] * weights[:, None]).reshape(count, count, -1).transpose(0, 2, 1)
        return [densities @ harmonics for harmonics in self.harmonics]

    def project_density(self, weights: FloatArray) -> FloatArray:
        """Return the density of `weights` around each atom, resolved by its angles with that atom's bonds."""
        pairs = zip(self.expand_density(weights), self.bond_moments, strict=True)
        return np.hstack([np.einsum("icm,im->ic", density, moment) for density, moment in pairs])

    def compute_power_spectrum(self, weights: FloatArray) -> FloatArray:
        """Return the density of `weights` resolved by the angles between neighbors, as in SOAP."""
        products = [density @ density.transpose(0, 2, 1) for density in self.expand_density(weights)]
        return np.hstack([product[:, *np.triu_indices(product.shape[1])] for product in products])

    def sum_inverse_powers(self, weights: FloatArray, power: int, min_bond_count: int) -> FloatArray:
        """Sum `weights` / distance ** `power` over the atoms that are at least `min_bond_count` bonds away."""
        return ((1 - sum(self.shells[:min_bond_count])) / self.distances**power) @ weights


def _compute_anisotropy(atoms: _Environments) -> FloatArray:
    """Sum the dipolar coupling (3 cos²θ - 1) / r³ to the bonds of each type of atom: planar groups act through it."""
    couplings = np.einsum("ijm,jm->ij", atoms.harmonics[1], atoms.bond_moments[1]) / atoms.distances**3
    is_unsaturated = atoms.bonds.sum(1, keepdims=True) < 4
    return (couplings * (1 - atoms.bonds)) @ np.hstack([atoms.types, is_unsaturated * atoms.rings[:, 2:4].clip(max=1)])


def _compute_electrostatics(atoms: _Environments) -> FloatArray:
    """Return the potential of xTB's charges, with and without bonded atoms, and the field along bonds and in all."""
    charges = atoms.xtb[:, 0]
    field = np.einsum("ij,ijm->im", (1 - atoms.bonds) * charges / atoms.distances**2, atoms.harmonics[0])
    potentials = [atoms.sum_inverse_powers(charges, 1, bond_count) for bond_count in (1, 2)]
    return np.column_stack([*potentials, (field * atoms.bond_moments[0]).sum(1), np.linalg.norm(field, axis=1)])


def _describe_shell(atoms: _Environments, bond_count: int) -> FloatArray:
    charges, _, _, valences, multiplicities = atoms.xtb[:, : len(XTB_SCALARS)].T
    sums = atoms.shells[bond_count] @ np.column_stack([charges, charges**2, multiplicities - valences])
    return np.hstack([atoms.average_shell(bond_count, atoms.xtb[:, : len(XTB_SCALARS)]), sums])


def _split_columns(
    prefix: str, names: Collection[str], get_values: Callable[[_Environments], FloatArray]
) -> dict[str, Callable[[_Environments], FloatArray]]:
    """Return one block for each column, so that each has a weight of its own."""

    def build_block(index: int) -> Callable[[_Environments], FloatArray]:
        return lambda atoms: get_values(atoms)[:, [index]]

    return {f"{prefix}_{name.replace(' ', '_')}": build_block(index) for index, name in enumerate(names)}


# As for features.BLOCKS, a changed definition needs a new name, and the prefix "xtb" marks the blocks that read xTB
# labels. A number counts the bonds to the neighbors that the block describes.
ATOM_BLOCKS: dict[str, Callable[[_Environments], FloatArray]] = {
    "charge_and_spin": lambda a: np.tile(a.state, (len(a.numbers), 1)),
    "element": lambda a: a.element_masks,
    "types_1": lambda a: a.shells[1] @ a.types,
    "types_2": lambda a: a.shells[2] @ a.types,
    "types_3": lambda a: a.shells[3] @ a.types,
    "rings": lambda a: np.hstack([a.rings, a.bonds @ a.rings]),
    "stretches": lambda a: a.stretches @ a.element_masks,
    "stretches_1": lambda a: a.bonds @ a.stretches @ a.element_classes,
    "partner": lambda a: a.average_partners(np.hstack([a.geometry, a.element_classes])),
    "radial_density": lambda a: (a.radial_basis.transpose(0, 2, 1) @ a.element_classes).reshape(len(a.numbers), -1),
    **_split_columns("geometry", GEOMETRY_SCALARS, lambda a: a.geometry),
    "geometry_1": lambda a: a.average_shell(1, a.geometry),
    "geometry_2": lambda a: a.average_shell(2, a.geometry),
    "bond_angles": lambda a: a.project_density(a.element_classes),
    "power_spectrum": lambda a: a.compute_power_spectrum(np.eye(2)[(a.numbers > 1).astype(int)]),
    "anisotropy": _compute_anisotropy,
    "contacts": lambda a: np.hstack([a.sum_inverse_powers(a.element_classes, power, 3) for power in (3, 6)]),
    **_split_columns("xtb", XTB_SCALARS, lambda a: a.xtb),
    "xtb_local_gap": lambda a: 1 / (a.xtb[:, [2]] - a.xtb[:, [1]]).clip(0.5),
    "xtb_partner": lambda a: a.average_partners(a.xtb[:, : len(XTB_SCALARS)]),
    "xtb_classes_1": lambda a: np.hstack([a.bonds @ (a.element_classes * a.xtb[:, [index]]) for index in (0, 4)]),
    "xtb_states": lambda a: a.xtb[:, len(XTB_SCALARS) :],
    "xtb_states_1": lambda a: a.average_shell(1, a.xtb[:, len(XTB_SCALARS) :]),
    "xtb_shell_1": lambda a: _describe_shell(a, 1),
    "xtb_shell_2": lambda a: _describe_shell(a, 2),
    "xtb_electrostatics": _compute_electrostatics,
    "xtb_power_spectrum": lambda a: a.compute_power_spectrum(np.c_[a.numbers > 1, a.xtb[:, 0]]),
}


@dataclass(frozen=True)
class AtomFeaturizer:
    elements: NDArray[np.uint8]  # of the training molecules; each has its own columns
    labeled_elements: NDArray[np.uint8]

    def select_rows(self, molecules: MoleculeSet) -> Rows:
        """Return the atoms that get a prediction."""
        is_small = np.repeat(molecules.sizes <= MAX_ATOM_COUNT, molecules.sizes)
        return Rows(molecules, "atom", np.flatnonzero(is_small & np.isin(molecules.numbers, self.labeled_elements)))

    def compute_blocks(
        self, rows: Rows, labels: ProxyLabels | None, names: Collection[str] = ATOM_BLOCKS
    ) -> dict[str, NDArray[np.float32]]:
        """Return [rows, width] for each of `names` that is in ATOM_BLOCKS; NaN where xTB failed.

        `labels` are xTB's, for `rows.molecules`. Without them, the blocks that read them are left out.
        `rows` are ascending, and at least one.
        """
        molecules = rows.molecules
        is_selected = rows.scatter(np.ones(len(rows), bool))
        names = [name for name in ATOM_BLOCKS if name in names and (labels or not name.startswith("xtb"))]
        parts: dict[str, list[NDArray[np.float32]]] = {name: [] for name in names}
        for index in np.unique(rows.molecule_indices):
            atoms = molecules.get_atom_slice(index)
            environments = _Environments(
                molecules.numbers[atoms],
                molecules.positions[atoms],
                (molecules.charge[index], molecules.multiplicity[index]),
                labels.atoms[atoms, _XTB_INDICES].astype(float) if labels else np.empty(0),
                self.elements,
            )
            for name in names:
                parts[name].append(ATOM_BLOCKS[name](environments)[is_selected[atoms]].astype(np.float32))
        return {name: np.concatenate(parts.pop(name)) for name in names}
