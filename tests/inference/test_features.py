from dataclasses import replace

import numpy as np
import pytest

from pseudosig_cli.data.io import sources
from pseudosig_cli.errors import PseudosigError
from pseudosig_cli.inference import descriptors, features
from pseudosig_cli.inference.features import BLOCKS, Featurizer, select_target_blocks
from pseudosig_cli.inference.gaussian_process import fit_gaussian_process
from pseudosig_cli.proxy.labels import compute_xtb_labels, get_user_proxy_labels

pytest.importorskip("tblite")


@pytest.fixture(scope="module")
def molecules():
    return sources.load_molecules("qm9-sample").take(np.arange(120))


def compute_labels(molecules):
    return compute_xtb_labels(molecules, np.arange(len(molecules)), solvation_mask=np.ones(len(molecules), bool))[0]


@pytest.fixture(scope="module")
def featurizer(molecules):
    return Featurizer.fit(molecules, compute_labels(molecules))


@pytest.fixture(scope="module")
def blocks(molecules, featurizer):
    return featurizer.compute_blocks(molecules, compute_labels(molecules))


def test_features_ignore_batch_atom_order_and_orientation(molecules, featurizer, blocks):
    indices = np.arange(40)[::-1]
    subset = molecules.take(indices)
    rng = np.random.default_rng(0)
    order = np.lexsort((rng.random(len(subset.numbers)), subset.molecule_indices))
    positions = subset.positions[order] @ np.linalg.qr(rng.normal(size=(3, 3)))[0] + 5
    moved = replace(subset, numbers=subset.numbers[order], positions=positions)
    for name, values in featurizer.compute_blocks(moved, compute_labels(moved)).items():
        np.testing.assert_allclose(values, blocks[name][indices], atol=0.02 if "xtb" in name else 1e-4, err_msg=name)


def test_graph_bins_match_integer_reference(molecules, featurizer):
    def mix_bits(value):
        value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
        return value ^ value >> 31

    nitrogen = replace(
        molecules.take(np.arange(1)),
        numbers=np.array([7, 7], np.uint8),
        positions=np.array([[0, 0, 0], [0, 0, 1.1]]),
        offsets=np.array([0, 2]),
    )
    element = mix_bits(7)
    expected = np.zeros(1024)
    expected[[element % 1024, mix_bits((3 * element + mix_bits(element)) % 2**64) % 1024]] = 2
    np.testing.assert_array_equal(featurizer.compute_blocks(nitrogen, None)["graph_groups"], [expected])


def test_failed_xtb_is_missing_only_in_xtb_blocks(molecules, featurizer):
    invalid = replace(molecules.take(np.arange(2)), multiplicity=np.array([2, 1], np.int16))
    for name, values in featurizer.compute_blocks(invalid, compute_labels(invalid)).items():
        expected = [not name.startswith("xtb"), name != "xtb_auxiliary"]
        assert np.isfinite(values).all(1).tolist() == expected, name


def test_labels_and_names_select_blocks(molecules, blocks):
    assert set(blocks) == set(BLOCKS) - {"proxy", "proxy_residual"}
    assert set(select_target_blocks(blocks, True)) - set(select_target_blocks(blocks, False)) == {"xtb_energy"}
    labels = get_user_proxy_labels(molecules, "lumo")
    selected = Featurizer.fit(molecules, labels).compute_blocks(molecules, labels, {"proxy", "xtb_gap", "encoder"})
    assert set(selected) == {"proxy"}
    np.testing.assert_allclose(selected["proxy"][:, 0], molecules.labels["lumo"].values, rtol=1e-6)


def test_changed_rdkit_descriptor_is_refused(molecules, featurizer, monkeypatch):
    monkeypatch.setitem(descriptors._FUNCTIONS, "fr_azide", lambda _: 0)
    monkeypatch.setattr(descriptors, "compute_probe_descriptors", descriptors.compute_probe_descriptors.__wrapped__)
    with pytest.raises(PseudosigError, match="computes other descriptors"):
        featurizer.compute_blocks(molecules, None)
    assert set(featurizer.compute_blocks(molecules, None, {"graph"})) == {"graph"}


def test_model_on_features_beats_linear_xtb(molecules, blocks):
    labels = molecules.labels["lumo"].values
    targets = (labels - labels.mean()) / labels.std()
    model = fit_gaussian_process({name: values[:90] for name, values in blocks.items()}, targets[:90]).model
    mean, _ = model.predict({name: values[90:] for name, values in blocks.items()})
    line = np.polyfit(blocks["xtb_lumo"][:90, 0], targets[:90], 1)
    linear_mean = np.polyval(line, blocks["xtb_lumo"][90:, 0])
    assert np.abs(mean - targets[90:]).mean() < 0.8 * np.abs(linear_mean - targets[90:]).mean()


def test_descriptors_from_worker_processes_equal_those_of_this_process(molecules, featurizer, monkeypatch):
    results = []
    for max_seconds in (np.inf, 0):
        monkeypatch.setattr("pseudosig_cli.worker_pool.MAX_IN_PROCESS_SECONDS", max_seconds)
        features._get_cached_blocks.cache_clear()
        results.append(featurizer.compute_blocks(molecules.take(np.arange(40) % 30), None, features.DESCRIPTOR_BLOCKS))
    assert all(np.isfinite(values).all() for values in results[0].values())
    np.testing.assert_equal(*results)
