import csv
from dataclasses import replace

import ase.io
import h5py
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pseudosig_cli import api
from pseudosig_cli.data.io import export, sources
from pseudosig_cli.data.io.export import OutputChunk
from pseudosig_cli.data.io.label_checks import format_label_hint
from pseudosig_cli.data.molecules import Label, compute_offsets
from pseudosig_cli.data.targets import TargetSpec
from pseudosig_cli.errors import PseudosigError


def assign_ids(molecules, ids):
    return replace(molecules.take(np.arange(len(ids))), ids=np.array(ids, dtype=object))


def test_csv_order_precision_and_formula_escaping(sample_molecules, tmp_path):
    columns = {
        "u0": np.array([-123456.789012, np.nan]),
        "chosen": np.array([True, False]),
        "note": np.array(["", "a, b"]),
    }
    chunks = [
        OutputChunk(assign_ids(sample_molecules, ["000123", "=1+1"]), columns),
        OutputChunk(assign_ids(sample_molecules, ["@x", "z"]), columns),
    ]
    assert export.write_predictions(tmp_path / "p.csv", chunks, targets=[TargetSpec("u0", "eV")], overwrite=False) == 4
    with (tmp_path / "p.csv").open(newline="") as text:
        assert list(csv.reader(text)) == [
            ["id", "u0", "chosen", "note", "predicted_labels"],
            ["000123", "-123456.789012", "True", "", "u0"],
            ["'=1+1", "", "False", "a, b", "u0"],
            ["'@x", "-123456.789012", "True", "", "u0"],
            ["z", "", "False", "a, b", "u0"],
        ]


@pytest.mark.parametrize("suffix", [".extxyz", ".h5"])
@settings(derandomize=True, database=None, deadline=None, max_examples=30, suppress_health_check=list(HealthCheck))
@given(
    ids=st.lists(
        st.text("01aé \"'\\=,;[{", min_size=1).filter(lambda id: id == id.strip())
        | st.sampled_from(["Properties=a:S:1", 'pbc="T T T"', "nan"]),
        min_size=2,
        max_size=2,
    ),
    value=st.floats(-9e5, 9e5),
    unit=st.sampled_from(["eV", "log mol/L", "bohr^3"]),
)
def test_predictions_round_trip(suffix, ids, value, unit, sample_molecules, tmp_path, assert_molecules_equal):
    molecules = replace(
        assign_ids(sample_molecules, ids),
        charge=np.array([-1, 0]),
        multiplicity=np.array([2, 3]),
        embedded=np.array([True, False]),
    )
    values = np.array([value, np.nan])
    columns = {"y": values, "std": values, "note": np.array(["", "charge=5 unseen"], dtype=object)}
    export.write_predictions(
        tmp_path / f"p{suffix}", [OutputChunk(molecules, columns)], targets=[TargetSpec("y", unit)], overwrite=True
    )
    api.prepare(tmp_path / f"p{suffix}", tmp_path / "out.h5", labels=["y"], overwrite=True)
    assert_molecules_equal(
        sources.load_molecules(tmp_path / "out.h5"), replace(molecules, labels={"y": Label(values, unit)}), 1e-5
    )


def test_output_is_readable_by_ase(sample_molecules, tmp_path, assert_molecules_equal):
    homo = sample_molecules.labels["homo"].values
    export.write_predictions(
        tmp_path / "p.extxyz",
        [OutputChunk(sample_molecules, {"homo": homo})],
        targets=[TargetSpec("homo", "eV")],
        overwrite=False,
    )
    assert [atoms.info["homo"] for atoms in ase.io.iread(tmp_path / "p.extxyz")] == pytest.approx(homo)
    export.write_xyz(tmp_path / "next.xyz", sample_molecules, overwrite=False)
    assert [len(atoms) for atoms in ase.io.iread(tmp_path / "next.xyz", format="xyz")] == list(sample_molecules.sizes)
    assert_molecules_equal(sources.load_molecules(tmp_path / "next.xyz"), sample_molecules.select_labels(), 1e-8)


@pytest.mark.parametrize(("name", "cause"), [("p.txt", "cannot write"), ("old.csv", "already exists")])
def test_invalid_output_is_rejected_before_prediction(name, cause, write_file, tmp_path):
    write_file("old.csv", "")
    with pytest.raises(PseudosigError, match=cause):
        export.write_predictions(
            tmp_path / name, map(pytest.fail, ["consumed"]), targets=[TargetSpec("y", "eV")], overwrite=False
        )


