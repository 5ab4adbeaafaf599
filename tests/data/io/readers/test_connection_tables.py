import ase.build
import numpy as np
import pytest
from rdkit import Chem

from pseudosig_cli.data.chemistry import HARTREE, SYMBOLS


def format_mol2(atom_types, positions, charges=None, extra=""):
    charges = charges or [0] * len(positions)
    lines = [
        f"{index + 1} X{index} {x} {y} {z} {atom_types[index]} 1 UNL {charges[index]}\n"
        for index, (x, y, z) in enumerate(positions)
    ]
    return f"# header\n@<TRIPOS>MOLECULE\nname\n{len(lines)} 0\nSMALL\n\n@<TRIPOS>ATOM\n{''.join(lines)}{extra}"


def test_sdf_keeps_records_states_and_fields(format_mol_block, write_file, run_prepare):
    records = [
        format_mol_block("[NH4+]", "007") + "> <e>\n1.5\n\n> <Charge>\n+1\n\n",
        format_mol_block("[CH3]") + "> <charge>\n\n\n> <e>\n2\n\n",
        format_mol_block("CCO", "c", is_v3000=True),
    ]
    text = "$$$$\n".join(records).replace("$\nc", "$\n\nc").replace("\n", "\r\n")
    molecules = run_prepare(write_file("m.SDF", text), "--label", "e:eV")
    assert list(molecules.ids) == ["007", "m:2", "c"]
    assert (list(molecules.charge), list(molecules.multiplicity)) == ([1, 0, 0], [1, 2, 1])
    np.testing.assert_array_equal(molecules.labels["e"].values, [1.5, 2, np.nan])


@pytest.mark.parametrize(
    ("smiles", "options", "expected"),
    [
        ("CCO", ["--multiplicity", 3], (0, 3)),
        ("CCO", ["--charge", 1, "--multiplicity", 2], (1, 2)),
        ("[CH2]C[CH2]", [], (0, 3)),
        ("[CH2]C[CH2]", ["--multiplicity", 1], (0, 1)),
        ("C[CH][CH]C", ["--multiplicity", 1], (0, 1)),
    ],
)
def test_sdf_state_allows_compatible_options(smiles, options, expected, format_mol_block, write_file, run_prepare):
    molecules = run_prepare(write_file("m.sdf", format_mol_block(smiles)), *options)
    assert (molecules.charge[0], molecules.multiplicity[0]) == expected


@pytest.mark.parametrize(
    ("smiles", "data_items", "options", "cause"),
    [
        ("CCO", "> <charge>\n-1\n", [], "table gives charge 0, but the field 'charge' gives charge -1"),
        ("C[NH3+]", "", ["--charge", 0, "--multiplicity", 2], "table gives charge 1, but --charge gives charge 0"),
        ("C[CH][CH]C", "", [], "multiplicity 1 or 3"),
        ("CO", "> <atom.dprop.q>\n0.1 -0.4\n", ["--label", "q:e"], "2 values for 6 atoms"),
        ("CO", "> <q>\n0.1\n0.2\n", ["--label", "q:e"], "'0.1 0.2'"),
        ("CO", "> <gap (hartree)>\n0.3\n", ["--label", "gap=gap (hartree):eV"], "hartree"),
    ],
)
def test_sdf_ambiguity_is_refused(smiles, data_items, options, cause, format_mol_block, write_file, get_prepare_error):
    assert cause in get_prepare_error(write_file("m.sdf", format_mol_block(smiles) + data_items), *options)


@pytest.mark.parametrize("is_v3000", [False, True])
@pytest.mark.parametrize("code", [1, 3])
def test_sdf_radical_code_gives_carbene_spin(code, is_v3000, format_mol_block, write_file, run_prepare):
    text = format_mol_block("C[C]C", is_v3000=is_v3000)
    text = text.replace("RAD=3", f"RAD={code}").replace("M  RAD  1   2   3", f"M  RAD  1   2   {code}")
    assert run_prepare(write_file("m.mol", text)).multiplicity[0] == code


