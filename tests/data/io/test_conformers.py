import shutil
import sqlite3
import sys
from contextlib import closing

import numpy as np
import pytest
from ase import Atoms
from ase.optimize import BFGS
from rdkit import Chem
from rdkit.Chem import rdMolTransforms
from scipy.spatial.distance import pdist

from pseudosig_cli.data.embedding import resonance, search
from pseudosig_cli.data.io import conformers, sources
from pseudosig_cli.tblite_loader import import_tblite


@pytest.fixture
def empty_cache(monkeypatch, tmp_path_factory):
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("PSEUDOSIG_CACHE", str(directory))
    return directory


def embed_molecule(smiles, protocol="mmff"):
    """Return the molecule of `smiles`, in its atom order, with the embedded conformer and its stereochemistry."""
    embedded = sources.convert_molecules(smiles, protocol=protocol)
    molecule = Chem.AddHs(Chem.MolFromSmiles(smiles))
    assert [atom.GetAtomicNum() for atom in molecule.GetAtoms()] == embedded.numbers.tolist(), embedded.notes
    molecule.AddConformer(Chem.Conformer(molecule.GetNumAtoms()))
    molecule.GetConformer().SetPositions(embedded.positions)
    Chem.AssignStereochemistryFrom3D(molecule)
    return molecule


def get_sorted_distances(molecule):
    return np.sort(pdist(molecule.GetConformer().GetPositions()))


def test_embedding_is_seeded_and_keeps_3d_records(format_mol_block, write_file, run_prepare):
    smiles_path = write_file("m.smi", "CCCCO butanol\nC[O-]\n[CH3] methyl radical\nCCCCO again\n")
    molecules = run_prepare(smiles_path, write_file("real.mol", format_mol_block("O")), "--embed")
    assert list(molecules.ids) == ["butanol", "C[O-]", "methyl radical", "again", "real"]
    assert list(molecules.embedded) == [True] * 4 + [False]
    assert (molecules.charge[1], molecules.multiplicity[2]) == (-1, 2)
    first, repeated = (molecules.positions[molecules.get_atom_slice(index)] for index in (0, 3))
    np.testing.assert_array_equal(first, repeated)
    assert np.linalg.norm(first[0] - first[1]) == pytest.approx(1.52, abs=0.03)
    assert list(run_prepare("out.h5").embedded) == list(molecules.embedded)


@pytest.mark.parametrize("smiles", ["C/C=C/[C@H](F)O", "C/C=C\\[C@@H](F)O"])
def test_embedding_keeps_stereochemistry(smiles, format_mol_block, write_file, run_prepare):
    embedded = run_prepare(write_file("m.mol", format_mol_block(smiles, is_flat=True, has_hydrogens=False)), "--embed")
    molecule = Chem.MolFromMolBlock(format_mol_block(smiles), removeHs=False)
    molecule.GetConformer().SetPositions(embedded.positions)
    Chem.AssignStereochemistryFrom3D(molecule)
    assert Chem.MolToSmiles(Chem.RemoveHs(molecule)) == Chem.CanonSmiles(smiles)
    assert (abs(rdMolTransforms.GetDihedralDeg(molecule.GetConformer(), 0, 1, 2, 3)) > 90) == ("\\" not in smiles)


@pytest.mark.parametrize(("center", "measured_length"), [("[P-]", 1.60), ("[Si-2]", 1.68), ("S", 1.56)])
def test_six_coordinate_center_is_octahedral(center, measured_length, write_file, run_prepare):
    positions = run_prepare(write_file("m.smi", center + "(F)" * 6), "--embed").positions
    bond_length = np.linalg.norm(positions[1] - positions[0])
    assert bond_length == pytest.approx(measured_length, abs=0.1)
    np.testing.assert_allclose(np.sort(pdist(positions[1:])) / bond_length, [2**0.5] * 12 + [2] * 3, rtol=0.01)


def test_strained_and_heteroatom_molecules_are_embedded(write_file, run_prepare):
    smiles = [
        "C12CC(C1)C2",
        "C12C3C4C1C5C2C3C45",
        "CS(C)=O",
        "c1ccccc1S(F)(F)(F)(F)F",
        "C[Sn](C)(C)C",
        "FP(F)(F)(F)F",
        "C[Si]1(C)C[Si](C)(C)C1",
    ]
    assert list(run_prepare(write_file("m.smi", "\n".join(smiles)), "--embed").ids) == smiles


