import csv
import json

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import molecule as build_molecule

from pseudosig_cli import api
from pseudosig_cli.data import cache
from pseudosig_cli.inference import atom_features, trained_model

FACTORS = {1: 1.0, 6: 100.0}  # the labeled elements, on scales as different as those of NMR shifts
SMALL_NETWORKS = {"first_epochs": 2, "warm_epochs": 0, "teachers": 0, "episodes": 0, "unlabeled": None}


def read_frames(path, count):
    """Return molecules labeled with `crowding`, a function of each atom's neighbors, and with `homo`."""
    molecules = cache.read(path)
    frames = []
    for index in range(count):
        atoms = molecules.get_atom_slice(index)
        frame = Atoms(molecules.numbers[atoms], molecules.positions[atoms])
        frame.info = {"id": molecules.ids[index], "homo": molecules.labels["homo"].values[index], "homo_unit": "eV"}
        density = np.exp(-frame.get_all_distances()) @ frame.numbers - frame.numbers
        frame.arrays["crowding"] = density * [FACTORS.get(number, np.nan) for number in frame.numbers]
        frame.info["crowding_unit"] = "ppm"
        frames.append(frame)
    return frames


def get_atom_values(frames, name):
    return np.concatenate([frame.arrays[name] for frame in frames])


@pytest.fixture(scope="module")
def paths(sample, tmp_path_factory):
    directory = tmp_path_factory.mktemp("atoms")
    train = read_frames(sample.labeled, 40)
    for frame in train:
        frame.arrays["crowding"][::3] = np.nan
    sets = {"train": train, "test": read_frames(sample.other, 25), "pool": read_frames(sample.pool, 20)}
    for name, frames in sets.items():
        ase.io.write(directory / f"{name}.extxyz", frames)
    return {name: str(directory / f"{name}.extxyz") for name in sets}


@pytest.fixture(scope="module")
def run(paths, make_settings, tmp_path_factory):
    """Every stage of recipe auto."""
    settings = make_settings("auto", labeled=paths["train"], unlabeled=paths["pool"], target="crowding")
    return api.train(tmp_path_factory.mktemp("run"), **settings | {"first_epochs": 12, "second_opinions": 0})


def test_predictions_are_accurate_and_calibrated_for_each_element(run, paths):
    frames = ase.io.read(paths["test"], ":")
    labels = get_atom_values(frames, "crowding")
    predictor = api.load(run)
    for network_only, max_relative_error in {False: 0.1, True: 0.6}.items():
        prediction = predictor.predict(frames, network_only=network_only)
        for number in FACTORS:
            mask = (get_atom_values(frames, "numbers") == number) & np.isfinite(prediction.value)
            errors = np.abs(prediction.value - labels)[mask]
            assert len(errors) > 100 and errors.mean() < max_relative_error * labels[mask].std()
            assert 0.75 < (errors < (prediction.upper - prediction.value)[mask]).mean() < 1


def test_predictions_ignore_atom_order_and_orientation(run, paths):
    frame = ase.io.read(paths["test"], 0)
    order = np.random.default_rng(0).permutation(len(frame))
    moved = frame[order]
    moved.rotate(70, (1, 2, 3))
    for network_only in (False, True):
        expected, actual = (api.load(run).predict(each, network_only=network_only) for each in (frame, moved))
        np.testing.assert_allclose([actual.value, actual.std], [expected.value[order], expected.std[order]], rtol=2e-3)


