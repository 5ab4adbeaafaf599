"""The baseline for per-atom targets: a random forest on each atom's environment."""

import numpy as np
from ase.data import covalent_radii
from scipy.sparse.csgraph import shortest_path
from scipy.spatial.distance import cdist

from pseudosig_cli.array_types import FloatArray
from pseudosig_cli.data.chemistry import BOND_RADIUS_FACTOR
from pseudosig_cli.data.molecules import MoleculeSet

MAX_BOND_COUNT = 4
MAX_DEGREE = 4
RADII = np.arange(1.0, 5.0, 0.2)  # Å
RADIAL_WIDTH = 0.2  # Å


def predict_atom_forest(molecules: MoleculeSet, labels: FloatArray, seed: int) -> FloatArray:
    """Fit the finite `labels` of the leading atoms of `molecules`, and predict all the other atoms."""
    from sklearn.ensemble import RandomForestRegressor

    train, test = np.split(describe_atom_environments(molecules), [len(labels)])
    is_labeled = np.isfinite(labels)
    forest = RandomForestRegressor(max_features=1 / 3, random_state=seed)
    return forest.fit(train[is_labeled], labels[is_labeled]).predict(test)


def describe_atom_environments(molecules: MoleculeSet) -> FloatArray:
    """Return for each atom the counts of each element and degree by bond distance, then each element's density."""
    elements = np.unique(molecules.numbers)
    rows = []
    for index in range(len(molecules)):
        atoms = molecules.get_atom_slice(index)
        numbers = molecules.numbers[atoms]
        distances = cdist(molecules.positions[atoms], molecules.positions[atoms])
        radii = BOND_RADIUS_FACTOR * covalent_radii[numbers]
        bond_counts = shortest_path(distances < radii + radii[:, None], unweighted=True)
        is_element = (numbers[:, None] == elements).astype(float)
        is_degree = np.eye(MAX_DEGREE + 1)[(bond_counts == 1).sum(1).clip(max=MAX_DEGREE)]
        types = (is_element[:, :, None] * is_degree[:, None]).reshape(len(numbers), -1)
        counts = [(bond_counts == count) @ types for count in range(MAX_BOND_COUNT + 1)]
        densities = [np.exp(-0.5 * ((distances - radius) / RADIAL_WIDTH) ** 2) @ is_element for radius in RADII]
        rows.append(np.hstack(counts + densities))
    return np.vstack(rows)
