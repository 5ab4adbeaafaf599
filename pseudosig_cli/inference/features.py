"""The named feature blocks of the kernel model. A molecule's features depend on that molecule alone."""

import hashlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import product
from typing import Any, Self

import numpy as np
from ase.data import covalent_radii
from numpy.typing import NDArray

from pseudosig_cli.array_types import FloatArray, IndexArray
from pseudosig_cli.data.graph_hash import BOND_RADIUS_FACTOR, HashArray, find_bonds, mix_bits
from pseudosig_cli.data.molecules import MoleculeSet
from pseudosig_cli.errors import PseudosigError
from pseudosig_cli.inference.gaussian_process import FeatureBlocks
from pseudosig_cli.proxy import xtb
from pseudosig_cli.proxy.labels import ATOM_COLUMNS, AUXILIARY_METHODS, MOLECULE_COLUMNS, PRIMARY_METHOD, ProxyLabels
from pseudosig_cli.worker_pool import WorkerPool

AUXILIARY_BLOCK = "xtb_auxiliary"
SOLVATION_BLOCK = "xtb_solvation"
HASH_BIN_COUNT = 1024
DESCRIPTOR_SECONDS = 0.002  # a third of the time for a drug-sized molecule, since a worker must first import SciPy
GRAPH_RADIUS = 2  # bonds
CACHE_SIZE = 4096  # molecules, of 20 kB each, whose blocks several targets or conditions share
_ATOM_INDICES = [ATOM_COLUMNS.index((PRIMARY_METHOD, name)) for name in xtb.ATOM_COLUMNS]
_MOLECULE_INDICES = [MOLECULE_COLUMNS.index((PRIMARY_METHOD, name)) for name in xtb.MOLECULE_COLUMNS]
_AUXILIARY_INDICES = [index for index, (method, _) in enumerate(MOLECULE_COLUMNS) if method in AUXILIARY_METHODS]

CacheEntry = dict[str, NDArray[np.float32]]  # one molecule's blocks


@dataclass(frozen=True)
class _Molecule:
    """What the blocks read about one molecule. xTB values are NaN where missing."""

    numbers: NDArray[np.uint8]  # [atoms]
    positions: FloatArray  # [atoms, 3], Å
    charge: int
    multiplicity: int
    proxy_values: FloatArray  # a row of ProxyLabels.molecules
    proxy_atom_values: NDArray[np.float16]  # its rows of ProxyLabels.atoms
    solvation_energy: float
    proxy_residual: float

    def compute_digest(self) -> bytes:
        """Hash every field but `proxy_residual`, which depends on the model."""
        scalars = np.array([self.charge, self.multiplicity, self.solvation_energy])
        arrays = self.numbers, self.positions, scalars, self.proxy_values, self.proxy_atom_values
        return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).digest()

    @cached_property
    def xtb(self) -> dict[str, float]:
        return dict(zip(xtb.MOLECULE_COLUMNS, self.proxy_values[_MOLECULE_INDICES], strict=True))

    @cached_property
    def xtb_atoms(self) -> FloatArray:
        """[xtb.ATOM_COLUMNS, atoms]: the HOMO and LUMO populations, the charge, and the other values."""
        return self.proxy_atom_values[:, _ATOM_INDICES].T.astype(np.float64)

    @cached_property
    def bonds(self) -> IndexArray:
        """[2, directed bonds]"""
        starts, neighbors = find_bonds(self.positions, covalent_radii[self.numbers] * BOND_RADIUS_FACTOR)
        return np.array([np.repeat(np.arange(len(self.numbers)), np.diff(starts)), neighbors], np.int64)

    @cached_property
    def colors(self) -> HashArray:
        """[radii, atoms]: Weisfeiler-Lehman hashes of each atom's neighborhood, to one bond beyond GRAPH_RADIUS."""
        mix_array_bits = mix_bits.py_func  # NumPy applies it to arrays
        colors = [mix_array_bits(self.numbers.astype(np.uint64))]
        for _ in range(GRAPH_RADIUS + 1):
            sums = colors[-1] * np.uint64(3)
            np.add.at(sums, self.bonds[0], mix_array_bits(colors[-1])[self.bonds[1]])
            colors.append(mix_array_bits(sums))
        return np.array(colors)

    def get_descriptor_arguments(self) -> tuple[Any, ...]:
        """Return the arguments of `descriptors.describe_bond_graph`."""
        return self.numbers, self.bonds.T[self.bonds[0] < self.bonds[1]], self.charge, self.colors[-1] / 2.0**64


