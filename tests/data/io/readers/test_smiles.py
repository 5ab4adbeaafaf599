import openpyxl
import pytest


@pytest.mark.parametrize(
    ("name", "text", "expected_ids"),
    [
        ("m.smi", "CO\tmethyl alcohol\t3.1\n# comment\nN\n", ["methyl alcohol", "N"]),
        ("m.smi", "SMILES Name\nCO methyl alcohol\nN b\n", ["methyl alcohol", "b"]),
        ("m.smi", "isomeric_smiles id logp\nCO a -0.7\nN b -1.4\n", ["a", "b"]),
        ("m.smi", "CO |$;$| a\nN |$_AV:1$|\tb\n", ["a", "b"]),
        ("m.txt", "CO\nN\n", ["CO", "N"]),
        ("m.txt", "id,smiles\na,CO\nb,N\n", ["a", "b"]),
        ("m.csv", "Solvent SMILES,Dye SMILES\nO,CO\nO,N\n", ["CO", "N"]),
        ("m.csv", "scaffold_smiles,smiles\nC,CO\nC,N\n", ["CO", "N"]),
    ],
)
def test_layout_gives_molecules_and_ids(name, text, expected_ids, write_file, run_prepare):
    molecules = run_prepare(write_file(name, text), "--embed")
    assert (list(molecules.ids), list(molecules.sizes)) == (expected_ids, [6, 4])


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ("CO,,", (0, 1)),
        ("CO,1,2", (1, 2)),
        ("CO,0,3", (0, 3)),
        ("C[O-],-1,", (-1, 1)),
        ("[O][O],,", (0, 3)),
        ("[CH2],,", (0, 3)),
        ("[CH2],,1", (0, 1)),
        ("Cl[C]Cl,,1", (0, 1)),
        ("[Fe+3],,6", (3, 6)),
    ],
)
def test_state_columns_combine_with_smiles(row, expected, write_file, run_prepare):
    molecules = run_prepare(write_file("m.csv", f"smiles,Total charge (e),Multiplicity (2S+1)\n{row}\n"), "--embed")
    assert (molecules.charge[0], molecules.multiplicity[0]) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("smiles\nC1CC\n", "not a valid SMILES"),
        ("smiles\nCl[C]Cl\n", "multiplicity 1 or 3"),
        ("smiles,charge\nC[O-],0\n", "the SMILES gives charge -1, but the column 'charge' gives charge 0"),
        ("smiles,charge\nCO,0.3\n", "not an integer"),
        ("donor_smiles,acceptor_smiles\nN,O\n", "several SMILES columns (donor_smiles, acceptor_smiles)"),
        ("smiles,HOMO - 1 (eV),HOMO + 1 (eV)\nCCO,-8,1\n", "stored as 'HOMO_1'"),
    ],
)
def test_invalid_table_is_refused(text, cause, write_file, get_prepare_error):
    assert cause in get_prepare_error(write_file("m.csv", text), "--embed")


def test_title_in_another_encoding_is_reported(write_file, run_prepare):
    molecules = run_prepare(write_file("m.csv", "smiles;mp (°C)\nCO;-97,6\n".encode("cp1252")), "--embed")
    assert not molecules.labels
    assert "m.csv is not UTF-8, so the title 'mp (" in run_prepare.output


def test_spreadsheet_with_only_smiles(tmp_path, run_prepare):
    workbook = openpyxl.Workbook()
    for cell in ("SMILES", "CCO", "CN"):
        workbook.active.append([cell])
    workbook.save(tmp_path / "library.xlsx")
    assert list(run_prepare(tmp_path / "library.xlsx", "--embed").ids) == ["CCO", "CN"]
