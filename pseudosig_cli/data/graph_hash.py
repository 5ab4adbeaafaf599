"""Hashes of bond graphs and atom environments. Stored runs contain them, so their values must not change."""

import numpy as np
from ase.data import covalent_radii
from numpy.typing import NDArray

from pseudosig_cli.array_types import FloatArray
from pseudosig_cli.data.chemistry import BOND_RADIUS_FACTOR
from pseudosig_cli.data.molecules import MoleculeSet, compute_offsets
from pseudosig_cli.host import jit

HashArray = NDArray[np.uint64]


def compute_graph_hashes(molecules: MoleculeSet) -> HashArray:
    """Return a hash [molecules] that is equal for conformers, stereoisomers and atom permutations."""
    cumulative = np.cumsum(np.append(np.uint64(0), compute_atom_graph_hashes(molecules)))  # wraps around
    return np.diff(cumulative[molecules.offsets])


def compute_atom_graph_hashes(molecules: MoleculeSet) -> HashArray:
    """Return a hash [atoms] that is equal for equivalent atoms of equal bond graphs."""
    return _hash_atoms(molecules.numbers, molecules.positions, molecules.offsets, covalent_radii * BOND_RADIUS_FACTOR)


def hash_geometry(numbers: NDArray[np.uint8], positions: FloatArray) -> int:
    """Return the graph hash of one molecule."""
    return int(_hash_atoms(numbers, positions, np.array([0, len(numbers)]), covalent_radii * BOND_RADIUS_FACTOR).sum())


def hash_adjacency(numbers: NDArray[np.uint8], adjacency: NDArray[np.integer]) -> int:
    """Return the graph hash of one molecule whose bonds are given as a matrix [atoms, atoms]."""
    starts = compute_offsets(np.count_nonzero(adjacency, axis=1))
    neighbors = np.ascontiguousarray(adjacency.nonzero()[1])
    return int(_refine_colors(_refine_colors(numbers.astype(np.uint64), starts, neighbors), starts, neighbors).sum())


def compute_atom_environment_hashes(molecules: MoleculeSet, saturation: int) -> HashArray:
    """Return a hash [atoms] of each atom's element and the elements bonded to it.

    For atoms of degree below `saturation`, the hash includes the degree of each neighbor, which distinguishes
    an allene from an alkyne and an enamine from an amine.
    """
    return _hash_environments(
        molecules.numbers, molecules.positions, molecules.offsets, covalent_radii * BOND_RADIUS_FACTOR, saturation
    )


@jit()
def _hash_environments(
    numbers: NDArray[np.uint8], positions: FloatArray, offsets: NDArray[np.int64], radii: FloatArray, saturation: int
) -> HashArray:
    hashes = numbers.astype(np.uint64)
    for index in range(len(offsets) - 1):
        atoms = slice(offsets[index], offsets[index + 1])
        starts, neighbors = find_bonds(positions[atoms], radii[numbers[atoms]])
        degrees = np.diff(starts)
        for atom in range(len(degrees)):
            for neighbor in neighbors[starts[atom] : starts[atom + 1]]:
                degree = degrees[neighbor] if degrees[atom] < saturation else 0
                hashes[offsets[index] + atom] += mix_bits(np.uint64(numbers[offsets[index] + neighbor] + 256 * degree))
    return hashes


@jit()
def _hash_atoms(
    numbers: NDArray[np.uint8], positions: FloatArray, offsets: NDArray[np.int64], radii: FloatArray
) -> HashArray:
    hashes = np.empty(len(numbers), np.uint64)
    for index in range(len(offsets) - 1):
        atoms = slice(offsets[index], offsets[index + 1])
        starts, neighbors = find_bonds(positions[atoms], radii[numbers[atoms]])
        colors = numbers[atoms].astype(np.uint64)
        for _ in range(2):
            colors = _refine_colors(colors, starts, neighbors)
        hashes[atoms] = colors
    return hashes


@jit()
def find_bonds(positions: FloatArray, radii: FloatArray) -> tuple[NDArray[np.int64], list[int]]:
    """Return the adjacency lists in compressed sparse row form."""
    starts = np.zeros(len(radii) + 1, np.int64)
    neighbors = []
    for i in range(len(radii)):
        x, y, z = positions[i]
        for j in range(len(radii)):
            squared_distance = (positions[j, 0] - x) ** 2 + (positions[j, 1] - y) ** 2 + (positions[j, 2] - z) ** 2
            if i != j and squared_distance < (radii[i] + radii[j]) ** 2:
                neighbors.append(j)
        starts[i + 1] = len(neighbors)
    return starts, neighbors


@jit()
def _refine_colors(colors: HashArray, starts: NDArray[np.int64], neighbors: list[int]) -> HashArray:
    """Hash each atom with the color and graph distance of every other. Neighbors alone miss ring sizes."""
    refined = np.zeros_like(colors)
    distances = np.empty(len(colors), np.int64)
    queue = np.empty(len(colors), np.int64)
    for root in range(len(colors)):
        distances[:] = -1
        distances[root] = 0
        queue[0] = root
        head = 0
        tail = 1
        while head < tail:
            atom = queue[head]
            refined[root] += mix_bits(mix_bits(colors[atom]) + np.uint64(distances[atom]))
            head += 1
            for bond in range(starts[atom], starts[atom + 1]):
                if distances[neighbors[bond]] < 0:
                    distances[neighbors[bond]] = distances[atom] + 1
                    queue[tail] = neighbors[bond]
                    tail += 1
        refined[root] = mix_bits(refined[root])
    return refined


@jit()
def mix_bits(value: np.uint64) -> np.uint64:
    """The SplitMix64 finalizer."""
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))