def _count_neighborhoods(
    molecule: _Molecule, weights: FloatArray | float = 1, radius: int = GRAPH_RADIUS
) -> FloatArray:
    """Sum the atoms' `weights` in hash bins. Beyond radius 1, a hydrogen atom would only repeat its neighbor."""
    bins = (molecule.colors[: radius + 1] % np.uint64(HASH_BIN_COUNT)).astype(np.int64)
    is_counted = (molecule.numbers > 1) | (np.arange(radius + 1) < 2)[:, None]
    return np.bincount(bins.ravel(), (weights * is_counted).ravel(), HASH_BIN_COUNT).astype(np.float64)


def _pool_atom_values(molecule: _Molecule, weights: FloatArray | float = 1) -> FloatArray:
    charges = molecule.xtb_atoms[2]
    return (np.vstack([molecule.xtb_atoms[2:], np.abs(charges), charges**2]) * weights).sum(1)


def _compute_orbital_interactions(molecule: _Molecule) -> FloatArray:
    """Return the damped Coulomb and exchange integrals of the frontier orbitals, which xTB's levels lack."""
    homo, lumo, charges = molecule.xtb_atoms[:3]
    transition = np.sqrt(homo * lumo)
    squared_distances = ((molecule.positions[:, None] - molecule.positions) ** 2).sum(2)
    densities = np.array([homo, lumo, charges])
    potentials = 1 / np.sqrt(squared_distances + 1)
    return np.r_[
        (densities @ potentials @ densities.T)[np.triu_indices(3)],
        transition @ potentials @ transition,
        transition.sum(),
        np.linalg.norm((homo - lumo) @ (molecule.positions - molecule.positions.mean(0))),  # populations are rounded
        1 / (molecule.xtb["lumo"] - molecule.xtb["homo"] + 1),
    ]


# Stored models refer to blocks by name: a changed definition needs a new name. The prefix "xtb" marks the blocks
# that read xTB labels, and "proxy" those that read a user's proxy label. A block of one column gets its own weight.
BLOCK_FUNCTIONS: dict[str, Callable[[_Molecule], FloatArray | list[float]]] = {
    "charge_and_spin": lambda m: [m.charge, m.multiplicity],
    "graph": lambda m: np.sqrt(_count_neighborhoods(m)),
    "graph_groups": lambda m: _count_neighborhoods(m, radius=1),  # linear in size, for extensive targets
    "proxy": lambda m: m.proxy_values,
    "proxy_residual": lambda m: [m.proxy_residual],
    "xtb_homo": lambda m: [m.xtb["homo"]],
    "xtb_lumo": lambda m: [m.xtb["lumo"]],
    "xtb_gap": lambda m: [m.xtb["lumo"] - m.xtb["homo"]],
    "xtb_levels": lambda m: [m.xtb[name] for name in ("homo", "lumo", "homo-1", "lumo+1", "dipole")],
    "xtb_energy": lambda m: [m.proxy_residual],
    SOLVATION_BLOCK: lambda m: [m.solvation_energy],
    AUXILIARY_BLOCK: lambda m: m.proxy_values[_AUXILIARY_INDICES],
    "xtb_interactions": _compute_orbital_interactions,
    "xtb_atom_sum": _pool_atom_values,
    "xtb_atom_homo": lambda m: _pool_atom_values(m, m.xtb_atoms[0]),
    "xtb_atom_lumo": lambda m: _pool_atom_values(m, m.xtb_atoms[1]),
    "xtb_graph_homo": lambda m: np.sqrt(_count_neighborhoods(m, m.xtb_atoms[0])),
    "xtb_graph_lumo": lambda m: np.sqrt(_count_neighborhoods(m, m.xtb_atoms[1])),
}
DESCRIPTOR_BLOCKS = ("rdkit_properties", "rdkit_groups", "rdkit_surfaces")  # computed together, on all cores
BLOCKS = (*BLOCK_FUNCTIONS, *DESCRIPTOR_BLOCKS)
UNCACHED_BLOCKS = {"proxy_residual", "xtb_energy"}


@lru_cache(CACHE_SIZE)
def _get_cached_blocks(digest: bytes) -> CacheEntry:
    """Return the mutable entry of one molecule."""
    return {}


