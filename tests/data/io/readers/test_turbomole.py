import ase.build
import ase.io
import numpy as np
import pytest

NITRIC_OXIDE = "$coord angs\n# comment\n0 0 0 N f\n0 0 1.15 o\n{}\n$end\n"


@pytest.mark.parametrize("name", ["m.tmol", "m.coord", "coord"])
def test_geometry_matches_ase(name, tmp_path, run_prepare):
    ethanol = ase.build.molecule("CH3CH2OH")
    ase.io.write(tmp_path / name, ethanol, format="turbomole")
    molecules = run_prepare(name)
    assert molecules.numbers.tolist() == ethanol.numbers.tolist()
    np.testing.assert_allclose(molecules.positions, ethanol.positions, atol=1e-6)


@pytest.mark.parametrize(
    ("groups", "expected"),
    [("$eht charge=-1 unpaired=2", (-1, 3)), ("$eht unpaired=1", (0, 2)), ("$chrg 1\n$spin 0\n$periodic 0", (1, 1))],
)
def test_state_groups_and_angstrom_option(groups, expected, write_file, run_prepare):
    molecules = run_prepare(write_file("coord", NITRIC_OXIDE.format(groups)))
    assert (molecules.charge[0], molecules.multiplicity[0], molecules.positions[1, 2]) == (*expected, 1.15)


@pytest.mark.parametrize(("extra_line", "cause"), [("$periodic 3", "periodic"), ("0 0 h", "not three coordinates")])
def test_invalid_coord_is_refused(extra_line, cause, write_file, get_prepare_error):
    assert cause in get_prepare_error(write_file("coord", NITRIC_OXIDE.format(extra_line)))


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        ("$eht charge=1 unpaired=2", (1, 3)),
        ("$charge from ridft\n   1.000 (not to be modified here)\n$closed shells\n a  1-7  ( 2 )", (1, 1)),
        ("$alpha shells\n a1  1-5  ( 1 )\n e1  1,2  ( 1 )\n$beta shells\n a1  1-4  ( 1 )\n e1  1  ( 1 )", (0, 4)),
    ],
)
@pytest.mark.parametrize("source", ["job", "job/coord"])
def test_control_file_declares_state(groups, expected, source, write_file, run_prepare):
    write_file("job/coord", NITRIC_OXIDE.format(""))
    write_file("job/control", f"$title\n$coord file=coord\n{groups}\n$end\n")
    molecules = run_prepare(source)
    assert (molecules.charge[0], molecules.multiplicity[0]) == expected
