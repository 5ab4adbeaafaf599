import numpy as np
import pytest
from rdkit import Chem

from pseudosig_cli.inference import descriptors


def rebuild_smiles(smiles, seed):
    molecule = Chem.AddHs(Chem.MolFromSmiles(smiles))
    molecule = Chem.RenumberAtoms(molecule, np.random.default_rng(seed).permutation(molecule.GetNumAtoms()).tolist())
    numbers = np.array([atom.GetAtomicNum() for atom in molecule.GetAtoms()], np.uint8)
    bonds = np.array([(b.GetBeginAtomIdx(), b.GetEndAtomIdx()) for b in molecule.GetBonds()], int).reshape(-1, 2)
    rebuilt = descriptors.build_molecule(numbers, bonds, Chem.GetFormalCharge(molecule), np.zeros(len(numbers)))
    return rebuilt and Chem.MolToSmiles(Chem.RemoveHs(rebuilt))


@pytest.mark.parametrize(
    "smiles",
    [
        *("O=[N+]([O-])c1ccc(N=Nc2ccccc2)cc1", "CS(=O)(=O)N", "CS(C)=O", "COP(=S)(OC)OC", "CN=[N+]=[N-]", "CC#N"),
        *("CC(=O)[O-]", "C[n+]1ccccc1", "[NH3+]CC(=O)[O-]", "[CH3]", "C[C+](C)C", "c1ccsc1", "c1ccc2cccc2cc1"),
        *("F[B-](F)(F)F", "FS(F)(F)(F)(F)F", "C[S+](C)C", "CS(=O)(=O)[O-]", "[Cl-]", "C", "C[Si](C)(C)C"),
    ],
)
def test_lewis_structure_matches_smiles(smiles):
    assert {rebuild_smiles(smiles, seed) for seed in range(3)} == {Chem.CanonSmiles(smiles)}


def test_metal_has_no_lewis_structure():
    assert rebuild_smiles("C[Zn]C", 0) is None


def test_probes_contain_every_functional_group():
    is_covered = dict(zip(descriptors.DESCRIPTOR_NAMES, descriptors.compute_probe_descriptors().any(0), strict=True))
    assert [name for name in descriptors.GROUP_NAMES if not is_covered[name]] == []
