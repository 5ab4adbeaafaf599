import numpy as np
from rdkit import Chem
from rdkit.Chem import AllChem

from pseudosig_cli.data.graph_hash import compute_atom_environment_hashes, compute_graph_hashes
from pseudosig_cli.data.io import sources
from pseudosig_cli.data.molecules import MoleculeSet, compute_offsets


def embed_smiles(smiles, seed):
    molecule = Chem.AddHs(Chem.MolFromSmiles(smiles))
    AllChem.EmbedMolecule(molecule, randomSeed=seed)
    order = np.random.default_rng(seed).permutation(molecule.GetNumAtoms())
    numbers = np.array([atom.GetAtomicNum() for atom in molecule.GetAtoms()], np.uint8)[order]
    states = np.zeros(1, np.int16), np.ones(1, np.int16), np.zeros(1, bool)
    positions = molecule.GetConformer().GetPositions()[order]
    return MoleculeSet(numbers, positions, compute_offsets([len(order)]), np.array([smiles], object), *states)


def test_graph_hash_distinguishes_isomers_but_not_conformers():
    # Decalin and bicyclopentyl have identical atom neighborhoods.
    isomers = ["CCCCO", "CCC(C)O", "CCOCC", "C1CCC2CCCCC2C1", "C1CCC(C1)C1CCCC1"]
    hashes = [{compute_graph_hashes(embed_smiles(smiles, seed))[0] for seed in (1, 2, 3)} for smiles in isomers]
    assert [len(conformers) for conformers in hashes] == [1] * 5
    assert len(set.union(*hashes)) == 5


def test_hashes_match_stored_runs():
    """The values are those of version 0.3.0."""
    molecules = sources.load_molecules("qm9-sample")
    assert compute_graph_hashes(molecules).sum() == 9070597904677119936
    assert compute_atom_environment_hashes(molecules, 4).sum() == 15115595027203470799
