import gzip

import ase.io
import numpy as np
import pytest
from ase.build import molecule
from ase.calculators.singlepoint import SinglePointCalculator
from rdkit import Chem
from rdkit.Chem import AllChem

from pseudosig_cli.data.io import sources

HARTREE = 27.211386245988


def format_frame(values, comment="q_unit=hartree"):
    lines = [f"{atom} {value}" for atom, value in zip(("O 0 0 0", "H 0 .76 .59", "H 0 -.76 .59"), values, strict=True)]
    return "\n".join(["3", f"Properties=species:S:1:pos:R:3:q:R:1 {comment}", *lines, ""])


def format_drawing(smiles, values, has_hydrogens=False):
    """Return a 2D SDF record whose atom property list RDKit wrote. `values` is keyed by atom index."""
    graph = Chem.MolFromSmiles(smiles)
    graph = Chem.RenumberAtoms(Chem.AddHs(graph), [8, *range(8)]) if has_hydrogens else graph
    AllChem.Compute2DCoords(graph)
    for index, value in values.items():
        graph.GetAtomWithIdx(index).SetDoubleProp("shift", value)
    Chem.CreateAtomDoublePropertyList(graph, "shift")
    graph.SetProp("shift_unit", "ppm")
    return Chem.SDWriter.GetText(graph)


def test_extxyz_columns_are_converted_and_survive_a_second_prepare(write_file, format_water, run_prepare, cli):
    path = write_file("m.extxyz", format_frame([1, "nan", 2]) + format_water() + format_frame([3, 4, 5]))
    expected = np.array([1, np.nan, 2, np.nan, np.nan, np.nan, 3, 4, 5]) * HARTREE
    cli("prepare", path, "-o", "first.h5")
    label = run_prepare("first.h5").atom_labels["q"]
    np.testing.assert_allclose(label.values, expected)
    assert (label.unit, label.source_unit) == ("eV", "hartree")
    assert "q (per atom) 3 hartree eV 5 4" in " ".join(run_prepare.output.split())
    assert "atom label q unit hartree, count 5, mean 3," in " ".join(cli("info", "out.h5").stdout.split())


def test_column_without_unit_is_stored_if_named(write_file, run_prepare):
    path = write_file("m.extxyz", format_frame([1, 2, 3], ""))
    assert not run_prepare(path).atom_labels
    assert "--label q:UNIT" in run_prepare.output
    assert list(run_prepare(path, "--label", "charges=q:e").atom_labels["charges"].values) == [1, 2, 3]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (format_frame([1, "x", 3]), "its q 'x' is not a finite"),
        (format_frame([1, "", 3]), "its q has 2 values for 3 atoms"),
        (format_frame([1, 2, 3]) + format_frame([1, 2, 3], "q_unit=ppm"), "mixes units"),
        (format_frame([1, 2, 3]) + "1\nq=1 q_unit=eV\nHe 0 0 0\n", "one value per atom"),
    ],
)
def test_invalid_column_is_refused(text, cause, write_file, get_prepare_error):
    assert cause in get_prepare_error(write_file("m.extxyz", text))


def test_nmr_benchmark_matches_ase(shared):
    path = shared / "benchmarks/nmr.train.extxyz.gz"
    with gzip.open(path, "rt") as file:
        expected = np.concatenate([atoms.arrays["shift_h"] for atoms in ase.io.read(file, ":", "extxyz")])
    label = sources.load_molecules(path).atom_labels["shift_h"]
    np.testing.assert_array_equal(label.values, expected)
    assert label.unit == "ppm"


@pytest.mark.parametrize(
    ("smiles", "values", "has_hydrogens", "expected"),
    [
        ("OCC#N", {0: 17, 1: 48, 3: 250}, False, [(7, 250), (8, 17), (6, 48)]),
        ("[Cl-].[NH3+]CCO", {0: 1, 1: 30, 3: 58}, False, [(7, 30), (6, 58)]),
        ("CCO", {0: 2.6, 2: 58}, True, [(1, 2.6), (6, 58)]),
    ],
)
def test_embedding_keeps_labels_on_their_atoms(smiles, values, has_hydrogens, expected, write_file):
    molecules = sources.load_molecules(write_file("m.sdf", format_drawing(smiles, values, has_hydrogens)))
    shifts = molecules.atom_labels["shift"].values
    indices = np.flatnonzero(np.isfinite(shifts))
    assert set(zip(molecules.numbers[indices].tolist(), shifts[indices].tolist(), strict=True)) == set(expected)
    oxygen_distances = np.linalg.norm(
        molecules.positions[indices] - molecules.positions[molecules.numbers == 8], axis=1
    )
    assert (oxygen_distances[molecules.numbers[indices] != 7] < 1.5).all()


def test_sdf_field_with_one_number_per_atom_is_an_atom_label(format_mol_block, write_file, run_prepare):
    path = write_file("m.sdf", format_mol_block("O") + "> <charge>\n-0.8\n0.4\n0.4\n\n$$$$\n")
    assert list(run_prepare(path, "--label", "q=charge:e").atom_labels["q"].values) == [-0.8, 0.4, 0.4]


def test_carbon_spectrum_gives_shifts(format_mol_block, write_file):
    text = format_mol_block("OCC") + "> <Spectrum 13C 0>\n18.1;0.0Q;2|57.8;0.0T;1|\n\n$$$$\n"
    label = sources.load_molecules(write_file("m.sdf", text)).atom_labels["Spectrum_13C_0"]
    np.testing.assert_array_equal(label.values[:4], [np.nan, 57.8, 18.1, np.nan])
    assert label.unit == "ppm"


@pytest.mark.parametrize("name", ["m.traj", "m.npz"])
def test_arrays_give_labels(name, tmp_path, run_prepare):
    water = molecule("H2O")
    charges = [-0.8, 0.4, 0.4]
    water.calc = SinglePointCalculator(water, charges=charges, dipole=[0, 0, 1])
    water.write(tmp_path / "m.traj")
    np.savez(tmp_path / "m.npz", N=[3], Z=water.numbers, R=water.positions, charges=charges)
    assert list(run_prepare(name, "--label", "charges:e").atom_labels["charges"].values) == charges