def _add_descriptor_blocks(molecules: Sequence[_Molecule], entries: Sequence[CacheEntry]) -> None:
    from pseudosig_cli.inference import descriptors  # RDKit is slow to import

    pairs = zip(molecules, entries, strict=True)
    pending = {id(entry): (molecule, entry) for molecule, entry in pairs if DESCRIPTOR_BLOCKS[0] not in entry}.values()
    calls = [molecule.get_descriptor_arguments() for molecule, _ in pending]
    boundaries = np.cumsum([len(descriptors.PROPERTY_NAMES), len(descriptors.GROUP_NAMES)])
    with WorkerPool(is_thread_safe=False) as pool:
        results = pool.map(descriptors.describe_bond_graph, calls, [DESCRIPTOR_SECONDS] * len(calls))
        for (_, entry), result in zip(pending, results, strict=True):
            values = descriptors.compute_descriptors(None) if result is None else result
            entry.update(zip(DESCRIPTOR_BLOCKS, np.split(values.astype(np.float32), boundaries), strict=True))


def select_target_blocks(features: FeatureBlocks, is_extensive: bool) -> FeatureBlocks:
    """Drop total energies unless the target is extensive: other targets extrapolate badly along them."""
    return {name: values for name, values in features.items() if is_extensive or not name.startswith("xtb_energy")}


@dataclass(frozen=True)
class Featurizer:
    element_offsets: FloatArray  # [elements], of xTB's energy or the proxy label; NaN for absent elements
    probe_descriptors: FloatArray  # as computed by the RDKit version that trained the model

    @classmethod
    def fit(cls, molecules: MoleculeSet, labels: ProxyLabels | None) -> Self:
        from pseudosig_cli.inference import descriptors

        values = labels.molecules[:, -1] if labels else np.full(len(molecules), np.nan)
        composition = molecules.composition[np.isfinite(values)]
        is_present = composition.any(0)
        offsets = np.full(composition.shape[1], np.nan)
        offsets[is_present] = np.linalg.lstsq(composition[:, is_present].astype(float), values[np.isfinite(values)])[0]
        return cls(offsets, descriptors.compute_probe_descriptors())

    def compute_blocks(
        self, molecules: MoleculeSet, labels: ProxyLabels | None, names: Collection[str] = BLOCKS
    ) -> dict[str, NDArray[np.float32]]:
        """Return [molecules, width] for each of `names` that is in BLOCKS and that `labels` allow; NaN where missing.

        `labels` are xTB's or a user's proxy label, for the same `molecules`.
        """
        source = "" if labels is None else "proxy" if labels.molecules.shape[1] == 1 else "xtb"
        excluded_prefixes = tuple({"xtb", "proxy"} - {source})
        names = [name for name in BLOCKS if name in names and not name.startswith(excluded_prefixes)]
        labels = labels or ProxyLabels(np.full((len(molecules), 1), np.nan), np.empty((0, 0), np.float16))
        inputs = [self._get_molecule(molecules, labels, index) for index in range(len(molecules))]
        entries = [_get_cached_blocks(molecule.compute_digest()) for molecule in inputs]
        if set(names) & set(DESCRIPTOR_BLOCKS):
            self.check_rdkit_version()
            _add_descriptor_blocks(inputs, entries)
        for (molecule, entry), name in product(zip(inputs, entries, strict=True), names):
            if name not in entry or name in UNCACHED_BLOCKS:
                entry[name] = np.asarray(BLOCK_FUNCTIONS[name](molecule), np.float32)
        return {name: np.array([entry[name] for entry in entries], np.float32) for name in names}

    def _get_molecule(self, molecules: MoleculeSet, labels: ProxyLabels, index: int) -> _Molecule:
        atoms = molecules.get_atom_slice(index)
        return _Molecule(
            molecules.numbers[atoms],
            molecules.positions[atoms],
            int(molecules.charge[index]),
            int(molecules.multiplicity[index]),
            labels.molecules[index],
            labels.atoms[atoms],
            np.nan if labels.solvation_energy is None else labels.solvation_energy[index],
            labels.molecules[index, -1] - self.element_offsets[molecules.numbers[atoms]].sum(),
        )

    def check_rdkit_version(self) -> None:
        from rdkit import rdBase

        from pseudosig_cli.inference import descriptors

        actual = descriptors.compute_probe_descriptors()
        if actual.shape != self.probe_descriptors.shape or not np.allclose(actual, self.probe_descriptors, atol=1e-6):
            raise PseudosigError(
                f"RDKit {rdBase.rdkitVersion} computes other descriptors than the version that trained this model. "
                "Install that version, train again, or predict with --network-only."
            )
