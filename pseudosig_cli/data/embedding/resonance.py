"""One resonance form for each molecule, because a force field gives each form another geometry.

The form minimizes a cost that does not depend on how the input was written. RDKit's enumeration of forms does.
"""

from typing import Any

import numpy as np
import scipy  # loads its submodules on first use, which most molecules never reach
from rdkit import Chem

from pseudosig_cli.array_types import FloatArray, IndexArray
from pseudosig_cli.data.io.readers.bond_graphs import RADICAL_QUERY

CONJUGABLE = "[$([#6,#7,#8;!X4]),#15,#16,#33,#34]"
MOVABLE_CHARGE = Chem.MolFromSmarts(f"[$({CONJUGABLE});!+0;!$([N+](=O)[O-]);!$([O-][N+]=O)]")
# The costs of a positive charge, a negative charge and an unpaired electron. The last pattern that matches applies.
ATOM_COSTS = {
    "*": (1.5, 1.2, 1.05),
    "[#6]": (2, 2, 1),
    "[#6X2]": (2.05, 2.05, 1.02),
    "[#7]": (1, 1.2, 1.05),
    "[#8]": (1.5, 1, 1.05),
    "[$([#7X1]~[#7])]": (1, 0.7, 1.05),  # azides and diazo compounds
    "[$([#7](~[OX1])~[OX1])]": (0, 1.2, 1.05),  # nitro groups
}
# The costs of a double bond.
BOND_COSTS = {
    "[R]!@*": 0.1,  # quinoid forms
    "[#15,#16,#33,#34;X3,X4]~[!$([OX1])]": 0.3,  # S=N in a sulfonamide anion
    "[#7X3;!$(*(~[OX1])~[OX1])]~[OX1]": 2.5,  # N=O in an N-oxide
}
TIE_BREAK_COST = 1e-3


def select_resonance_form(graph: Any) -> Any:
    """Return the sanitized `graph` with its charges and unpaired electrons on the preferred atoms.

    Atoms keep their order and hydrogens, and double bonds with a stated configuration stay double bonds.
    """
    centers = [index for (index,) in graph.GetSubstructMatches(MOVABLE_CHARGE)]
    centers += [atom.GetIdx() for atom in graph.GetAtomsMatchingQuery(RADICAL_QUERY)]
    if not centers:
        return graph
    form = Chem.Mol(graph)
    Chem.Kekulize(form, clearAromaticFlags=True)
    for atom in form.GetAtoms():
        atom.SetNumExplicitHs(atom.GetTotalNumHs())
        atom.SetNoImplicit(True)
    is_conjugable = np.isin(np.arange(form.GetNumAtoms()), _find_matches(form, CONJUGABLE))
    adjacency = Chem.GetAdjacencyMatrix(form) * np.outer(is_conjugable, is_conjugable)
    systems = scipy.sparse.csgraph.connected_components(adjacency)[1]
    atom_costs, bond_costs = _compute_costs(form)
    for system in set(systems[centers]):
        if len(indices := np.flatnonzero(systems == system)) > 1:
            _minimize_cost(form, indices, atom_costs[indices], bond_costs)
    Chem.SanitizeMol(form)
    Chem.SetDoubleBondNeighborDirections(form)
    return form


def _find_matches(molecule: Any, smarts: str) -> IndexArray:
    matches = molecule.GetSubstructMatches(Chem.MolFromSmarts(smarts), maxMatches=10**4)
    return np.array(matches, dtype=np.int64)


def _compute_costs(molecule: Any) -> tuple[FloatArray, FloatArray]:
    """Return the costs of atom states [atoms, 3] and of double bonds [atoms, atoms]. Canonical ranks break ties."""
    skeleton = Chem.AddHs(molecule)
    for atom in skeleton.GetAtoms():
        atom.SetFormalCharge(0)
        atom.SetNumRadicalElectrons(0)
    for bond in skeleton.GetBonds():
        bond.SetBondType(Chem.BondType.SINGLE)
        bond.SetStereo(Chem.BondStereo.STEREONONE)
    ranks = list(Chem.CanonicalRankAtoms(skeleton, includeIsotopes=False, includeAtomMaps=False))
    priorities = np.random.RandomState(0).random(len(ranks))[ranks[: molecule.GetNumAtoms()]]
    atom_costs = np.zeros((len(priorities), 3))
    for smarts, costs in ATOM_COSTS.items():
        atom_costs[_find_matches(molecule, smarts)] = costs
    bond_costs = 0.1 * TIE_BREAK_COST * np.outer(priorities, priorities)
    for smarts, cost in BOND_COSTS.items():
        first, second = _find_matches(molecule, smarts).reshape(-1, 2).T
        bond_costs[first, second] = bond_costs[second, first] = bond_costs[first, second] + cost
    return atom_costs + TIE_BREAK_COST * priorities[:, None], bond_costs


