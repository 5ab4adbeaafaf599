"""Gaussian inputs, as GaussView and people write them."""

import ase
import numpy as np
import pytest

HEADER = "%chk=water.chk\n! a comment\n#p opt b3lyp/6-31g(d)\n  geom=connectivity\n\n1 2\n\n"
CARTESIAN = "O 0. 0. 0.\nH 0.96 0. 0.\nH -0.240365 0.929422 0.\n"
SPECIFICATIONS = {
    "connectivity": f"2 3\n{CARTESIAN}\n 1 2 1.0 3 1.0\n 2\n 3\n",
    "comment": f"+2 3 ! dication\n{CARTESIAN}",
    "commas": f"2,3\n{CARTESIAN.replace(' ', ',')}",
    "fragments": f"2,3 1,2 1,2\n{CARTESIAN.replace('O', 'O(Fragment=1)').replace('H', 'H(Iso=2, Fragment=2)')}",
    "ghosts": f"2 3\n{CARTESIAN}O-Bq 0. 0. 3.\nBq 0. 0. 1.\n",
    "oniom": "2 3 2 3 2 3\nO-OW--0.8 -1 0. 0. 0. H\nH-HW-0.4 0 0.96 0. 0. L H-HC 1\n1 -0.240365 0.929422 0 L\n",
    "z_matrix": "2 3\nO\nH 1 B1\nH 1 B1 2 A1\n\n   B1  0.96\n   A1  104.5\n",
    "z_matrix_dummy": "2 3\nO1\nX O1 1.\nH1 O1 r X 90.\nH2 O1 r X 90. H1 -d 0\n Variables:\nr=0.96\nd=104.5\n",
}


@pytest.mark.parametrize("name", SPECIFICATIONS)
def test_specification_gives_geometry_and_state(name, write_file, run_prepare):
    molecules = run_prepare(write_file("water.gjf", HEADER + SPECIFICATIONS[name]))
    water = ase.Atoms(molecules.numbers, molecules.positions)
    assert (str(water.symbols), molecules.charge[0], molecules.multiplicity[0]) == ("OH2", 2, 3)
    np.testing.assert_allclose([*water.get_distances(0, [1, 2]), water.get_angle(1, 0, 2)], [0.96, 0.96, 104.5], 1e-5)


def test_z_matrix_dihedral_keeps_its_sign(write_file, run_prepare):
    specification = "0 1\nH\nO 1 0.97\nO 2 1.45 1 100.\nH 3 0.97 2 100. 1 -D1\n\nD1=-115.\n"
    molecules = run_prepare(write_file("peroxide.com", HEADER + specification))
    assert ase.Atoms(molecules.numbers, molecules.positions).get_dihedral(0, 1, 2, 3) == pytest.approx(115)


def test_every_step_with_a_geometry_is_read(write_file, run_prepare):
    steps = [f"{HEADER}0 1\n{CARTESIAN}", "# freq geom=allcheck\n", f"{HEADER}1 2\n{CARTESIAN}"]
    assert list(run_prepare(write_file("water.gjf", "\n--Link1--\n".join(steps))).charge) == [0, 1]


@pytest.mark.parametrize(
    ("specification", "cause"),
    [
        (CARTESIAN, "charge and multiplicity"),
        (f"0 1\n{CARTESIAN}Tv 5. 0. 0.\n", "periodic"),
        ("0 1\nO\nH 1 r\nH 1 r 2 104.5\n", "malformed"),
        ("0 1\nO 0. 0. 0.\nH 0.96 0. 0.\nH 1 0.96 2 104.5\n", "malformed"),
    ],
)
def test_invalid_specification_is_refused(specification, cause, write_file, get_prepare_error):
    assert cause in get_prepare_error(write_file("water.gjf", HEADER + specification))


@pytest.mark.parametrize(
    ("keyword", "distance"), [("", 0.97), ("Units=Ang", 0.97), ("Units=AU", 1.833), ("\nunits(bohr,deg)", 1.833)]
)
def test_route_defines_length_unit(keyword, distance, write_file, run_prepare):
    text = f"# B3LYP/6-31G {keyword}\n\nunits au in a title\n\n-1 3\nO 0.0 0.0 0.0\nH 0.0 0.0 {distance}\n\n"
    molecules = run_prepare(write_file("m.gjf", text))
    assert (molecules.charge[0], molecules.multiplicity[0]) == (-1, 3)
    assert molecules.positions[1, 2] == pytest.approx(0.97, abs=1e-3)


def test_title_may_be_blank(write_file, run_prepare):
    assert list(run_prepare(write_file("water.gjf", f"#\n\n \n\n2  1\n{CARTESIAN}\n")).charge) == [2]
