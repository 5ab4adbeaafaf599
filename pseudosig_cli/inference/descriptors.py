"""RDKit descriptors of a molecule whose bond orders are unknown."""

from functools import cache

import numpy as np
import scipy  # loads `optimize` on first use, which saturated molecules never reach
from numpy.typing import NDArray
from rdkit import Chem, rdBase
from rdkit.Chem import Descriptors

from pseudosig_cli.array_types import FloatArray, IndexArray

# Atomic number: the valence of a neutral atom.
VALENCES = {1: 1, 5: 3, 6: 4, 7: 3, 8: 2, 9: 1, 14: 4, 15: 3, 16: 2, 17: 1, 32: 4, 33: 3, 34: 2, 35: 1, 52: 2, 53: 1}
# Atomic number: the costs of an onium cation, an anion, an electron-deficient cation and a radical.
STATE_COSTS = {6: (99, 5, 5, 7), 7: (1, 2, 99, 7), 8: (3, 1, 99, 7), 16: (2.5, 1.5, 99, 7)}
DEFAULT_STATE_COSTS = (3, 3, 99, 7)
MAX_SEARCH_NODES = 200

_FUNCTIONS = dict(Descriptors.descList)
PROPERTY_NAMES = (
    "MolLogP",
    "MolMR",
    "MolWt",
    "TPSA",
    "NumHDonors",
    "NumHAcceptors",
    "NumRotatableBonds",
    "NumAromaticRings",
    "FractionCSP3",
)
# Functional-group counts and binned surface areas. RDKit's other descriptors did not lower the error.
GROUP_NAMES = tuple(sorted(name for name in _FUNCTIONS if name.startswith("fr_")))
SURFACE_NAMES = tuple(sorted(name for name in _FUNCTIONS if "VSA" in name))
DESCRIPTOR_NAMES = PROPERTY_NAMES + GROUP_NAMES + SURFACE_NAMES
# Together they contain every functional group of GROUP_NAMES.
PROBE_SMILES = (
    "OC(=O)C(O)c1cc(N)c(C(=O)O)c(C)c1S",
    "O=CC=CCCCCC(=O)NC(=O)OCC1CO1",
    "CN(C)CCN1CCN(CCO)CC1.C1COCCN1.CN1CCCCC1.C[N+](C)(C)C.CC(C)(C)N1CCCC1CO",
    "N#Cc1ccc(N=Nc2ccc(O)cc2)cc1.c1ccccc1[N+](=O)[O-].CN=[N+]=[N-].CN=O.Cc1ccccc1.c1ccccc1[N+]#N.[CH2-][N+]#N",
    "c1cc[nH]c1.c1ccoc1.c1ccsc1.c1cscn1.c1cocn1.c1c[nH]cn1.c1nnn[nH]1.c1ccc2ncccc2c1.C1=CNC=CC1",
    "O=C1CC(=O)NC(=O)N1.O=C1CCN1.O=C1CCCO1.O=C1CN=C(c2ccccc2)c2cc(Cl)ccc2N1.CC(=O)OC.CC(N)=O",
    "CC(=N)N.NC(=N)NC.CNN.CC=NN.CC=NO.CN(C)O.CN=C=O.CN=C=S.CSC#N.CC(C)=S.CC(C)=NC",
    "CS(N)(=O)=O.CS(C)(=O)=O.CSC.CP(=O)(O)O.COP(=O)(OC)OC.C#CCC(C)=O.FC(Cl)(Br)I.CB(O)O.C[Si](C)(C)C.C[Se]C",
)


def compute_descriptors(molecule: Chem.Mol | None) -> FloatArray:
    """Return the values of DESCRIPTOR_NAMES; NaN without a `molecule`."""
    return np.array([_FUNCTIONS[name](molecule) if molecule else np.nan for name in DESCRIPTOR_NAMES])


def describe_bond_graph(
    numbers: NDArray[np.uint8], bonds: IndexArray, charge: int, priorities: FloatArray
) -> FloatArray:
    """Return the descriptors of the molecule that `build_molecule` gives."""
    molecule = build_molecule(numbers, bonds, charge, priorities)
    with rdBase.BlockLogs():
        return compute_descriptors(molecule and Chem.RemoveHs(molecule))


@cache
def compute_probe_descriptors() -> FloatArray:
    """Return values [PROBE_SMILES, descriptors] that reveal a change in RDKit's definitions."""
    return np.array([compute_descriptors(Chem.MolFromSmiles(smiles)) for smiles in PROBE_SMILES])