@pytest.mark.parametrize(
    ("smiles", "cause"),
    [
        ("[Na+].[Cl-]", "mixture of the fragments"),
        ("c1ccccc1C=O.CCCCCCN", "mixture of the fragments"),
        ("CCO.c1ccccc1", "mixture of the fragments"),
        ("[Fe+2].c1cc[cH-]c1.c1cc[cH-]c1", "Fe complex written as fragments"),
        ("[Mg+2].C1=Cc2cc3ccc(cc4nc(cc5ccc(cc1n2)[n-]5)C=C4)[n-]3", "Mg complex written as fragments"),
        ("*CC", "dummy atom"),
        ("CC1(C)[C@@H]2CC[C@]1(C)C(=O)C2", "Check its stereochemistry"),  # camphor with one bridgehead inverted
        ("N[Pt](N)(Cl)Cl", "no force field describes its 4-coordinate Pt"),
        ("FS(F)(F)F", "no force field describes its 4-coordinate S"),
    ],
)
def test_unsupported_graph_is_refused(smiles, cause, write_file, get_prepare_error):
    assert cause in get_prepare_error(write_file("m.smi", smiles), "--embed")


@pytest.mark.parametrize("smiles", ["C[C@H]1[C@H]2CC(=O)N21", "C[C@@H]1[C@@H]2[C@H](O)[C@H]1C21CC1"])
def test_fused_small_rings_keep_their_stated_configurations(smiles):
    assert Chem.MolToSmiles(Chem.RemoveHs(embed_molecule(smiles))) == Chem.CanonSmiles(smiles)


def test_distorted_geometry_is_refused(monkeypatch, write_file, get_prepare_error, empty_cache):
    def fold_molecule(molecule):
        rdMolTransforms.SetAngleDeg(molecule.GetConformer(), 0, 1, 2, 50)

    monkeypatch.setattr(search.force_fields, "relax_conformer", fold_molecule)
    assert "distorted: nonbonded F and F" in get_prepare_error(write_file("m.smi", "FCF"), "--embed")


@pytest.mark.parametrize(
    "smiles",
    [
        "CN(C)c1ccc(N=Nc2ccccc2)cc1",
        "C/C=C\\C=C(C)[C@H](O)[C@@H](N)F",
        "C[C@H]1CC[C@@H](O)CC1",
        "CC1CCC(O)CC1",
        "C[S@](=O)CC",
        "[H]/N=C(/C)OC",
        "C1CCC/C=C/CC1",
    ],
)
def test_geometry_is_independent_of_spelling(smiles):
    expected = embed_molecule(smiles)
    for spelling in Chem.MolToRandomSmilesVect(Chem.MolFromSmiles(smiles), 6, randomSeed=1):
        molecule = embed_molecule(spelling)
        np.testing.assert_allclose(get_sorted_distances(molecule), get_sorted_distances(expected), atol=1e-12)
        assert not search.force_fields.find_distortion(molecule)  # the atoms are in the input's order
        assert molecule.HasSubstructMatch(Chem.MolFromSmiles(smiles), useChirality=True)


@pytest.mark.parametrize(
    ("unstated", "expected"),
    [
        ("CN(C)c1ccc(N=Nc2ccccc2)cc1", "CN(C)c1ccc(/N=N/c2ccccc2)cc1"),
        ("CC=CC=Cc1ccccc1", "C/C=C/C=C/c1ccccc1"),
        ("CCN(CCO)c1ccc(C=Cc2cc[n+](CCS)c(C)c2)c(C)c1", "CCN(CCO)c1ccc(/C=C/c2cc[n+](CCS)c(C)c2)c(C)c1"),
        ("CC1CCC(C)CC1", "C[C@H]1CC[C@H](C)CC1"),  # trans, with both methyl groups equatorial
        ("CC(=O)C=CO", "CC(=O)/C=C\\O"),  # an intramolecular hydrogen bond
        ("C1CCCC=CCC1", "C1CCC/C=C\\CC1"),
    ],
)
def test_unstated_stereochemistry_takes_lowest_energy_form(unstated, expected):
    assert Chem.MolToSmiles(Chem.RemoveHs(embed_molecule(unstated))) == Chem.CanonSmiles(expected)


