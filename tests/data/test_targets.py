"""Label scaling, and the detection of extensive labels."""

import numpy as np
import pytest

from pseudosig_cli.data.io import sources
from pseudosig_cli.data.targets import LabelScaler, is_extensive


@pytest.mark.parametrize("count", [50, 2000])
@pytest.mark.parametrize(
    ("name", "extensive"), [("homo", 0), ("lumo", 0), ("gap", 0), ("mu", 0), ("u0", 1), ("alpha", 1)]
)
def test_is_extensive_classifies_qm9_labels(name, extensive, count):
    molecules = sources.load_molecules("qm9-sample")
    indices = np.random.default_rng(0).permutation(len(molecules))[:count]
    assert is_extensive(molecules.composition[indices], molecules.labels[name].values[indices]) == extensive


def test_label_scaler_preserves_total_energies_in_float32():
    molecules = sources.load_molecules("qm9-sample")
    energies = molecules.labels["u0"].values
    scaler = LabelScaler.fit(molecules.composition, energies, extensive=True)
    standardized = scaler.standardize(molecules.composition, energies).astype(np.float32)
    assert np.abs(scaler.destandardize(molecules.composition, standardized) - energies).max() < 1e-5  # eV


def test_atom_scale_is_pooled_for_rare_elements_and_missing_for_unlabeled_ones():
    numbers = np.repeat([1, 6, 9], [200, 200, 1]).astype(np.uint8)
    labels = np.random.default_rng(0).normal(10 * numbers, numbers)
    scaler = LabelScaler.fit_atoms(numbers, labels)
    np.testing.assert_allclose(scaler.element_offsets[[1, 6, 9]], [10, 60, labels[-1]], rtol=0.02)
    np.testing.assert_allclose(scaler.element_scales[[1, 6, 8, 9]], [1, 6, np.nan, (37 / 2) ** 0.5], rtol=0.1)