def build_molecule(
    numbers: NDArray[np.uint8], bonds: IndexArray, charge: int, priorities: FloatArray
) -> Chem.Mol | None:
    """Return the Lewis structure of `bonds` [bonds, 2] with the fewest charges and radicals; None if there is none.

    `priorities` [atoms] in [0, 1) choose among equally good structures, so that the atom order does not.
    RDKit's DetermineBondOrders depends on that order, and fails on many nitro compounds.
    """
    if not VALENCES.keys() >= set(numbers.tolist()):
        return None
    # The bridgeheads of a bicyclo[1.1.1]pentane are within bonding distance, but are not bonded.
    is_overcoordinated = (numbers == 6) & (np.bincount(bonds.ravel(), minlength=len(numbers)) > 4)
    bonds = bonds[~is_overcoordinated[bonds].all(1)]
    degrees = np.bincount(bonds.ravel(), minlength=len(numbers))
    free_valences = np.array([VALENCES[number] for number in numbers.tolist()]) - degrees
    is_terminal = np.isin(numbers, (8, 16)) & (degrees == 1)
    is_heavy = numbers > 14
    # Heavy atoms expand their valence for double bonds to terminal O and S, as in sulfones and phosphates.
    terminal_counts = np.bincount(bonds[is_terminal[bonds[:, ::-1]]], minlength=len(numbers))
    free_valences += 2 * is_heavy * np.clip((terminal_counts - free_valences) // 2, 0, terminal_counts)
    excess_counts = (-free_valences).clip(0)  # heavy atoms take further bonds in pairs, as in SF6
    charges = np.where(is_heavy, excess_counts % 2, excess_counts) * np.where(
        np.isin(numbers, (5, 14)) | (degrees > 4), -1, 1
    )
    free_valences = free_valences.clip(0)
    atoms = np.flatnonzero((free_valences > 0) | (np.isin(numbers, (7, 8, 16, 34)) & (charges == 0)))
    candidates = np.flatnonzero(np.isin(bonds, atoms).all(1) & free_valences[bonds].any(1))
    orders = np.ones(len(bonds), int)
    radicals = np.zeros(len(numbers), int)
    if free_valences.any():
        # Variables: the extra order of each candidate bond, then the four states of each atom.
        incidence = (bonds[candidates] == atoms[:, None, None]).any(2)
        valence_rows = np.hstack([incidence, np.kron([-1, 1, 1, 1], np.eye(len(atoms)))])
        charge_row = np.r_[np.zeros(len(candidates)), np.repeat([1, -1, 1, 0], len(atoms))]
        totals = np.r_[free_valences[atoms], charge - charges.sum()]
        state_costs = np.array([STATE_COSTS.get(number, DEFAULT_STATE_COSTS) for number in numbers[atoms].tolist()])
        costs = np.r_[0.01 * priorities[bonds[candidates]].prod(1), (state_costs.T + 0.1 * priorities[atoms]).ravel()]
        problem = {
            "bounds": (0, np.r_[np.full(len(candidates), 2), np.repeat([1, 1, 1, 2], len(atoms))]),
            "constraints": (np.vstack([valence_rows, charge_row]), totals, totals),
            "options": {"node_limit": MAX_SEARCH_NODES, "mip_rel_gap": 0},
        }
        solution = scipy.optimize.milp(costs, **problem)  # the linear relaxation is faster, and usually integral
        if solution.success and not np.allclose(solution.x, solution.x.round()):
            solution = scipy.optimize.milp(costs, integrality=1, **problem)
        if not solution.success:
            return None
        extra_orders, states = np.split(solution.x.round().astype(int), [len(candidates)])
        onium, anion, cation, radicals[atoms] = states.reshape(4, -1)
        orders[candidates] += extra_orders
        charges[atoms] += onium - anion + cation
    molecule = Chem.RWMol()
    for number, formal_charge, radical_count in zip(numbers.tolist(), charges.tolist(), radicals.tolist(), strict=True):
        atom = Chem.Atom(number)
        atom.SetFormalCharge(formal_charge)
        atom.SetNumRadicalElectrons(radical_count)
        atom.SetNoImplicit(True)
        molecule.AddAtom(atom)
    for (first, second), order in zip(bonds.tolist(), orders.tolist(), strict=True):
        molecule.AddBond(first, second, Chem.BondType.values[order])
    with rdBase.BlockLogs():
        is_valid = charges.sum() == charge and not Chem.SanitizeMol(molecule, catchErrors=True)
        return molecule.GetMol() if is_valid else None
