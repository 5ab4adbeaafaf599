"""Pretraining structures and targets, against RDKit and tblite used directly."""

import subprocess
import sys

import numpy as np
import pytest
from ase.build import molecule
from ase.units import Bohr, Hartree
from rdkit import Chem
from rdkit.Chem import Crippen
from tblite.interface import Calculator

from pseudosig_cli.data.io.records import InvalidRecord
from pseudosig_cli.proxy.corpus import inputs, structures, targets


def compute_reference(structure, solvent=None):
    """Return the HOMO, LUMO and total energy in eV, tightly converged."""
    unpaired_count = structure.multiplicity - 1
    calculator = Calculator("GFN2-xTB", structure.numbers, structure.positions / Bohr, structure.charge, unpaired_count)
    calculator.set("verbosity", 0)
    if solvent:
        calculator.add("alpb-solvation", solvent)
    result = calculator.singlepoint()
    homo_index = np.flatnonzero(result.get("orbital-occupations") > 0.5)[-1]
    return np.array([*result.get("orbital-energies")[homo_index : homo_index + 2], result.get("energy")]) * Hartree


def compute_columns(structure, fraction=1):
    fractions = targets.TargetFractions(fraction, fraction, fraction)
    values, _ = targets.compute_targets(structure, fractions, np.random.default_rng(0))
    return {" ".join(column): value for column, value in zip(targets.MOLECULE_COLUMNS, values, strict=True)}


@pytest.mark.parametrize("smiles", ["CC(N)=O", "C[NH3+]", "CC(=O)[O-]", "C[C]=O"])
def test_solvent_targets_match_tblite(smiles):
    structure = structures.generate_structure(smiles, np.random.default_rng(0))
    columns = compute_columns(structure)
    vacuum = compute_reference(structure)
    water, hexadecane = (compute_reference(structure, solvent) - vacuum for solvent in ("water", "hexadecane"))
    names = ["homo shift in water", "lumo shift in water", "solvation energy in water"]
    assert [columns[f"GFN2 {name}"] for name in names] == pytest.approx(water, abs=0.03)
    assert columns["GFN2 solvation energy in hexadecane"] == pytest.approx(hexadecane[2], abs=0.003)
    assert [columns[f"GFN2 {name}"] for name in ("homo", "lumo", "energy")] == pytest.approx(vacuum, abs=0.03)
    assert columns["Crippen logp"] == pytest.approx(Crippen.MolLogP(Chem.MolFromSmiles(smiles)))


def test_orbital_pair_targets_follow_from_symmetry():
    """Both orbitals of H2 lie half on each atom."""
    positions = molecule("H2").positions
    columns = compute_columns(structures.Structure(np.ones(2, np.uint8), positions, 0, 1, 0, 0), fraction=0)
    bond_length = np.linalg.norm(positions[0] - positions[1])
    assert columns["GFN2 homo-lumo overlap"] == pytest.approx(1, abs=1e-3)
    expected = 14.3996 * (1 / 1.3 + 1 / np.hypot(bond_length, 1.3)) / 2
    assert columns["GFN2 electron-hole attraction"] == pytest.approx(expected, abs=0.01)
    assert np.isnan([columns["GFN1 homo"], columns["GFN2 solvation energy in water"]]).all()


def test_generated_ions_and_radicals_have_consistent_states(monkeypatch):
    for name in ("IONIZED_FRACTION", "RADICAL_ION_FRACTION", "NEUTRAL_RADICAL_FRACTION"):
        monkeypatch.setattr(structures, name, 0.35)
    rng = np.random.default_rng(0)
    glycines = [structures.generate_structure("NCC(=O)O", rng) for _ in range(40)]
    states = {(len(each.numbers), each.charge, each.multiplicity) for each in glycines}
    assert states == {(10, 0, 1), (11, 1, 1), (9, -1, 1), (10, 1, 2), (10, -1, 2), (9, 0, 2)}
    assert len({each.parent_graph_hash for each in glycines}) == 1
    assert all((each.graph_hash == each.parent_graph_hash) == (len(each.numbers) == 10) for each in glycines)


@pytest.mark.parametrize("smiles", ["C(C", "CC.O", "*C", "C" * 50])
def test_unusable_smiles_is_refused(smiles):
    with pytest.raises(InvalidRecord):
        structures.generate_structure(smiles, np.random.default_rng(0))


def test_exclusion_hash_is_independent_of_format(tmp_path):
    molecule("CH3CH2OH").write(tmp_path / "a.xyz")
    (tmp_path / "b.smi").write_text("OCC ethanol\n")
    (tmp_path / "c.csv").write_text("name,smiles\nethanol,CCO\n")
    (tmp_path / "isomer.smi").write_text("COC\n")
    assert len(inputs.read_graph_hashes([tmp_path / name for name in ("a.xyz", "b.smi", "c.csv")])) == 1
    assert len(inputs.read_graph_hashes([tmp_path / "a.xyz", tmp_path / "isomer.smi"])) == 2


def test_worker_module_does_not_import_torch():
    code = "import sys, pseudosig_cli.proxy.corpus.shards; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
