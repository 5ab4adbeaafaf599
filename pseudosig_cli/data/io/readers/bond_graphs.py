"""The charge and spin that an RDKit bond graph declares."""

from collections.abc import Collection
from typing import Any

from rdkit import Chem
from rdkit.Chem import rdqueries

from pseudosig_cli.data.io.electronic_state import CHARGE, MULTIPLICITY, Declaration, DeclarationKind

NONMETALS = frozenset({1, 2, 5, 6, 7, 8, 9, 10, 14, 15, 16, 17, 18, 32, 33, 34, 35, 36, 52, 53, 54})
RADICAL_ORIGIN = "the radical notation of"
RADICAL_QUERY = rdqueries.NumRadicalElectronsGreaterQueryAtom(0)


def get_graph_declarations(
    graph: Any, origin: str, singlet_atoms: Collection[int] = (), has_atom_spins: bool = False
) -> tuple[Declaration, ...]:
    """Return the declarations of the formal charges and radical electrons of `graph`.

    With `has_atom_spins`, the format defines whether each divalent atom is a triplet or, at the indices
    `singlet_atoms`, a singlet. No format defines how the spins of different atoms couple.
    """
    charge = Chem.GetFormalCharge(graph)
    kind = DeclarationKind.EXPLICIT if charge else DeclarationKind.NEUTRAL_GRAPH
    charge_declaration = Declaration(CHARGE, (charge,), origin, kind)
    # RDKit's radical electrons on a metal in SMILES are only the parity of its valence electrons.
    radicals = [
        atom
        for atom in graph.GetAtomsMatchingQuery(RADICAL_QUERY)
        if has_atom_spins or atom.GetAtomicNum() in NONMETALS
    ]
    if not radicals:
        return (charge_declaration,)
    centers = {atom.GetIdx(): atom for atom in radicals if atom.GetIdx() not in singlet_atoms}
    unpaired_count = sum(atom.GetNumRadicalElectrons() for atom in centers.values())
    multiplicities = tuple(range(unpaired_count + 1, 0, -2))
    if has_atom_spins and len(centers) == 1:
        multiplicities = multiplicities[:1]
    # Converters write adjacent radicals where they miss a multiple bond. [O][O] is the usual notation of triplet O2.
    has_adjacent_centers = any(other.GetIdx() in centers for atom in centers.values() for other in atom.GetNeighbors())
    is_ambiguous = has_adjacent_centers and graph.GetNumAtoms(onlyExplicit=False) > 2
    is_ambiguous |= not has_atom_spins and any(map(_may_be_singlet_center, centers.values()))
    kind = DeclarationKind.AMBIGUOUS if is_ambiguous else DeclarationKind.EXPLICIT
    return charge_declaration, Declaration(MULTIPLICITY, multiplicities, f"{RADICAL_ORIGIN} {origin}", kind)


def _may_be_singlet_center(atom: Any) -> bool:
    """CH2 and NH are triplets, but with a heteroatom (CCl2, SiH2, N-heterocyclic carbenes) the singlet is common."""
    has_heteroatom = atom.GetAtomicNum() > 10 or any(
        other.GetAtomicNum() not in (1, 6) for other in atom.GetNeighbors()
    )
    return bool(atom.GetNumRadicalElectrons() == 2 and atom.GetTotalDegree() and has_heteroatom)
