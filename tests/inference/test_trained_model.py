"""Predictions through the Python API."""

import numpy as np
import pytest
from ase import Atoms
from ase.build import molecule
from scipy.spatial.transform import Rotation

from pseudosig_cli import api
from pseudosig_cli.data.io import sources

MEV = 1e-3


@pytest.fixture(scope="module")
def atoms(sample):
    molecules = sources.load_molecules(sample.other)
    slices = map(molecules.get_atom_slice, range(12))
    return [Atoms(molecules.numbers[atom_slice], molecules.positions[atom_slice]) for atom_slice in slices]


@pytest.fixture(scope="module", params=["paper", "auto", "dimenetpp"])
def predictor(request, get_trained_run, make_settings, tmp_path_factory):
    if request.param != "dimenetpp":
        return api.load(get_trained_run(request.param))
    backbone_options = {"features": 32, "blocks": 1, "interaction_features": 32, "output_features": 32}
    settings = make_settings("paper", backbone="dimenetpp", backbone_options=backbone_options, episodes=1)
    return api.load(api.train(tmp_path_factory.mktemp("dimenetpp"), **settings))


def test_predict_is_invariant_to_pose_atom_order_and_batch(predictor, atoms):
    rng = np.random.default_rng(0)
    tolerance = MEV if predictor.model.artifacts.stack else 0.1 * MEV  # xTB's solvation grid does not rotate
    batched = predictor.predict(atoms)
    assert batched.value.std() > 20 * MEV
    for index, original in enumerate(atoms):
        transformed = original[rng.permutation(len(original))]
        transformed.positions = (
            Rotation.random(random_state=index).apply(transformed.positions) + rng.normal(size=3) * 1e4
        )
        single = predictor.predict(transformed)
        assert single.value[0] == pytest.approx(batched.value[index], abs=tolerance)
        assert single.upper[0] == pytest.approx(batched.upper[index], abs=MEV)


def test_predict_is_finite_for_atom_linear_molecule_and_distant_fragments(predictor):
    distant_water = molecule("H2O")
    distant_water.translate([50, 0, 0])
    prediction = predictor.predict([Atoms("O"), molecule("C2H2"), molecule("CH4") + distant_water])
    assert np.isfinite([prediction.value, prediction.std, prediction.epistemic]).all()


def test_predict_returns_nan_and_note_outside_domain(predictor):
    anion = molecule("OH")
    radical = molecule("CH3")
    anion.set_initial_magnetic_moments(None)
    anion.info.update(charge=-1, multiplicity=1)
    prediction = predictor.predict([molecule("CH3SH"), molecule("CH3OH"), anion, radical])
    assert np.isnan(prediction.value).tolist() == np.isnan(prediction.lower).tolist() == [True, False, True, True]
    prefix = "training never saw "
    assert prediction.note.tolist() == [prefix + "element S", "", prefix + "charge -1", prefix + "multiplicity 2"]


def test_predict_flags_much_larger_molecule_and_widens_interval(predictor, atoms):
    typical = predictor.predict(atoms)
    large = predictor.predict(molecule("C60"))
    assert large.unfamiliar[0]
    assert large.std[0] > 3 * np.median(typical.std)
