import numpy as np
import pytest
from rdkit import Chem
from rdkit.Chem import rdDistGeom

from pseudosig_cli.data.molecules import MoleculeSet
from pseudosig_cli.report import structures


def build_molecule(numbers, positions, charge=0, multiplicity=1):
    columns = (np.array([value]) for value in ("id", charge, multiplicity, False))
    return MoleculeSet(np.array(numbers, np.uint8), np.array(positions, float), np.array([0, len(numbers)]), *columns)


@pytest.mark.parametrize(
    ("smiles", "charge", "multiplicity"),
    [
        ("O=[N+]([O-])c1ccccc1", 0, 1),
        ("O=[N+]([O-])c1ccc(/N=N/c2ccc(N)cc2)cc1", 0, 1),
        ("O=C1CCSc2ccccc21", 0, 1),
        ("CC(=O)[O-]", -1, 1),
        ("C[NH3+]", 1, 1),
        ("C[CH2]", 0, 2),
        ("C[C@H](N)C#N", 0, 1),
    ],
)
def test_lewis_structure_round_trips_smiles(smiles, charge, multiplicity):
    embedded = Chem.AddHs(Chem.MolFromSmiles(smiles))
    rdDistGeom.EmbedMolecule(embedded, randomSeed=1)
    numbers = [atom.GetAtomicNum() for atom in embedded.GetAtoms()]
    positions = embedded.GetConformer().GetPositions()
    inferred = structures.infer_lewis_structure(build_molecule(numbers, positions, charge, multiplicity), 0)
    assert Chem.MolToSmiles(Chem.RemoveHs(inferred)) == Chem.CanonSmiles(smiles)


def test_lewis_structure_handles_strained_rings(qm9_sample):
    assert all(structures.infer_lewis_structure(qm9_sample, index) for index in range(300))


@pytest.mark.parametrize(
    "molecule",
    [
        build_molecule([78, 17, 17], [[0, 0, 0], [2.3, 0, 0], [-2.3, 0, 0]]),
        build_molecule([8, 1, 1], [[0, 0, 0], [0.96, 0, 0], [-0.24, 0.93, 0]], multiplicity=3),
    ],
    ids=["a metal complex", "triplet water"],
)
def test_drawing_falls_back_to_connectivity_without_logging(molecule, capfd):
    drawing = structures.draw_structure(molecule, 0)
    assert "<path" in drawing.svg and "connections only" in drawing.warning
    assert capfd.readouterr() == ("", "")


def test_drawing_skips_large_molecule():
    chain = build_molecule([6] * 400, np.outer(np.arange(400), [1.3, 0, 0]))
    assert structures.draw_structure(chain, 0) == structures.Drawing(None, "too large to draw")
