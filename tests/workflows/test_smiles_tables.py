"""A table of SMILES through `train`, `pseudolabel`, `evaluate` and `predict`, in the unit of its labels."""

import csv
import json
from pathlib import Path

import ase.io
import numpy as np
import pytest
from rdkit import Chem
from rdkit.Chem import Crippen

from pseudosig_cli import api

KCAL_PER_EV = 23.060548
SMILES = [chain + group for chain in ("C", "CC", "CCC", "CC(C)", "C=CC") for group in ("O", "N", "C", "C#N", "OC")]
SCREEN = "name,SMILES,note,dG (kcal/mol)\na,OCCO,=1+1,-9.3\nb,C1CC,typo,\nc,FS(F)(F)F,,\nd,NCCN,-x,-7.6\n"


def read_columns(path):
    with Path(path).open(newline="") as file:
        return {title: cells for title, *cells in zip(*csv.reader(file), strict=True)}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    path = tmp_path_factory.mktemp("table") / "train.csv"
    values = [Crippen.MolLogP(Chem.MolFromSmiles(smiles)) for smiles in SMILES]
    rows = [f"{smiles},{3 * value - 4:.3f},{value:.3f}" for smiles, value in zip(SMILES, values, strict=True)]
    path.write_text("\n".join(["smiles,dG (kcal/mol),log P", *rows]))
    return path


@pytest.fixture(scope="module")
def run(table, make_settings):
    return api.train(table.with_name("run"), **make_settings("supervised", labeled=str(table), unlabeled=None))


@pytest.fixture
def screen(tmp_path):
    (tmp_path / "screen.csv").write_text(SCREEN)
    return tmp_path / "screen.csv"


def test_screen_keeps_rows_and_columns(cli, run, screen):
    assert "pass --unit kcal/mol" in cli("pseudolabel", run, screen, "-o", "out.csv").stderr
    columns = read_columns("out.csv")
    assert list(columns)[:3] == ["id", "dG", "std"]
    assert list(columns)[-5:] == ["predicted_labels", "name", "SMILES", "input_note", "input_dG (kcal/mol)"]
    assert columns["input_note"] == ["'=1+1", "typo", "", "'-x"]
    assert columns["input_dG (kcal/mol)"] == ["-9.3", "", "", "-7.6"]
    assert [bool(cell) for cell in columns["dG"]] == [True, False, False, True]
    assert "not a valid SMILES" in columns["note"][1]
    assert "no force field" in columns["note"][2]

    prediction = api.load(run).predict(["OCCO", "C1CC", None, Chem.MolFromSmiles("NCCN")])
    np.testing.assert_allclose(prediction.value, [float(cell or "nan") for cell in columns["dG"]], atol=1e-6)
    assert prediction.note[1] == columns["note"][1]
    assert np.isnan(api.load(run).predict("C1CC").value).all()


def test_screen_without_any_molecule_is_refused(cli, run):
    Path("bad.smi").write_text("C1CC\n")
    assert "not a valid SMILES" in cli("pseudolabel", run, "bad.smi", "-o", "out.csv", code=1).stderr
    assert not Path("out.csv").exists()


def test_suggest_skips_failed_rows(cli, run, screen):
    assert "Skipped 2 molecule(s)" in cli("pseudolabel", run, screen, "-o", "out.csv", "--suggest", 2).stderr
    assert sorted(read_columns("out.csv")["SMILES"]) == ["NCCN", "OCCO"]


def test_unit_converts_every_column(cli, run, screen):
    cli("pseudolabel", run, screen, "-o", "default.extxyz")
    cli("pseudolabel", run, screen, "-o", "converted.extxyz", "--unit", "kcal/mol")
    default, converted = (ase.io.read(name, 0).info for name in ("default.extxyz", "converted.extxyz"))
    assert (default["dG_unit"], converted["dG_unit"]) == ("eV", "kcal/mol")
    powers = {"dG": 1, "std": 1, "lower": 1, "upper": 1, "epistemic": 2, "aleatoric": 2}
    for name, power in powers.items():
        assert converted[name] == pytest.approx(default[name] * KCAL_PER_EV**power)
    assert converted["weight"] == pytest.approx(1 / converted["epistemic"], rel=1e-5)
    assert "fits no target" in cli("pseudolabel", run, screen, "-o", "out.csv", "--unit", "nm", code=1).stderr


