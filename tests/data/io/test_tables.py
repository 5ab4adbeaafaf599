import numpy as np
import openpyxl
import pytest

TABLES = {
    "plain": "id,gap\nc,-3.5\n001,1234.5\nother,9\n",
    "semicolons": "\ufeffGap;ID\r\n-3,5;c\r\n;\r\n1234,5;001\r\n",
    "title": "Results, March\n\nname\tgap\nc\t−3.5\n2\tn/a\n001\t1.2345E3\n",
    "key-value titles": "Name,Screening\nDate,2025-03-02\nid,gap\nc,-3.5\n001,1234.5\n",
    "numeric titles": "Name,Screening\nTemperature,298\n\nid,gap\nc,-3.5\n001,1234.5\n",
    "title and unknown id title": "Name,Screening\n\nsample,gap\nc,-3.5\n001,1234.5\n",
    "comments": "# from ORCA, 2025, gas\nid,gap\n# first batch\nc,-3.5\n001,1234.5\n",
    "quoted": 'sep=,\nsample,gap,\n"c","-3,5",\n001,"1.234,5",\n',
    "grouped": 'id, gap\nc, -3.5\n001, "1,234.5"\n',
    "multiline cell": 'id,gap,note\nc,-3.5,"two\nlines, really, here"\n001,1234.5,\n',
    "whitespace": "id    gap (eV)\nc     -3.5\n001 1234.5\n",
    "commented header": "# id gap\nc -3,5\n001 1234,5\n",
    "unit row": "id,gap\n,[eV]\nc,-3.5\n001,1234.5\n",
    "missing first value": "id,gap\n2,n/a\nc,-3.5\n001,1234.5\n",
    "repeated header": "id,gap\nc,-3.5\nid,gap\n001,1234.5\n",
    "reordered second header": "id,gap,x\nc,-3.5,7\nid,x,gap\n001,7,1234.5\n",
}


@pytest.fixture
def molecule_file(format_water, write_file):
    return write_file("w.xyz", format_water("id=001") + format_water("id=2") + format_water("id=c"))


def write_workbook(path, sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize("layout", TABLES)
def test_layouts_give_equal_labels(layout, molecule_file, write_file, run_prepare):
    molecules = run_prepare(molecule_file, "--labels-from", write_file("t.csv", TABLES[layout]), "--label", "gap:eV")
    np.testing.assert_array_equal(molecules.labels["gap"].values, [1234.5, np.nan, -3.5])


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("id;gap (eV)\nc;1,234\n", 1.234),
        ("id,gap\n-,meV\nc,250\n", 0.25),
        ("id,gap,gap_unit\nc,250,meV\n", 0.25),
        ("id,gap,Unit\nc,250,meV\n", 0.25),
        ("id,gap / meV\nc,250\n", 0.25),
        ("id,gap (nm)\nc,250\n", 250),
    ],
)
def test_table_defines_unit(table, expected, molecule_file, write_file, run_prepare):
    molecules = run_prepare(molecule_file, "--labels-from", write_file("t.csv", table))
    np.testing.assert_array_equal(molecules.labels["gap"].values, [np.nan, np.nan, expected])


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("c,1.5\n2,2.5\n", "header row"),
        ("id,gap\nc,1,5\n", "more cells"),
        ("id,gap,\nc,1,5\n", "more cells"),
        ("id,gap\n\n,Ha\nc,1\n", "in Ha"),
        ("id,gap\n,B3LYP\n,Ha\nc,1\n", "unit Ha"),
        ("id,gap\nc,1\n2,2\nAll in kJ/mol\n", "kJ/mol"),
        ("id x gap\nc 1.5\n", "2 of 3 cells"),
        ("id\tgap\nc\t1,234\n", "'1,234'"),
        ("id;gap\nc;1.234\n2;1,5\n", "'1.234"),
        ("id,gap\nc,>5\n", "t.csv is not a finite"),
        ("id,gap,gap\nc,1,2\n", "several fields"),
        ('id,gap,note\nc,1,"rough\n2,2,x\n', "quote"),
        ('id,gap,note\nc,1,"rough\n2,2,5"\n001,3,x\n', "quote"),
        ("id,gap\n,kcal/mol\nc,1\n2,2\n", "in kcal/mol"),
        ("id,gap (nm)\nc,1\n", "in nm"),
        ("id,gap (eV)\n,Ha\nc,1\n", "also defines"),
        ("Gaps in hartree\nid,gap\nc,1\n2,2\n", "hartree"),
        ("id,gap,n,unit\nc,1,3,eV\n2,2,3,Ha\n", "Ha"),
        ("id,gap\nc,1\n".encode("utf-16"), "UTF-16"),
    ],
)
def test_ambiguous_table_is_rejected(table, cause, molecule_file, write_file, get_prepare_error):
    assert cause in get_prepare_error(molecule_file, "--labels-from", write_file("t.csv", table), "--label", "gap:eV")


def test_every_sheet_is_read_or_reported(molecule_file, tmp_path, run_prepare):
    sheets = {
        "Notes": [["Measured in May"]],
        "First": [["Gaps"], [], ["ID", "gap (meV)"], [2, 500], ["absent", 1]],
        "Second": [["GAP (eV)", "name"], [0.25, "001"]],
        "Timings": [["step", "time (min)"], ["opt", 5], ["opt", 7]],
        "Dipoles": [["id", "mu (D)"], [2, 1.8]],
    }
    labels = run_prepare(molecule_file, "--labels-from", write_workbook(tmp_path / "t.xlsx", sheets)).labels
    np.testing.assert_array_equal(labels["gap"].values, [0.25, 0.5, np.nan])
    np.testing.assert_array_equal(labels["mu"].values, [np.nan, 1.8, np.nan])
    assert list(labels) == ["gap", "mu"]
    assert "match no molecule: absent" in run_prepare.output
    assert "sheet 'Notes' was not read" in run_prepare.output


def test_conflicting_sheets_are_rejected(molecule_file, tmp_path, get_prepare_error):
    sheets = {"PBE": [["id", "gap (eV)"], ["c", 5]], "B3LYP": [["id", "gap (eV)"], ["c", 7]]}
    message = get_prepare_error(molecule_file, "--labels-from", write_workbook(tmp_path / "t.xlsx", sheets))
    assert "sheet 'PBE'" in message and "sheet 'B3LYP'" in message


def test_smiles_rows_of_all_sheets_are_read(tmp_path, run_prepare):
    header = ["id", "smiles", "type", "peak (nm)"]
    sheets = {"A": [header, ["# 1", "C", "molecule", 120], ["b", "N", "molecule"]], "B": [header, ["c", "O", "", 160]]}
    molecules = run_prepare(write_workbook(tmp_path / "t.xlsx", sheets), "--embed")
    assert list(molecules.ids) == ["# 1", "b", "c"]
    np.testing.assert_array_equal(molecules.labels["peak"].values, [120, np.nan, 160])
