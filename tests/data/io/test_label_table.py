import ase.units
import numpy as np
import pytest


@pytest.fixture
def molecule_file(format_water, write_file):
    return write_file("w.xyz", "".join(format_water(f"id={number}") for number in (1, 2, 3)))


@pytest.mark.parametrize(
    ("table", "id_title"),
    [
        ("No.,CID,gap\n1,3,7.5\n2,1,5.5\n3,2,6.5\n", "CID"),
        (",mol,gap\n0,3,7.5\n1,1,5.5\n2,2,6.5\n", "mol"),
        ("name,key,gap\nx,3,7.5\ny,1,5.5\nz,2,6.5\n", "key"),
        ("gap,id\n5.5,1.0\n6.5,2.0\n7.5,3.0\n", "id"),
        ("id,copy,gap\n3,3,7.5\n1,1,5.5\n2,2,6.5\n", "id"),
    ],
)
def test_id_column_is_chosen_by_matches(table, id_title, molecule_file, write_file, run_prepare):
    molecules = run_prepare(molecule_file, "--labels-from", write_file("t.csv", table), "--label", "gap:eV")
    assert list(molecules.labels["gap"].values) == [5.5, 6.5, 7.5]
    assert f"joined 3 of 3 rows by the column '{id_title}'" in run_prepare.output


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("gap,other\n1.5,0\n2.5,0\n3.5,0\n", "no id in the column"),
        (",gap\n0,1.5\n1,2.5\n2,3.5\n", "row counter"),
        ("No.,name,gap\n1,x,1.5\n2,y,2.5\n", "row counter"),
        ("No.,CID,gap\n1,702,1.5\n2,887,2.5\n3,2,3.5\n", "row counter"),
        ("donor,acceptor,gap\n3,2,1.5\n2,3,2.5\n", "two columns match"),
        ("id,CID,gap\n1,3,1.5\n2,1,2.5\n3,9,3.5\n", "two columns match"),
        ("id,gap\n01,1\n2,2\n", "leading zeros"),
        ("id,gap\n1,1\n1,2\n", "two rows"),
    ],
)
def test_ambiguous_join_is_rejected(table, cause, molecule_file, write_file, get_prepare_error):
    assert cause in get_prepare_error(molecule_file, "--labels-from", write_file("t.csv", table), "--label", "gap:eV")


def test_integer_label_column_is_not_an_id_column(molecule_file, write_file, run_prepare):
    table = write_file("t.csv", "id,gap\n1,3\n2,1\n3,2\n")
    assert list(run_prepare(molecule_file, "--labels-from", table, "--label", "gap:eV").labels["gap"].values) == [
        3,
        1,
        2,
    ]


def test_rows_match_file_names(format_water, write_file, run_prepare):
    write_file("directory/a.xyz", format_water())
    write_file("directory/b.xyz", format_water())
    table = write_file("directory/t.csv", "file,gap [eV]\nb.xyz,2\na.xyz,1\n,9\n")
    assert list(run_prepare("directory", "--labels-from", table).labels["gap"].values) == [1, 2]
    assert "(no id: 9)" in run_prepare.output


def test_row_matching_two_molecules_is_rejected(molecule_file, write_file, get_prepare_error):
    table = write_file("t.csv", "id,gap (eV)\n1,1\n")
    assert "matches both" in get_prepare_error(molecule_file, molecule_file, "--labels-from", table)


def test_table_without_stored_label_is_rejected(molecule_file, write_file, get_prepare_error):
    assert "--label gap:UNIT" in get_prepare_error(molecule_file, "--labels-from", write_file("t.csv", "id,gap\n1,1\n"))


def test_table_keeps_file_labels(format_water, write_file, run_prepare, get_prepare_error):
    path = write_file("w.xyz", format_water("id=a gap=1.004") + format_water("id=b gap=2") + format_water("id=c"))
    options = ["--label", "gap:eV", "--labels-from"]
    molecules = run_prepare(path, *options, write_file("t.csv", "id,Gap\na,1.00\nb,\nc,3\n"))
    assert list(molecules.labels["gap"].values) == [1.004, 2, 3]
    message = get_prepare_error(path, *options, write_file("t.csv", "id,gap\nb,2.5\n"))
    assert "is 2 eV in" in message and "2.5 eV in" in message


