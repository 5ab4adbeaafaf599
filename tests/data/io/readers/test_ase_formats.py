import ase.build
import ase.db
import ase.io
import numpy as np
import pytest
from ase.calculators.singlepoint import SinglePointCalculator


@pytest.mark.parametrize("suffix", ["traj", "db", "json", "extxyz"])
@pytest.mark.parametrize("has_initial_moments", [True, False])
def test_energy_and_spin_are_read(suffix, has_initial_moments, tmp_path, run_prepare):
    oxygen = ase.build.molecule("O2")
    if not has_initial_moments:
        oxygen.set_initial_magnetic_moments(None)
    oxygen.calc = SinglePointCalculator(oxygen, energy=-9.5, magmom=None if has_initial_moments else 2.0)
    ase.io.write(tmp_path / f"plain.{suffix}", [oxygen, oxygen])
    molecules = run_prepare((tmp_path / f"plain.{suffix}").rename(tmp_path / f"a@1.{suffix}"), "--label", "energy:eV")
    assert (list(molecules.multiplicity), list(molecules.labels["energy"].values)) == ([3, 3], [-9.5, -9.5])


@pytest.mark.parametrize("suffix", ["db", "json"])
def test_database_keys_and_metadata_are_read(suffix, tmp_path, run_prepare):
    ammonia = ase.build.molecule("NH3")
    database = ase.db.connect(tmp_path / f"m.{suffix}")
    database.write(ase.Atoms(ammonia.numbers, ammonia.positions / 10), name="a", data={"gap": 7.0, "mu": 1.5})
    database.metadata = {"_distance_unit": "nm", "_property_unit_dict": {"gap": "eV", "mu": 1.0}}
    molecules = run_prepare(f"m.{suffix}")
    assert (list(molecules.ids), list(molecules.labels)) == (["a"], ["gap"])
    np.testing.assert_allclose(molecules.positions, ammonia.positions)


@pytest.mark.parametrize("format_name", ["cube", "gen", "xsf"])
def test_geometry_round_trip(format_name, tmp_path, run_prepare):
    ethanol = ase.build.molecule("CH3CH2OH", vacuum=2 if format_name == "cube" else None)
    ase.io.write(tmp_path / f"m.{format_name}", ethanol)
    molecules = run_prepare(f"m.{format_name}")
    assert molecules.numbers.tolist() == ethanol.numbers.tolist()
    np.testing.assert_allclose(molecules.positions, ethanol.positions, atol=1e-4)


def test_crystal_in_cube_file_is_refused(tmp_path, get_prepare_error):
    ase.io.write(tmp_path / "diamond.cube", ase.build.bulk("C"))
    assert "periodic" in get_prepare_error(tmp_path / "diamond.cube")
