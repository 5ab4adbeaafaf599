import pytest
from rdkit import Chem
from rdkit.Chem import AllChem


@pytest.fixture(scope="session")
def format_mol_block():
    def format_block(smiles, name="", *, is_flat=False, has_hydrogens=True, is_v3000=False):
        molecule = Chem.AddHs(Chem.MolFromSmiles(smiles))
        if is_flat:
            AllChem.Compute2DCoords(molecule)
        else:
            AllChem.EmbedMolecule(molecule, randomSeed=1)
        molecule = molecule if has_hydrogens else Chem.RemoveHs(molecule)
        molecule.SetProp("_Name", name)
        return Chem.MolToMolBlock(molecule, forceV3000=is_v3000)

    return format_block