@pytest.mark.parametrize(
    ("first", "second"),
    [("C[C@H](N)CCO", "C[C@@H](N)CCO"), ("CCC=CCO", "CC/C=C/CO"), ("[2H]OC[13CH2][CH3:4]", "OCCC")],
)
def test_equivalent_forms_share_one_geometry(first, second):
    np.testing.assert_allclose(*(get_sorted_distances(embed_molecule(smiles)) for smiles in (first, second)))


@pytest.mark.parametrize(
    "forms",
    [
        "CS(C)=O C[S+](C)[O-]",
        "CS(=O)(=O)[N-]C C[S+2]([O-])([O-])[N-]C CS(=O)([O-])=NC",
        "CCN=[N+]=[N-] CC[N-][N+]#N",
        "COC(=O)C=[N+]=[N-] COC([O-])=C[N+]#N COC(=O)[CH-][N+]#N",
        "CP(C)(C)=CC=O C[P+](C)(C)C=C[O-]",
        "CN1C=CC(=O)C=C1 C[n+]1ccc([O-])cc1",
        "Nc1cc[n+](C)cc1 [NH2+]=C1C=CN(C)C=C1",
        "[O-]c1ccc(cc1)[N+](=O)[O-] O=C1C=CC(C=C1)=[N+]([O-])[O-]",
        "[O-][n+]1cc[n+]([O-])cc1 O=[N+]1C=CN([O-])C=C1",
        "CNC=CC=[N+](C)C C[NH+]=CC=CN(C)C",
        "C=C[CH]C [CH2]C=CC",
        "C/C=C\\C[S@](=O)C C/C=C\\C[S@+]([O-])C",
    ],
)
def test_resonance_forms_share_one_geometry(forms):
    expected, *others = map(embed_molecule, forms.split())
    for molecule in others:
        np.testing.assert_allclose(get_sorted_distances(molecule), get_sorted_distances(expected), atol=1e-12)
        assert not search.force_fields.find_distortion(molecule)


@pytest.mark.parametrize(
    "smiles",
    [
        "CCN=[N+]=[N-]",
        "CS(=O)(=O)[N-]C",
        "[O-]c1ccc(cc1)[N+](=O)[O-]",
        "[O-][n+]1cc[n+]([O-])cc1",
        "Nc1cc[n+](C)cc1",
        "[c-]1ccncc1",
        "[O]c1ccccc1",
        "[CH]C=C",
        "CO[P+](=O)OC",
        "C[n+]1ccc(/C=C\\c2ccc([O-])cc2)cc1",  # the neutral form would lose the configuration
    ],
)
def test_usual_resonance_form_is_kept(smiles):
    assert Chem.MolToSmiles(resonance.select_resonance_form(Chem.MolFromSmiles(smiles))) == Chem.CanonSmiles(smiles)


@pytest.mark.parametrize(
    ("smiles", "parent"),
    [
        ("CC(=O)[O-].[Na+]", "CC(=O)O"),
        ("CC(=O)O[Na]", "CC(=O)O"),
        ("[Ca+2].CCC(=O)[O-].CCC(=O)[O-].O", "CCC(=O)O"),
        ("Cl.NCc1ccccc1", "NCc1ccccc1"),
        ("[Cl-].[NH3+]Cc1ccccc1", "NCc1ccccc1"),
        ("C[N+](C)(C)C.[I-]", "C[N+](C)(C)C"),
        ("[I-].CN(C)C=CC=[N+](C)C", "CN(C)C=CC=[N+](C)C"),
        ("Cc1ccc(cc1)S(=O)(=O)[O-].C[n+]1ccccc1", "C[n+]1ccccc1"),
        ("NC(=C1C=CC(=[NH2+])C=C1)C.[Cl-]", "NC(=C1C=CC(=[NH2+])C=C1)C"),
        ("OC(=O)CC(O)(CC(O)=O)C(O)=O.c1ccncc1N", "c1ccncc1N"),
        ("O.[NH3+]CC([O-])=O", "[NH3+]CC([O-])=O"),
        ("C[C@H](N)/C=C\\C.CO", "C[C@H](N)/C=C\\C"),
    ],
)
def test_salt_or_solvate_reduces_to_parent(smiles, parent):
    salt, expected = (sources.convert_molecules(text, protocol="mmff") for text in (smiles, parent))
    assert salt.notes[0].endswith(f"the molecule is {Chem.CanonSmiles(parent)}")
    assert (salt.charge[0], salt.multiplicity[0]) == (Chem.GetFormalCharge(Chem.MolFromSmiles(parent)), 1)
    np.testing.assert_array_equal(salt.positions, expected.positions)
    assert expected.notes is None


