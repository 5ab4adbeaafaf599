import ase.build
import pytest
from ase.calculators.singlepoint import SinglePointCalculator

from pseudosig_cli.data.io import sources
from pseudosig_cli.errors import PseudosigError

HYDROXYL = "2\n{}\nO 0 0 0\nH 0 0 0.97\n"


def get_state(molecules):
    return molecules.charge[0], molecules.multiplicity[0]


@pytest.mark.parametrize(
    ("comment", "options", "expected"),
    [
        ("", [], (0, 1)),
        ("", ["--charge", "1"], (1, 2)),
        ("", ["--multiplicity", "3"], (0, 3)),
        ("charge=-1 mult=4", ["--charge", "-1"], (-1, 4)),
        ("charge=1 total_charge=1.0 uhf=1 multiplicity=2", [], (1, 2)),
        ("charge=", [], (0, 1)),
        ("spin=2", [], (0, 3)),
        ("total_spin=3", [], (0, 3)),
        ("spin=1", ["--charge", "1"], (1, 2)),
        ("spin=2", ["--charge", "1"], (1, 2)),
        ("spin=1.5", ["--charge", "1"], (1, 4)),
        ("uhf=2", [], (0, 3)),
        ("magmom=-1.98", [], (0, 3)),
    ],
)
def test_consistent_declarations_resolve(comment, options, expected, format_water, write_file, run_prepare):
    assert get_state(run_prepare(write_file("w.xyz", format_water(comment)), *options)) == expected


@pytest.mark.parametrize(
    ("comment", "options", "expected_phrases"),
    [
        ("charge=1", ["--charge", "-1"], ["field 'charge' gives charge 1", "--charge gives charge -1"]),
        ("charge=1 total_charge=0", [], ["'charge' gives charge 1", "'total_charge' gives charge 0"]),
        ("mult=1 uhf=2", [], ["'mult' gives multiplicity 1", "'uhf' gives multiplicity 3"]),
        ("0 3", ["--multiplicity", "1"], ["comment line gives multiplicity 3", "--multiplicity gives"]),
        ("charge=1", ["--multiplicity", "1"], ["'charge' gives", "--multiplicity gives", "impossible with 9"]),
        ("uhf=1", [], ["'uhf' gives multiplicity 2", "impossible with 10"]),
        ("mult=13", [], ["impossible with 10"]),
        ("charge=12", [], ["impossible with -2"]),
        ("charge=0.5", [], ["'0.5', not an integer"]),
    ],
)
def test_invalid_declarations_are_named(
    comment, options, expected_phrases, format_water, write_file, get_prepare_error
):
    message = get_prepare_error(write_file("w.xyz", format_water(comment)), *options)
    assert [phrase for phrase in expected_phrases if phrase not in message] == []


def test_odd_electron_count_requires_declaration(write_file, run_prepare, get_prepare_error):
    path = write_file("oh.xyz", HYDROXYL.format(""))
    assert "--charge or --multiplicity" in get_prepare_error(path)
    with pytest.raises(PseudosigError, match=r"odd electron count.*pseudosig prepare"):
        sources.load_molecules(path)
    assert get_state(run_prepare(path, "--charge", -1)) == (-1, 1)
    assert get_state(run_prepare(path, "--charge", 0)) == (0, 2)
    assert get_state(run_prepare(path, "--multiplicity", 2)) == (0, 2)


def test_atoms_follow_the_same_rule():
    atoms = ase.Atoms("OH", [[0, 0, 0], [0, 0, 0.97]], charges=[0, 0], magmoms=[0, 0])
    with pytest.raises(PseudosigError, match=r"atoms\[0\].*odd electron count.*atoms.info"):
        sources.convert_molecules(atoms)
    atoms.info["charge"] = -1
    assert get_state(sources.convert_molecules(atoms)) == (-1, 1)
    atoms.set_initial_charges([1, 0])
    with pytest.raises(PseudosigError, match="'charge' gives charge -1, but the sum of initial_charges gives charge 1"):
        sources.convert_molecules(atoms)


@pytest.mark.parametrize(
    ("results", "parameters", "expected"),
    [
        ({}, {}, (0, 3)),
        ({"magmom": 0.0}, {}, (0, 1)),
        ({"magmoms": [0.0, 0.0]}, {}, (0, 1)),
        ({"magmom": 2.0, "magmoms": [0.8, 0.8]}, {}, (0, 3)),
        ({"magmom": 1.0, "charges": [-0.5, -0.5]}, {}, (-1, 2)),
        ({"charges": [6.0, 6.0]}, {}, (0, 3)),
        ({"magmom": 1.0}, {"charge": 1, "multiplicity": None}, (1, 2)),
    ],
)
def test_calculator_replaces_initial_moments(results, parameters, expected):
    oxygen = ase.build.molecule("O2")
    oxygen.calc = SinglePointCalculator(oxygen, **results)
    oxygen.calc.parameters.update(parameters)
    assert get_state(sources.convert_molecules(oxygen)) == expected