def test_output_has_a_row_per_atom_and_no_number_for_unlabeled_elements(run, paths, cli, tmp_path):
    result = cli("pseudolabel", run, paths["test"], "-o", "out.csv")
    cli("pseudolabel", run, paths["test"], "-o", "out.extxyz")
    frames = ase.io.read(paths["test"], ":")
    with (tmp_path / "out.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    expected = [(frame.info["id"], str(atom.index), atom.symbol) for frame in frames for atom in frame]
    assert [(row["id"], row["atom_index"], row["element"]) for row in rows] == expected
    assert {(row["crowding"], row["std"], row["note"]) for row in rows if row["element"] == "O"} == {
        ("", "", "training had no label for element O")
    }
    assert "no label" not in result.stderr
    values = np.array([row["crowding"] or "nan" for row in rows], float)
    np.testing.assert_allclose(get_atom_values(ase.io.read("out.extxyz", ":"), "crowding"), values, rtol=1e-6)
    prediction = api.load(run).predict(frames)
    np.testing.assert_allclose(prediction.value, values, rtol=1e-6)
    identity = zip(prediction.molecule_index, prediction.atom_index, prediction.element, strict=True)
    assert [(frames[index].info["id"], str(atom), element) for index, atom, element in identity] == expected
    measured = np.array([row["input_crowding (ppm)"] or "nan" for row in rows], float)
    np.testing.assert_allclose(measured, get_atom_values(frames, "crowding"))


def test_molecule_without_predictable_atoms_gets_notes(run, monkeypatch):
    predictor = api.load(run)
    assert set(predictor.predict(build_molecule("N2")).note) == {"training had no label for element N"}
    for module in (atom_features, trained_model):
        monkeypatch.setattr(module, "MAX_ATOM_COUNT", 5)
    prediction = predictor.predict([build_molecule("C2H6"), build_molecule("CH4")])
    assert prediction.note.tolist() == ["per-atom targets allow at most 5 atoms"] * 8 + [""] * 5
    np.testing.assert_array_equal(np.isfinite(prediction.value), prediction.molecule_index == 1)


def test_failed_row_keeps_its_index_and_reason(paths, make_settings, cli, tmp_path):
    settings = make_settings("auto", labeled=paths["train"], proxy="none", mix_geometries=True, **SMALL_NETWORKS)
    run = api.train(tmp_path / "run", target="crowding", **settings)
    (tmp_path / "screen.csv").write_text("id,smiles\na,OC\nb,C1C\nc,CCl\n")
    result = cli("pseudolabel", run, "screen.csv", "-o", "out.csv")
    with (tmp_path / "out.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["id"] + row["element"] for row in rows[:9]] == ["aO", "aC", *["aH"] * 4, "b", "cC", "cCl"]
    assert [bool(row["crowding"]) for row in rows[:9]] == [False, *[True] * 5, *[False] * 3]
    assert "C1C" in rows[6]["molecule_note"] and rows[7]["note"] == "training never saw element Cl"
    assert "1 molecule(s): training never saw element Cl" in result.stderr


def test_scores_count_atoms_and_the_report_names_them(run, paths, cli, tmp_path):
    frames = ase.io.read(paths["test"], ":")
    errors = np.abs(api.load(run).predict(frames).value - get_atom_values(frames, "crowding"))
    scores = json.loads(cli("evaluate", run, paths["test"], "--json", "--report", "out.html").stdout)
    assert (scores["n"], scores["mae"]) == (np.isfinite(errors).sum(), pytest.approx(np.nanmean(errors)))
    worst_id, worst_atom = [(frame.info["id"], atom) for frame in frames for atom in frame][np.nanargmax(errors)]
    page = (tmp_path / "out.html").read_text()
    assert f"{scores['n']} atoms" in page and f"{worst_id}, atom {worst_atom.index} ({worst_atom.symbol})" in page


def test_cross_validation_scores_every_training_label(run, paths):
    scores = api.evaluate(run)
    assert scores["n"] == np.isfinite(get_atom_values(ase.io.read(paths["train"], ":"), "crowding")).sum()
    assert scores["mae"] == pytest.approx(api.info(run)["valid_mae"])
    assert 0.5 < scores["mae"] / api.evaluate(run, paths["test"])["mae"] < 2


def test_suggest_picks_whole_molecules(run, paths, cli, tmp_path):
    cli("pseudolabel", run, paths["test"], "-o", "next.extxyz", "--suggest", 3)
    sizes = {frame.info["id"]: len(frame) for frame in ase.io.read(paths["test"], ":")}
    frames = ase.io.read("next.extxyz", ":")
    assert [(frame.info["rank"], len(frame)) for frame in frames] == [
        (rank, sizes[frame.info["id"]]) for rank, frame in zip((1, 2, 3), frames, strict=True)
    ]


def test_atom_and_molecule_targets_share_a_run(paths, make_settings, cli, tmp_path):
    """Recipe paper has a validation split and no stack, and its student labels the pool."""
    settings = make_settings("paper", labeled=paths["train"], unlabeled=paths["pool"], episodes=1, first_epochs=1)
    run = api.train(tmp_path / "run", target=["crowding", "homo"], **settings)
    cli("pseudolabel", run, paths["train"], "-o", "out.extxyz")
    frame = ase.io.read("out.extxyz", 0)
    assert np.isfinite(frame.arrays["crowding_std"]).tolist() == [number in FACTORS for number in frame.numbers]
    assert frame.info["homo_std"] > 0
    counts = [scores["n"] for scores in api.evaluate(run)["targets"].values()]
    assert counts[0] > 5 * counts[1]


def test_condition_shifts_atom_predictions(sample, make_settings, tmp_path):
    frames = []
    for temperature in (0, 1):
        for frame in read_frames(sample.labeled, 15):
            frame.info |= {"id": f"{frame.info['id']}_{temperature}", "temperature": temperature}
            frame.arrays["crowding"] = np.where(frame.numbers == 1, frame.arrays["crowding"] + temperature, np.nan)
            frames.append(frame)
    ase.io.write(tmp_path / "train.extxyz", frames)
    settings = make_settings("auto", labeled=str(tmp_path / "train.extxyz"), proxy="none", **SMALL_NETWORKS)
    predictor = api.load(api.train(tmp_path / "run", target="crowding", condition="temperature", **settings))
    cold, warm = (predictor.predict(frames[index]).value for index in (0, 15))
    np.testing.assert_allclose((warm - cold)[frames[0].numbers == 1], 1, atol=0.05)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--select=ppp", "crowding has a value for each atom"),
        ("--set=pooling=sum", "pooling=sum does not"),
        ("--proxy=homo", "cannot serve the per-atom target"),
    ],
)
def test_molecule_options_are_refused(paths, cli, option, message):
    result = cli("train", "--labeled", paths["train"], "--target=crowding", "-o", "run", option, code=1)
    assert message in result.stderr


def test_select_is_refused_in_prediction(run, paths, cli):
    result = cli("pseudolabel", run, paths["test"], "-o", "out.csv", "--select=ppp", "--top=3", code=1)
    assert "crowding has a value for each atom" in result.stderr


def test_outlier_is_judged_within_its_element(paths, cli):
    frames = ase.io.read(paths["train"], ":")
    frames[3].arrays["crowding"][-1] = 300  # ordinary for carbon
    ase.io.write("bad.extxyz", frames)
    result = cli("train", "--labeled=bad.extxyz", "--target=crowding", "-o", "run", code=1)
    assert f"{frames[3].info['id']}, atom {len(frames[3]) - 1} (H) (300)" in " ".join(result.stderr.split())