@pytest.mark.parametrize(
    ("title", "options"),
    [("HOMO (Ha)", []), ("homo", ["--label", "homo:hartree"]), ("eps", ["--label", "homo=eps:hartree"])],
)
def test_table_keeps_cache_labels(title, options, format_water, write_file, cli, run_prepare):
    cli("prepare", write_file("a.xyz", format_water("homo=-7 homo_unit=eV mu=2 mu_unit=D")), "-o", "old.h5")
    table = write_file("t.csv", f"id,{title}\nb,-0.25\n")
    labels = run_prepare("old.h5", write_file("b.xyz", format_water()), "--labels-from", table, *options).labels
    assert labels["homo"].values == pytest.approx([-7, -0.25 * ase.units.Hartree])
    np.testing.assert_array_equal(labels["mu"].values, [2, np.nan])


def test_table_declares_charge_and_multiplicity(molecule_file, write_file, run_prepare, get_prepare_error, cli):
    table = write_file("t.csv", "id,Charge,Mult\n1,+1,2\n2,0,3\n3,,\n")
    molecules = run_prepare(molecule_file, "--labels-from", table)
    assert (list(molecules.charge), list(molecules.multiplicity)) == ([1, 0, 0], [2, 3, 1])
    for output in (run_prepare.output, cli("info", "out.h5").stdout):
        assert "0: 2 molecules, 1: 1 molecule" in output
        assert "1: 1 molecule, 2: 1 molecule, 3: 1 molecule" in output
    assert "column 'Charge' of" in get_prepare_error(molecule_file, "--labels-from", table, "--charge", 0)


@pytest.mark.parametrize("title", ["No.", "S. No", "Entry"])
def test_sorted_row_counter_is_not_an_id_column(title, format_water, write_file, get_prepare_error):
    path = write_file("numbered.xyz", "".join(format_water(f"id={number}") for number in (1, 2, 3)))
    table = write_file("sorted.csv", f"{title},gap (eV)\n3,1.5\n1,2.5\n4,3.5\n")
    assert "row counter" in get_prepare_error(path, "--labels-from", table)


@pytest.mark.parametrize("sources", [["set"], ["set/a/struc.xyz", "set/b/xtbopt.xyz", "set/c/water.xyz"]])
def test_generic_file_names_match_their_directory(sources, format_water, write_file, run_prepare):
    for name in ("a/struc", "b/xtbopt", "c/water"):
        write_file(f"set/{name}.xyz", format_water())
    molecules = run_prepare(*sources, "--labels-from", write_file("gaps.csv", "name,gap (eV)\nb,2\na,1\nc,3\n"))
    np.testing.assert_array_equal(molecules.labels["gap"].values, [1, 2, np.nan])


@pytest.mark.parametrize(
    ("table", "key", "unit", "other_unit"),
    [
        ("name,peak_nm\nwater,3\n", "peak_nm", "nm", "eV"),
        ("name,peak_eV\nwater,3\n", "peak_eV", "eV", "nm"),
        ("name,peakEV\nwater,3\n", "peakEV", "eV", "hartree"),
        ("name,peak,solvent,unit\nwater,3,none,nm\n", "peak", "nm", "eV"),
        ("name,peak,note\nwater,3,values in eV\n", "peak", "eV", "hartree"),
        ("name,peak_eV_at_300_nm\nwater,3\n", "peak_eV_at_300_nm", "eV", "nm"),
    ],
)
def test_mentioned_unit_must_match_option(
    table, key, unit, other_unit, format_water, write_file, run_prepare, get_prepare_error
):
    arguments = [write_file("water.xyz", format_water()), "--labels-from", write_file("peaks.csv", table), "--label"]
    assert run_prepare(*arguments, f"peak={key}:{unit}").labels["peak"].values == [3]
    assert f"mentions the unit {unit}".lower() in get_prepare_error(*arguments, f"peak={key}:{other_unit}").lower()


def test_negated_title_keeps_its_sign(format_water, write_file, run_prepare):
    table = write_file("orbitals.csv", "name,-HOMO (eV)\nwater,7\n")
    assert list(run_prepare(write_file("water.xyz", format_water()), "--labels-from", table).labels) == ["minus_HOMO"]