def test_sdf_title_from_xtb_gives_energy(format_mol_block, write_file, run_prepare):
    molecules = run_prepare(write_file("opt.sdf", format_mol_block("O", " energy: -5.07 gnorm: 0.0001 xtb: 6.6.0")))
    assert (molecules.ids[0], molecules.labels["energy"].values[0]) == ("opt", pytest.approx(-5.07 * HARTREE))


@pytest.mark.parametrize(
    ("smiles", "options", "dimension", "cause"),
    [
        ("CCO", {"is_flat": True}, "2D", "2D"),
        ("CCO", {"is_flat": True}, "3D", "2D"),
        ("c1ccccc1", {"is_flat": True}, "  ", "2D"),
        ("CCO", {"has_hydrogens": False}, "3D", "6 of its hydrogens are missing"),
    ],
)
def test_drawing_or_skeleton_requires_embed(
    smiles, options, dimension, cause, format_mol_block, write_file, get_prepare_error, run_prepare
):
    path = write_file("m.mol", format_mol_block(smiles, **options).replace("2D", dimension))
    assert cause in get_prepare_error(path)
    assert list(run_prepare(path, "--embed").embedded) == [True]


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda text: text[:200], "not a complete"),
        (lambda text: text * 2, "no $$$$"),
        (lambda text: text.replace("COUNTS 3", "COUNTS 2000000000"), "limit"),
        (lambda text: text.replace(" O ", " * "), "dummy atom"),
    ],
)
def test_malformed_sdf_is_refused(corrupt, cause, format_mol_block, write_file, get_prepare_error):
    assert cause in get_prepare_error(write_file("m.sdf", corrupt(format_mol_block("O", is_v3000=True))))


@pytest.mark.parametrize(
    "types_by_symbol",
    [
        {"C": "C.ar", "N": "N.ar", "H": "H", "Ca": "Ca", "Cl": "Cl"},
        {"C": "ca", "N": "nb", "H": "ho", "Ca": "Ca2+", "Cl": "cl"},
        {"C": "CA", "N": "NA", "H": "HO", "Ca": "CA", "Cl": "CL"},
        {"C": "CG2R61", "N": "NG2R60", "H": "HGR61", "Ca": "CA", "Cl": "Cl-"},
    ],
    ids=["sybyl", "gaff", "amber", "cgenff"],
)
def test_mol2_atom_types_give_elements(types_by_symbol, write_file, run_prepare):
    atoms = ase.build.molecule("C5H5N") + ase.Atoms("CaCl2", [[4, 0, 0], [4, 2.5, 0], [4, -2.5, 0]])
    text = format_mol2([types_by_symbol[SYMBOLS[number]] for number in atoms.numbers], atoms.positions)
    assert run_prepare(write_file("m.mol2", text)).numbers.tolist() == atoms.numbers.tolist()


def test_mol2_charge_comes_from_formal_or_partial_charges(write_file, run_prepare, get_prepare_error):
    def write_hydroxide(charges, extra):
        return write_file("m.mol2", format_mol2(["O.3", "H"], [[0, 0, 0], [0, 0, 0.96]], charges, extra))

    formal_charges = "@<TRIPOS>UNITY_ATOM_ATTR\n1 1\ncharge -1\n"
    assert run_prepare(write_hydroxide(None, formal_charges)).charge[0] == -1
    assert run_prepare(write_hydroxide([-1.2, 0.21], "")).charge[0] == -1
    assert "odd electron count" in get_prepare_error(write_hydroxide(None, ""))
    assert "but the sum of partial charges" in get_prepare_error(write_hydroxide([-0.4, 0.4], formal_charges))


def test_pdb_reads_models_and_refuses_cells(format_mol_block, write_file, run_prepare, get_prepare_error):
    molecule = Chem.MolFromMolBlock(format_mol_block("[NH4+]"), removeHs=False)
    model = Chem.MolToPDBBlock(molecule).replace("END", "ENDMDL")
    cell = "CRYST1{0:9.3f}{0:9.3f}{0:9.3f}  90.00  90.00  90.00 P 1\n"
    assert list(run_prepare(write_file("m.pdb", cell.format(1) + 2 * model)).charge) == [1, 1]
    assert "periodic" in get_prepare_error(write_file("m.pdb", cell.format(20) + model))