def test_summaries_use_source_unit_and_json_does_not(cli, run, table):
    scores = json.loads(cli("evaluate", run, table, "--json").stdout)
    converted = json.loads(cli("evaluate", run, table, "--json", "--unit", "kJ/mol").stdout)
    assert (scores["unit"], converted["unit"]) == ("eV", "kJ/mol")
    assert converted["rmse"] == pytest.approx(scores["rmse"] * KCAL_PER_EV * 4.184)
    assert f"{scores['mae'] * KCAL_PER_EV:.4g} kcal/mol" in cli("evaluate", run, table, "--report", "r.html").stdout
    valid_mae = api.info(run)["valid_mae"] * KCAL_PER_EV
    assert f"valid mae {valid_mae:.6g}" in " ".join(cli("info", run).stdout.split())
    page = Path("r.html").read_text()
    assert f"<strong>{scores['mae'] * KCAL_PER_EV:#.3g}</strong> kcal/mol" in page
    assert f"<td>{valid_mae:#.3g}</td>" in page
    assert " eV" not in page


@pytest.mark.parametrize(("title", "expected"), [("log P", "log_P (no unit)"), ("dG (kcal/mol)", "dG (kcal/mol)")])
def test_target_is_named_by_its_column_title(title, expected, cli, table, make_options):
    options = make_options("supervised", labeled=table, unlabeled=None, first_epochs=1)
    assert f"Learning {expected}" in cli("train", *options, "--target", title, "-o", "run").stderr
    assert json.loads(cli("evaluate", "run", table, "--json").stdout)["n"] == len(SMILES)


def test_table_with_footnote_salt_and_repeat_trains(cli, make_options):
    rows = [f"m{index};{smiles};{index},5;{index}" for index, smiles in enumerate(SMILES)]
    rows += [f"salt;{SMILES[0]}.Cl;30,5;", "unknown;n/a;3,0;", ";;;", "Measured at 1 atm;;;"]
    Path("t.csv").write_text("\n".join(["Name;SMILES;m.p. (°C);b.p. (°C)", *rows]), encoding="utf-8")
    options = make_options("supervised", labeled="t.csv", unlabeled=None, first_epochs=1)
    assert "no default target. Its labels are m.p., b.p.:" in cli("train", *options, "-o", "run", code=1).stderr
    text = cli("train", *options, "--target", "m.p.", "-o", "run").stderr
    assert sum(api.info("run")["labels"].values()) == len(SMILES) + 1
    assert "(Measured at 1 atm): its SMILES is empty" in text
    assert "1 salt(s) or solvate(s) are learned as their parent molecule, such as salt: removed Cl" in text
    assert "m0 (0.5)" in text and "salt (30.5)" in text


def test_model_embeds_by_protocol_of_its_training_set(cli, table, make_settings, run):
    Path("new.smi").write_text("OCCO\nNCC=C\n")
    api.prepare(table, "train.h5", embedding_protocol="mmff")
    for protocol in ("mmff", "gfn2"):
        api.prepare("new.smi", f"{protocol}.h5", embedding_protocol=protocol)
    settings = make_settings("supervised", labeled="train.h5", target="dG")
    with pytest.raises(api.PseudosigError, match="--embedding-protocol mmff"):
        api.train("mixed", **settings | {"unlabeled": "gfn2.h5", "recipe": "auto"})
    force_field_run = api.train("run", **settings | {"unlabeled": None})

    def predict_columns(directory, source):
        cli("pseudolabel", directory, source, "-o", "out.csv", "--overwrite")
        return read_columns("out.csv")

    for directory, protocol, other in ((run, "gfn2", "mmff"), (force_field_run, "mmff", "gfn2")):
        expected = predict_columns(directory, f"{protocol}.h5")["dG"]
        assert all(expected)
        assert predict_columns(directory, "new.smi")["dG"] == expected
        np.testing.assert_allclose(api.load(directory).predict("OCCO").value, float(expected[0]), atol=1e-5)
        refused = predict_columns(directory, f"{other}.h5")
        assert refused["dG"] == ["", ""]
        assert f"--embedding-protocol {protocol}" in refused["note"][0]

    cli("pseudolabel", run, "new.smi", "-o", "out.extxyz")
    assert all(predict_columns(run, "out.extxyz")["dG"])
