"""The label is a molecule's HOMO plus a known effect of each condition."""

import csv

import ase.io
import numpy as np
import pytest
from ase import Atoms

from pseudosig_cli import api
from pseudosig_cli.data import cache
from pseudosig_cli.data.graph_hash import compute_graph_hashes
from pseudosig_cli.data.solvents import NAMES_BY_SMILES, find_solvent_smiles

SOLVENT_SHIFTS = {"water": 0.6, "methanol": 0.4, "toluene": -0.4, "hexane": -0.6}
PHASE_SHIFTS = {"film": 0.0, "solution": 0.5}
SHIFT_PER_KELVIN = 0.01
CONDITIONS = ["solvent", "phase", "temperature"]
FAST = {"unlabeled": None, "proxy": "none", "teachers": 0, "first_epochs": 1}


def make_frame(molecules, index, **info):
    atoms = molecules.get_atom_slice(index)
    return Atoms(molecules.numbers[atoms], molecules.positions[atoms], info=info)


@pytest.fixture(scope="module")
def molecules(sample):
    return cache.read(sample.labeled).take(np.arange(41))


@pytest.fixture(scope="module")
def labeled(molecules, tmp_path_factory):
    random = np.random.default_rng(0)
    frames = []
    for index in range(40):
        for solvent, shift in SOLVENT_SHIFTS.items():
            phase = str(random.choice(list(PHASE_SHIFTS)))
            temperature = random.uniform(250, 350)
            value = (
                molecules.labels["homo"].values[index] + shift + PHASE_SHIFTS[phase] + SHIFT_PER_KELVIN * temperature
            )
            info = {"Solvent": solvent, "phase": phase, "temperature": temperature, "temperature_unit": "K"}
            frames.append(make_frame(molecules, index, id=f"m{index}-{solvent}", level=value, level_unit="eV", **info))
    path = tmp_path_factory.mktemp("conditions") / "labeled.extxyz"
    ase.io.write(path, frames)
    return str(path)


@pytest.fixture(scope="module")
def run(labeled, make_settings, tmp_path_factory):
    settings = make_settings("auto", labeled=labeled, target="level", condition=CONDITIONS, test=0.2, **FAST)
    return api.train(tmp_path_factory.mktemp("run"), **settings)


@pytest.fixture
def predict_rows(run, molecules, tmp_path):
    """Predict one new molecule under each change of a default condition."""

    def predict(*changes, **options):
        default = {"solvent": "water", "phase": "film", "temperature": 300.0, "temperature_unit": "K"}
        ase.io.write(tmp_path / "in.extxyz", [make_frame(molecules, 40, **default | change) for change in changes])
        api.pseudolabel(run, tmp_path / "in.extxyz", tmp_path / "out.csv", overwrite=True, **options)
        with (tmp_path / "out.csv").open(newline="") as file:
            return list(csv.DictReader(file))

    return predict


@pytest.mark.parametrize("network_only", [False, True])
def test_predictions_recover_the_effect_of_each_kind(predict_rows, network_only):
    rows = predict_rows(
        {}, {"solvent": "hexane"}, {"phase": "solution"}, {"temperature": 330.0}, network_only=network_only
    )
    values = np.array([float(row["level"]) for row in rows])
    assert values[1:] - values[0] == pytest.approx([-1.2, 0.5, 0.3], abs=0.1)


def test_equivalent_spellings_give_one_prediction(predict_rows):
    rows = predict_rows({}, {"solvent": "O"}, {"solvent": "H2O"}, {"phase": "Film"})
    assert len({row["level"] for row in rows}) == 1
    [celsius_row] = predict_rows({"temperature": 26.85, "temperature_unit": "°C"})
    assert float(celsius_row["level"]) == pytest.approx(float(rows[0]["level"]), abs=1e-6)


def test_new_solvent_is_predicted_from_its_descriptors(predict_rows):
    ethanol, heptane = (float(row["level"]) for row in predict_rows({"solvent": "EtOH"}, {"solvent": "CCCCCCC"}))
    assert ethanol - heptane > 0.3


def test_unknown_value_gets_a_note_and_no_number(predict_rows):
    rows = predict_rows({"phase": "gas"}, {"solvent": "lava"}, {"solvent": "n/a"})
    assert [row["level"] for row in rows] == [""] * 3
    expected_notes = ["training never saw phase 'gas'", "training never saw solvent 'lava'", "no solvent is given"]
    assert [row["note"] for row in rows] == expected_notes


def test_missing_column_is_an_error(run, sample, cli):
    assert "no column 'solvent'" in cli("pseudolabel", run, sample.other, "-o", "out.csv", code=1).stderr


def test_rows_of_one_molecule_share_a_split(run):
    test, train = (compute_graph_hashes(cache.read(run / name)) for name in ("test.h5", "cross-validation.h5"))
    assert len(test) == 32 and not np.isin(test, train).any()
    assert api.evaluate(run, report=run.parent / "conditions.html")["n"] == 32


def test_suggest_writes_rows_with_their_conditions(run, labeled, tmp_path):
    api.pseudolabel(run, labeled, tmp_path / "next.csv", suggest=6)
    with (tmp_path / "next.csv").open(newline="") as file:
        assert len({row["Solvent"] for row in csv.DictReader(file)} & SOLVENT_SHIFTS.keys()) > 1


def test_conflicting_labels_name_the_column(labeled, make_options, cli):
    result = cli("train", *make_options("supervised", labeled=labeled, target="level", unlabeled=None, first_epochs=1))
    text = " ".join(result.stderr.split())
    assert "40 molecule(s) are repeated" in text and "--condition 'Solvent'" in text


def test_every_solvent_name_maps_to_its_own_smiles():
    for smiles, names in NAMES_BY_SMILES.items():
        assert {find_solvent_smiles(name) for name in names.split()} == {find_solvent_smiles(smiles)} != {None}
    assert find_solvent_smiles("DMSO-d6") == find_solvent_smiles("O=S(C)C")
    assert find_solvent_smiles("n-Hexane") == "CCCCCC"