@pytest.mark.parametrize("suffix", export.WRITERS)
def test_interruption_leaves_no_file(suffix, sample_molecules, tmp_path):
    def generate_chunks():
        yield OutputChunk(sample_molecules, {"y": np.zeros(len(sample_molecules))})
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        export.write_predictions(
            tmp_path / f"p{suffix}", generate_chunks(), targets=[TargetSpec("y", "eV")], overwrite=False
        )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("suffix", [".xyz", ".extxyz"])
def test_ids_stay_text_in_ase(suffix, sample_molecules, tmp_path):
    ids = ["007", "1e5", "T", "false", "nan", "-Inf", "1,2", "T F", "1_000", ",", "_JSON 1", "12", "1e", "Tf", "a 1"]
    molecules = assign_ids(sample_molecules, ids)
    path = tmp_path / f"p{suffix}"
    if suffix == ".xyz":
        export.write_xyz(path, molecules, overwrite=False)
    else:
        write_constant_predictions(path, molecules)
    assert [atoms.info["id"] for atoms in ase.io.iread(path)] == ids
    assert list(sources.load_molecules(path).ids) == ids


def write_constant_predictions(path, molecules, is_legacy=False):
    """Write homo = 5 eV for each molecule. With `is_legacy`, omit the marker, as version 0.3.0 did."""
    names = ["homo", "std", "lower", "upper", "unfamiliar"] if is_legacy else ["homo"]
    columns = dict.fromkeys(names, np.full(len(molecules), 5.0))
    export.write_predictions(
        path, [OutputChunk(molecules, columns)], targets=[TargetSpec("homo", "eV")], overwrite=False
    )
    if is_legacy and path.suffix == ".h5":
        with h5py.File(path, "r+") as file:
            del file["labels/homo"].attrs["predicted"]
            file.attrs["format_version"] = 1
    elif is_legacy:
        text = path.read_text().replace(" predicted_labels=homo", "").replace(",predicted_labels", "")
        path.write_text(text.replace("5,homo", "5"))
    return path


@pytest.mark.parametrize("is_legacy", [False, True])
@pytest.mark.parametrize("suffix", [".extxyz", ".h5"])
def test_predictions_are_labels_only_if_named(
    suffix, is_legacy, sample_molecules, tmp_path, cli, run_prepare, format_water, write_file
):
    path = write_constant_predictions(tmp_path / f"p{suffix}", assign_ids(sample_molecules, ["a", "b"]), is_legacy)
    labeled = write_file("w.xyz", format_water("homo=-7 homo_unit=eV"))
    np.testing.assert_array_equal(run_prepare(labeled, path).labels["homo"].values, [-7, np.nan, np.nan])
    assert "holds predictions" in run_prepare.output
    assert list(run_prepare(labeled, path, "--label", "homo").labels["homo"].values) == [-7, 5, 5]
    table = write_file("t.csv", "id,homo\nb,-6\n")
    values = run_prepare(path, "--labels-from", table, "--label", "homo:eV").labels["homo"].values
    np.testing.assert_array_equal(values, [np.nan, -6])
    assert not sources.load_molecules(path, ["homo"]).labels
    assert "are predictions" in format_label_hint(path, "homo")


@pytest.mark.parametrize("is_legacy", [False, True])
def test_predicted_table_is_used_only_if_named(is_legacy, sample_molecules, tmp_path, run_prepare, get_prepare_error):
    molecules = assign_ids(sample_molecules, ["a", "b"])
    export.write_xyz(tmp_path / "m.xyz", molecules, overwrite=False)
    table = write_constant_predictions(tmp_path / "p.csv", molecules, is_legacy)
    table.write_text(table.read_text().replace("id,homo", "id,homo (eV)"))
    assert "holds predictions" in get_prepare_error("m.xyz", "--labels-from", table)
    assert list(run_prepare("m.xyz", "--labels-from", table, "--label", "homo").labels["homo"].values) == [5, 5]


def read_rows(path):
    with path.open(newline="") as file:
        return list(csv.reader(file))


def assign_columns(molecules, ids, columns):
    return replace(assign_ids(molecules, ids), columns={key: np.array(cells, object) for key, cells in columns.items()})


def test_csv_appends_input_columns_of_all_chunks(sample_molecules, tmp_path):
    first = {"smiles": ["CO"], "y (kcal/mol)": ["-1.50"], "Note": ["=1+1"], "input_Note": ["-A1"], "=x": ["-"]}
    chunks = [
        OutputChunk(assign_columns(sample_molecules, [name], columns), {"y": np.ones(1), "note": np.array([""])})
        for name, columns in (("a", first), ("b", {"late": ["-2,5e3"], "smiles": ["N"]}))
    ]
    export.write_predictions(tmp_path / "p.csv", chunks, targets=[TargetSpec("y", "eV")], overwrite=False)
    header, *rows = read_rows(tmp_path / "p.csv")
    assert header[:4] == ["id", "y", "note", "predicted_labels"]
    assert header[4:] == ["smiles", "input_y (kcal/mol)", "input_input_Note", "input_Note", "'=x", "late"]
    assert [row[4:] for row in rows] == [["CO", "-1.50", "'=1+1", "'-A1", "-", ""], ["N", "", "", "", "", "-2,5e3"]]


