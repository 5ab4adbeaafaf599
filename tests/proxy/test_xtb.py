import numpy as np
import pytest
from ase import Atoms
from ase.build import molecule

from pseudosig_cli.proxy import xtb

TBLite = pytest.importorskip("tblite.ase").TBLite


def run_gfn2(atoms, charge=0, multiplicity=1):
    values = xtb.run_calculation("GFN2", atoms.numbers.astype(np.uint8), atoms.positions, charge, multiplicity)
    columns = xtb.MOLECULE_COLUMNS, xtb.ATOM_COLUMNS
    return values and {
        name: v for names, part in zip(columns, values, strict=True) for name, v in zip(names, part.T, strict=True)
    }


@pytest.mark.parametrize(
    ("name", "charge", "multiplicity"), [("H2O", 0, 1), ("OH", -1, 1), ("CH3", 0, 2), ("O2", 0, 3)]
)
def test_energy_and_charges_match_tblite_calculator(name, charge, multiplicity):
    atoms = molecule(name)
    atoms.calc = TBLite(charge=charge, multiplicity=multiplicity, verbosity=0)
    values = run_gfn2(atoms, charge, multiplicity)
    assert values["energy"] == pytest.approx(atoms.get_potential_energy(), abs=2e-3)
    np.testing.assert_allclose(values["charge"], atoms.get_charges(), atol=5e-3)
    assert values["homo-1"] <= values["homo"] < values["lumo"]


def test_formaldehyde_frontier_populations():
    atoms = molecule("H2CO")
    values = run_gfn2(atoms)
    assert (atoms[values["homo share"].argmax()].symbol, atoms[values["lumo share"].argmax()].symbol) == ("O", "C")


def test_absent_orbital_is_nan_and_invalid_molecule_fails():
    assert np.isnan(run_gfn2(molecule("H2"))["lumo+1"])
    assert run_gfn2(molecule("CH3"), multiplicity=1) is None
    assert run_gfn2(Atoms("U")) is None


@pytest.mark.parametrize(
    ("metal", "charge", "multiplicity", "valence_multiplicity"),
    [("La", 0, 1, 1), ("Ce", 0, 2, 1), ("Eu", 0, 7, 1), ("Eu", 0, 1, 1), ("Gd", 0, 8, 1), ("Yb", 0, 2, 1),
     ("Lu", 0, 1, 1), ("Eu", -1, 8, 2), ("Yb", -1, 1, 2), ("Gd", 0, 10, 3)],
)  # fmt: skip
def test_lanthanide_multiplicity_excludes_4f_electrons(metal, charge, multiplicity, valence_multiplicity):
    atoms = Atoms(f"{metal}F3", [[0, 0, 0], [2.1, 0, 0], [-1.05, 1.82, 0], [-1.05, -1.82, 0]])
    atoms.calc = TBLite(charge=charge, multiplicity=valence_multiplicity, verbosity=0)
    assert run_gfn2(atoms, charge, multiplicity)["energy"] == pytest.approx(atoms.get_potential_energy(), abs=5e-3)
