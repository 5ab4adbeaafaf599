from dataclasses import replace

import ase.units
import numpy as np
import pytest

from pseudosig_cli.data import cache
from pseudosig_cli.data.io import sources
from pseudosig_cli.data.io.label_checks import format_label_hint


@pytest.mark.parametrize(
    ("unit", "factor"),
    [
        ("Hartree", ase.units.Hartree),
        ("Ry", ase.units.Rydberg),
        ("kcal/mol", ase.units.kcal / ase.units.mol),
        ("kJ/mol", ase.units.kJ / ase.units.mol),
        ("cm-1", ase.units.invcm),
    ],
)
def test_energies_are_converted_to_ev(unit, factor, format_water, write_file, run_prepare):
    label = run_prepare(write_file("w.xyz", format_water("EPS=2")), "--label", f"homo=eps:{unit}").labels["homo"]
    assert (label.unit, label.values[0]) == ("eV", pytest.approx(2 * factor, rel=1e-7))


def test_non_energy_unit_and_missing_counts(format_water, write_file, run_prepare):
    path = write_file("w.xyz", format_water("s=2") + format_water() + format_water("s=NaN"))
    label = run_prepare(path, "--label", "s:log mol/L").labels["s"]
    assert label.unit == "log mol/L"
    np.testing.assert_array_equal(label.values, [2, np.nan, np.nan])
    assert run_prepare.output.split()[-2:] == ["1", "2"]


def test_field_without_unit_is_not_stored(format_water, write_file, run_prepare, get_prepare_error):
    path = write_file("w.xyz", format_water("epsHOMO=-0.3 energy=-76.4 smiles=O"))
    assert not run_prepare(path).labels
    assert "epsHOMO, energy." in run_prepare.output
    assert "--label homo=epsHOMO:UNIT" in get_prepare_error(path, "--label", "homo=epsHOMO")
    assert "Found: energy, epsHOMO" in get_prepare_error(path, "--label", "lumo:eV")
    assert "--label homo=epsHOMO:UNIT" in format_label_hint(path, "homo")
    assert "homo, lumo, gap" in format_label_hint("qm9-sample", "pka")


def test_option_unit_must_match_format(sample_molecules, format_raw_qm9, write_file, get_prepare_error, run_prepare):
    path = write_file("raw.xyz", format_raw_qm9(sample_molecules, 0))
    assert "defines 'homo' in hartree" in get_prepare_error(path, "--label", "homo:eV")
    assert list(run_prepare(path, "--label", "homo:Ha").labels) == ["homo"]


def test_sources_must_share_storage_unit(format_water, write_file, run_prepare, get_prepare_error):
    ev, mev, debye = (write_file(f"{unit}.xyz", format_water(f"x=1 x_unit={unit}")) for unit in ("eV", "meV", "debye"))
    assert list(run_prepare(ev, mev).labels["x"].values) == [1, 0.001]
    assert "mixes units" in get_prepare_error(ev, debye)


@pytest.mark.parametrize("value", ["inf", "high", '"1,234"'])
def test_non_numeric_label_is_rejected(value, format_water, write_file, get_prepare_error):
    assert "record 2" in get_prepare_error(
        write_file("w.xyz", format_water("x=1") + format_water(f"x={value}")), "--label", "x:eV"
    )


@pytest.mark.parametrize(
    ("key", "unit"),
    [
        ("HOMO (hartree)", "hartree"),
        ("homo [Ha]", "Ha"),
        ("homo / Eh", "Eh"),
        ("homo_hartree", "hartree"),
        ("homo (a.u.)", "a.u."),
    ],
)
def test_unit_in_field_name_must_match_option(key, unit, format_water, write_file, run_prepare, get_prepare_error):
    path = write_file("w.xyz", format_water(f'"{key}"=-0.25'))
    assert unit in get_prepare_error(path, "--label", f"homo={key}:eV")
    values = run_prepare(path, "--label", f"homo={key}:hartree").labels["homo"].values
    assert values == pytest.approx([-0.25 * ase.units.Hartree])


def test_label_names_ignore_case(format_water, write_file, run_prepare):
    first = write_file("a.xyz", format_water("homo=-1 homo_unit=eV"))
    second = write_file("b.xyz", format_water('"HOMO (meV)"=-2000'))
    labels = run_prepare(first, second).labels
    assert {name: list(label.values) for name, label in labels.items()} == {"homo": [-1, -2]}
    assert list(sources.load_molecules(second, ["Homo"]).labels["Homo"].values) == [-2]
    assert list(sources.load_molecules("out.h5", ["HOMO"]).labels["HOMO"].values) == [-1, -2]


def test_cache_labels_differing_by_case_are_merged(sample_molecules, tmp_path):
    homo = sample_molecules.labels["homo"]
    cache.write(tmp_path / "c.h5", [replace(sample_molecules, labels={name: homo}) for name in ("homo", "HOMO")])
    labels = sources.load_molecules(tmp_path / "c.h5").labels
    assert list(labels) == ["homo"]
    np.testing.assert_array_equal(labels["homo"].values, np.tile(homo.values, 2))