def _minimize_cost(molecule: Any, indices: IndexArray, atom_costs: FloatArray, bond_costs: FloatArray) -> None:
    """Rewrite the conjugated system at the atoms `indices`, keeping its charge and its count of unpaired electrons."""
    atoms = [molecule.GetAtomWithIdx(index) for index in indices.tolist()]
    ends = np.array([(bond.GetBeginAtomIdx(), bond.GetEndAtomIdx()) for bond in molecule.GetBonds()])
    bond_indices = np.flatnonzero(np.isin(ends, indices).all(1))
    bonds = [molecule.GetBondWithIdx(index) for index in bond_indices.tolist()]
    ends = ends[bond_indices]
    getters = "GetAtomicNum", "GetTotalDegree", "GetFormalCharge", "GetNumRadicalElectrons"
    numbers, degrees, charges, radical_counts = np.array(
        [[getattr(atom, name)() for atom in atoms] for name in getters]
    )
    # Variables: the π bonds of each bond, then each atom's positive charge, negative charge and unpaired electrons.
    pi_counts = np.array([int(bond.GetBondTypeAsDouble()) - 1 for bond in bonds])
    written = np.r_[pi_counts, charges.clip(0), (-charges).clip(0), radical_counts]
    is_hypervalent = (numbers > 10) & (degrees > 2)
    # A positive charge adds a bond to N, O or S, and removes one from C or a hypervalent atom.
    cation_signs = np.where((numbers == 6) | is_hypervalent, 1, -1)
    incidence = (ends == indices[:, None, None]).any(2)
    identity = np.eye(len(atoms))
    valence_rows = np.hstack([incidence, cation_signs * identity, identity, identity])
    total_rows = np.hstack([np.zeros((2, len(bonds))), np.repeat([[1, -1, 0], [0, 0, 1]], len(atoms), axis=1)])
    conserved_rows = np.vstack([valence_rows, total_rows])
    # A bent atom does not become linear, as it would if a lone pair or a radical in its plane joined the system.
    pi_rows = np.hstack([incidence, np.zeros((len(atoms), 3 * len(atoms)))])
    max_pi_counts = np.where(is_hypervalent | ((degrees == 1) & (numbers < 8)), 2, (pi_rows @ written).clip(1))
    is_fixed = np.zeros(len(written), bool)
    is_fixed[: len(bonds)] = [bond.GetStereo() > Chem.BondStereo.STEREOANY for bond in bonds]
    is_fixed[-len(atoms) :] = radical_counts > 1  # a carbene
    upper_bounds = np.maximum(written, np.r_[np.full(len(bonds), 2), np.ones(3 * len(atoms))])
    solution = scipy.optimize.milp(
        np.r_[bond_costs[*ends.T], atom_costs.T.ravel()],
        integrality=1,
        bounds=(written * is_fixed, np.where(is_fixed, written, upper_bounds)),
        constraints=[(conserved_rows, *[conserved_rows @ written] * 2), (pi_rows, 0, max_pi_counts)],
        options={"mip_rel_gap": 0},
    )
    if not solution.success:
        return
    new_pi_counts, states = np.split(solution.x.round().astype(int), [len(bonds)])
    for bond, pi_count, new_pi_count in zip(bonds, pi_counts, new_pi_counts.tolist(), strict=True):
        bond.SetBondDir(Chem.BondDir.NONE)  # it could imply a configuration for a new double bond
        if new_pi_count != pi_count:
            bond.SetBondType(Chem.BondType.values[new_pi_count + 1])
            bond.SetStereo(Chem.BondStereo.STEREONONE)
    for atom, (positive, negative, radical_count) in zip(atoms, states.reshape(3, -1).T.tolist(), strict=True):
        atom.SetFormalCharge(positive - negative)
        atom.SetNumRadicalElectrons(radical_count)
