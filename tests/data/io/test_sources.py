import numpy as np
import pytest
from ase.build import molecule
from rdkit import Chem
from rdkit.Chem import AllChem

from pseudosig_cli import api
from pseudosig_cli.data.io import sources
from pseudosig_cli.errors import PseudosigError

UNEMBEDDABLE_SMILES = "FS(F)(F)F"


def test_table_is_embedded_and_keeps_its_columns_as_written(write_file, run_prepare):
    path = write_file("m.csv", "id;SMILES;dG (kcal/mol);lot;lot\na;CO;-5,10;007;x\nb;N;-4,3;;y\n")
    molecules = sources.load_molecules(path)
    label = molecules.labels["dG"]
    np.testing.assert_allclose(label.values, np.array([-5.1, -4.3]) / 23.060548)
    assert (list(molecules.sizes), label.unit, label.source_unit) == ([6, 4], "eV", "kcal/mol")
    expected = {"SMILES": ["CO", "N"], "dG (kcal/mol)": ["-5,10", "-4,3"], "lot": ["007", ""], "lot.1": ["x", "y"]}
    assert {title: list(cells) for title, cells in molecules.columns.items()} == expected
    assert list(run_prepare(path, "--embed").columns) == ["SMILES", "lot", "lot.1"]


def test_joined_table_adds_its_columns(write_file, format_water, run_prepare):
    table = write_file("t.csv", "id,solvent,gap (eV)\nw,DMSO,7\n")
    molecules = run_prepare(write_file("w.xyz", format_water("batch=3")), "--labels-from", table)
    assert {title: list(cells) for title, cells in molecules.columns.items()} == {"batch": ["3"], "solvent": ["DMSO"]}


def test_column_without_unit_is_a_label_only_if_named_and_numeric(write_file):
    path = write_file("m.csv", "smiles,pKa exp,solvent,year\nCO,15.5,water,1999\nN,,DMSO,2001\n")
    assert not sources.load_molecules(path).labels
    labels = sources.load_molecules(path, ["pKa_exp", "solvent"]).labels
    assert {name: (label.values[0], label.unit) for name, label in labels.items()} == {"pKa_exp": (15.5, "")}


def test_label_cannot_mix_a_unit_with_none(write_file, format_water):
    path = write_file("m.xyz", format_water("homo=-7 homo_unit=eV") + format_water("homo=-0.26"))
    with pytest.raises(PseudosigError, match=r"mixes units: eV .* no unit"):
        sources.load_molecules(path, ["homo"])


def test_few_embedding_failures_are_skipped_and_many_are_refused(write_file):
    messages = []
    with api.listening(lambda event: messages.append(getattr(event, "text", ""))):
        molecules = sources.load_molecules(write_file("few.smi", f"CO\n{UNEMBEDDABLE_SMILES} x\nN\n"))
    assert list(molecules.ids) == ["CO", "N"]
    assert any("few.smi, record 2 (x): no force field" in message for message in messages)
    with pytest.raises(PseudosigError, match=r"2 of the 3 molecules .* cannot be embedded.*--skip-invalid"):
        sources.load_molecules(write_file("many.smi", f"CO\n{UNEMBEDDABLE_SMILES}\n{UNEMBEDDABLE_SMILES}\n"))


@pytest.mark.parametrize("smiles", ["C1CC", "not_a_smiles", "c1ccccc1 C(=O)O"])
def test_invalid_smiles_is_refused(smiles, write_file):
    with pytest.raises(PseudosigError, match=r"m.csv, record 2 \(b\): '.*' is not a valid SMILES. Correct"):
        sources.load_molecules(write_file("m.csv", f"id,smiles\na,CO\nb,{smiles}\nc,N\n"))


@pytest.mark.parametrize("chunk_size", [1, 4, 10])
def test_failures_keep_their_rows(chunk_size, write_file):
    text = f"smiles,lot\nC1CC,a\nCO,b\n,c\n{UNEMBEDDABLE_SMILES},d\nN,e\nCl[C]Cl,f\n"
    chunks = list(sources.stream_molecules(write_file("m.csv", text), chunk_size, keep_failures=True))
    rows = [row for each in chunks for row in zip(each.columns["lot"], each.sizes, each.get_notes(), strict=True)]
    assert [row[:2] for row in rows] == [("a", 0), ("b", 6), ("c", 0), ("d", 0), ("e", 4), ("f", 0)]
    causes = ["not a valid SMILES", "", "is empty", "no force field", "", "multiplicity 1 or 3"]
    assert all(cause in note if cause else not note for cause, (_, _, note) in zip(causes, rows, strict=True))


def test_geometry_without_hydrogens_is_not_replaced(format_mol_block, write_file):
    with pytest.raises(PseudosigError, match="hydrogens are missing"):
        sources.load_molecules(write_file("m.sdf", format_mol_block("CC(C)CO", has_hydrogens=False)))


def test_python_objects_are_converted_in_order():
    graph = Chem.MolFromSmiles("C[O-]")
    conformer = Chem.AddHs(Chem.MolFromSmiles("CCO"))
    AllChem.EmbedMolecule(conformer, randomSeed=1)
    items = ["C[O-]", graph, None, conformer, molecule("H2O")]
    molecules = sources.convert_molecules(items, {"solvent": "water", "T": np.arange(5.0)})
    assert (list(molecules.sizes), list(molecules.charge)) == ([5, 5, 0, 9, 3], [-1, -1, 0, 0, 0])
    assert list(molecules.embedded) == [True, True, False, False, False]
    np.testing.assert_array_equal(molecules.positions[:5], molecules.positions[5:10])
    np.testing.assert_array_equal(molecules.positions[10:19], conformer.GetConformer().GetPositions())
    assert (molecules.columns["solvent"][4], molecules.columns["T"][4]) == ("water", "4.0")
    assert (graph.GetNumAtoms(), graph.GetNumConformers()) == (2, 0)
    assert list(sources.convert_molecules("CO").ids) == ["CO"]


@pytest.mark.parametrize(
    ("items", "conditions", "cause"),
    [([], {}, "no molecules"), ([3], {}, "has the type int"), (["C", "N"], {"T": [1]}, "1 values for 2")],
)
def test_invalid_python_arguments_are_refused(items, conditions, cause):
    with pytest.raises(PseudosigError, match=cause):
        sources.convert_molecules(items, conditions)