def test_charge_column_may_describe_salt_or_parent(write_file, run_prepare):
    path = write_file("m.csv", "smiles,charge\nC[N+](C)(C)C.[Br-],0\nC[N+](C)(C)C.[Cl-],1\n")
    assert run_prepare(path, "--embed").charge.tolist() == [1, 1]


def test_duplicates_and_cached_molecules_are_embedded_once(monkeypatch, empty_cache):
    calls = []
    find_conformer = conformers.find_conformer
    monkeypatch.setattr(conformers, "find_conformer", lambda *args: calls.append(args) or find_conformer(*args))
    smiles = ["CCO", "OCC", "FS(F)(F)F"] * 30
    first, again = (sources.convert_molecules(smiles) for _ in range(2))
    assert len(calls) == 2
    np.testing.assert_array_equal(again.positions, first.positions)
    assert list(again.notes) == list(first.notes)
    sources.convert_molecules("CCO", protocol="mmff")
    assert len(calls) == 3

    with closing(sqlite3.connect(empty_cache / "geometries-1.sqlite")) as cache, cache:
        cache.execute("UPDATE labels SET record = substr(record, 1, 25)")
    np.testing.assert_array_equal(sources.convert_molecules(smiles[:2] * 30).positions, first.positions)


def test_embedding_prints_no_rdkit_warnings(capfd, empty_cache):
    smiles = ["CS(=O)(=O)N=S(C)(C)=O", "F[B-]1(F)n2cccc2C=C2C=CC=[N+]21", "C[Se]c1ccccc1", "C[P+](C)(C)C"]
    assert sources.convert_molecules(smiles, protocol="mmff").sizes.all()
    assert not capfd.readouterr().err


def test_worker_processes_match_parent_process(monkeypatch, empty_cache):
    smiles = ["OCC=O", "c1ccoc1"]
    expected = sources.convert_molecules(smiles)
    shutil.rmtree(empty_cache)
    monkeypatch.setattr("pseudosig_cli.worker_pool.MAX_IN_PROCESS_SECONDS", 0)
    monkeypatch.setattr(conformers, "find_conformer", None)  # only this process sees the patch
    np.testing.assert_array_equal(sources.convert_molecules(smiles).positions, expected.positions)


@pytest.mark.parametrize("smiles", ["O=Cc1ccco1", "NC(=O)C1CC1", "C[N+](C)=C"])
def test_default_protocol_approaches_xtb_minimum(smiles):
    import_tblite()
    from tblite.ase import TBLite

    def create_atoms(protocol):
        molecules = sources.convert_molecules(smiles, protocol=protocol)
        return Atoms(molecules.numbers, molecules.positions, calculator=TBLite(verbosity=0, charge=molecules.charge[0]))

    atoms = create_atoms(None)
    energy = atoms.get_potential_energy()
    BFGS(atoms, logfile=None).run(fmax=0.02)
    minimum = atoms.get_potential_energy()
    assert energy - minimum < 0.2 * (create_atoms("mmff").get_potential_energy() - minimum)


def test_protocol_is_stored_and_checked(write_file, run_prepare, get_prepare_error, monkeypatch):
    path = write_file("m.smi", "CCO\n")
    assert run_prepare(path, "--embedding-protocol", "mmff").get_main_embedding_protocol() == "mmff"
    assert run_prepare(path, "--embed").get_main_embedding_protocol() == "gfn2"
    assert run_prepare("out.h5").get_main_embedding_protocol() == "gfn2"
    assert "'dft' is unknown" in get_prepare_error(path, "--embedding-protocol", "dft")
    monkeypatch.setitem(sys.modules, "tblite", None)
    assert run_prepare(path, "--embed").get_main_embedding_protocol() == "mmff"
    assert "needs the tblite package" in get_prepare_error(path, "--embedding-protocol", "gfn2")