def test_extxyz_keeps_input_columns_and_only_measured_labels_read_back(sample_molecules, tmp_path):
    inputs = {"a (kcal/mol)": ["-23.0605"], "pbc": ["T"], "charge": ["7"], "batch no.": ["007"], "smiles": ["C/C=C\\C"]}
    inputs |= {"b": ["1"], "b_unit": ["eV"], "c": ["2"], "c_unit": ["eV"], "predicted_labels": ["b c"]}
    columns = dict.fromkeys(["a", "a_std", "b", "b_std"], np.ones(1))
    chunk = OutputChunk(assign_columns(sample_molecules, ["m"], inputs), columns)
    path = tmp_path / "p.extxyz"
    export.write_predictions(path, [chunk], targets=[TargetSpec("a", "eV"), TargetSpec("b", "nm")], overwrite=False)
    expected = {"input_a (kcal/mol)": -23.0605, "input_pbc": "T", "charge": 0, "batch no.": "007", "b_unit": "nm"}
    assert ase.io.read(path).info.items() >= (expected | {"smiles": inputs["smiles"][0]}).items()
    labels = sources.load_molecules(path).labels
    assert {name: label.values[0] for name, label in labels.items()} == {"input_a": pytest.approx(-1, abs=1e-5)}
    assert not sources.load_molecules(path, ["a", "a_std", "b", "input_b", "c"]).labels


@pytest.fixture
def write_atom_predictions(sample_molecules, tmp_path):
    """Write a molecule, a failed row and another molecule, with the atomic number as the predicted `shift`."""
    molecules = assign_ids(sample_molecules, ["a", "c"]).select_labels()
    shifts = np.where(molecules.numbers == 1, np.nan, molecules.numbers)
    molecules = replace(
        assign_ids(sample_molecules, ["a", "failed", "c"]).select_labels(),
        numbers=molecules.numbers,
        positions=molecules.positions,
        offsets=compute_offsets(np.insert(molecules.sizes, 1, 0)),
        notes=np.array(["", "invalid", ""], object),
        atom_labels={"shift": Label(-shifts, "ppm")},
    )
    chunk = OutputChunk(molecules, {"y": np.array([1, np.nan, 3])}, {"shift": shifts, "shift_unfamiliar": shifts > 6})

    def write_file(name):
        targets = [TargetSpec("y", "eV"), TargetSpec("shift", "ppm", scope="atom")]
        assert export.write_predictions(tmp_path / name, [chunk], targets=targets, overwrite=False) == 3
        return tmp_path / name

    return write_file


def test_csv_has_one_row_per_atom(write_atom_predictions, sample_molecules):
    header, *rows = read_rows(write_atom_predictions("p.csv"))
    assert header[:4] == ["id", "atom_index", "element", "shift"]
    assert header[4:] == ["shift_unfamiliar", "y", "predicted_labels", "input_shift (ppm)"]
    size = sample_molecules.sizes[0]
    assert rows[0] == ["a", "0", "C", "6", "False", "1", "y shift", "-6"]
    assert rows[size - 1][:4] == ["a", str(size - 1), "H", ""]
    assert rows[size] == ["failed", "", "", "", "", "", "y shift", ""]
    assert [row[1] for row in rows[size + 1 :]] == list(map(str, range(sample_molecules.sizes[1])))


def test_extxyz_has_atom_columns(write_atom_predictions):
    first, failed, last = ase.io.read(write_atom_predictions("p.extxyz"), ":")
    assert (len(failed), failed.info["id"], last.info["y"], first.info["shift_unit"]) == (0, "failed", 3, "ppm")
    np.testing.assert_array_equal(last.arrays["shift"], np.where(last.numbers == 1, np.nan, last.numbers))
    np.testing.assert_array_equal(last.arrays["shift_unfamiliar"], last.numbers > 6)


def test_cache_has_atom_labels_and_failed_rows_are_not_read(write_atom_predictions):
    path = write_atom_predictions("p.h5")
    description = api.info(path)
    assert (description["molecules"], description["atom_labels"]["shift"]["predicted"]) == (3, True)
    molecules = sources.load_molecules(path)
    assert (list(molecules.ids), list(molecules.atom_labels)) == (["a", "c"], ["input_shift"])
