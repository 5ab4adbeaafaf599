"""Feature-space distances against scipy."""

import numpy as np
from scipy.spatial.distance import cdist

from pseudosig_cli.inference.nearest_neighbors import NEIGHBOR_COUNT, NearestNeighborIndex


def test_compute_distances_matches_scipy():
    index = NearestNeighborIndex.fit(np.random.default_rng(0).normal(size=(40, 6)))
    points = index.points + 0.1
    nearest = np.sort(cdist(points, index.points))[:, :NEIGHBOR_COUNT]
    np.testing.assert_allclose(index.compute_distances(points), np.sqrt((nearest**2).mean(1)), 1e-4)
