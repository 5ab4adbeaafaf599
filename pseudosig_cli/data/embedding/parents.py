"""The parent molecule of a salt or a solvate."""

import functools
from typing import Any

from rdkit import Chem
from rdkit.Chem import SaltRemover
from rdkit.Chem.MolStandardize import rdMolStandardize

from pseudosig_cli.data.io.readers.bond_graphs import NONMETALS
from pseudosig_cli.data.io.records import InvalidRecord

MIN_SIZE_RATIO = 2  # of heavy atoms, for an unlisted fragment to count as a counterion or a solvent
ALKALI_METALS = frozenset({3, 11, 19, 37, 55})
ALKALINE_EARTH_METALS = frozenset({12, 20, 38, 56})
# Beyond the lists of RDKit's standardizer and salt remover.
COUNTERIONS = (
    "OC(=O)CC(O)(CC(=O)O)C(=O)O",  # citrate
    "OC(=O)CCC(=O)O",  # succinate
    "OC(=O)CC(O)C(=O)O",  # malate
    "CC(O)C(=O)O",  # lactate
    "OS(=O)(=O)c1ccccc1",  # besylate
    "OC(=O)c1cc2ccccc2c(Cc2c(O)c(C(=O)O)cc3ccccc23)c1O",  # pamoate
    "Oc1c([N+](=O)[O-])cc([N+](=O)[O-])cc1[N+](=O)[O-]",  # picrate
    "FC(F)(F)S(=O)(=O)NS(=O)(=O)C(F)(F)F",  # bistriflimide
    "c1ccccc1[B-](c1ccccc1)(c1ccccc1)c1ccccc1",  # tetraphenylborate
    "F[Sb-](F)(F)(F)(F)F",  # hexafluoroantimonate
    "CCCC[N+](CCCC)(CCCC)CCCC",  # tetrabutylammonium
    "CCN(CC)CC",  # triethylammonium
    "CNCC(O)C(O)C(O)C(O)CO",  # meglumine
    "NC(CO)(CO)CO",  # tromethamine
)
IONIC_BOND = Chem.MolFromSmarts("[Li,Na,K,Rb,Cs;D1]-[#7,#8,#16]")
ANIONIC_NITROGEN = Chem.MolFromSmarts("[#7-]")
# In pararosaniline or rhodamine 6G, removing this proton would destroy the chromophore.
QUINOID_IMINIUM = Chem.MolFromSmarts("[NX3+;!H0;!R]=[#6;R]-,:[#6]=,:[#6]")


def extract_parent(graph: Any) -> tuple[Any, list[int], str]:
    """Return the parent molecule, the indices in `graph` of its atoms, and a note if it is not `graph` itself."""
    if len(Chem.GetMolFrags(graph)) == 1 and not graph.HasSubstructMatch(IONIC_BOND):
        return graph, list(range(graph.GetNumAtoms())), ""
    graph = Chem.Mol(graph)
    for atom in graph.GetAtoms():
        atom.SetIntProp("parent_index", atom.GetIdx())
    disconnector = rdMolStandardize.MetalDisconnector()
    disconnector.SetMetalNof(IONIC_BOND)
    disconnector.SetMetalNon(IONIC_BOND)
    fragments = Chem.GetMolFrags(disconnector.Disconnect(graph), asMols=True)
    by_smiles = dict(sorted({Chem.MolToSmiles(Chem.RemoveHs(each)): each for each in reversed(fragments)}.items()))
    parent = _select_parent(list(by_smiles.values()))
    removed = {smiles: fragment for smiles, fragment in by_smiles.items() if fragment is not parent}
    _check_no_complex(parent, list(removed.values()))
    if any(map(Chem.GetFormalCharge, removed.values())) and not parent.HasSubstructMatch(QUINOID_IMINIUM):
        parent = _neutralize(parent)
    indices = [atom.GetIntProp("parent_index") for atom in parent.GetAtoms()]
    cause = f"removed {', '.join(removed)}" if removed else "kept one of its identical fragments"
    return parent, indices, f"{cause}; the molecule is {Chem.MolToSmiles(Chem.RemoveHs(parent))}"


def _select_parent(fragments: list[Any]) -> Any:
    organic = [each for each in fragments if any(atom.GetAtomicNum() == 6 for atom in each.GetAtoms())]
    unlisted = [each for each in organic if not _is_counterion_or_solvent(each)]
    candidates = sorted(unlisted or organic or fragments, key=Chem.Mol.GetNumHeavyAtoms, reverse=True)
    sizes = [each.GetNumHeavyAtoms() for each in candidates]
    if len(candidates) == 1 or (unlisted and sizes[0] >= MIN_SIZE_RATIO * sizes[1]):
        return candidates[0]
    _check_no_complex(candidates[0], fragments)
    names = " and ".join(Chem.MolToSmiles(Chem.RemoveHs(each))[:60] for each in candidates[:2])
    raise InvalidRecord(f"it is a mixture of the fragments {names}, and neither is clearly the parent. Keep one")


def _is_counterion_or_solvent(fragment: Any) -> bool:
    fragment = Chem.RemoveHs(fragment)
    fragment_remover, salt_remover, counterions = _load_fragment_lists()
    return (
        _get_neutral_smiles(fragment) in counterions
        or not fragment_remover.remove(fragment).GetNumAtoms()
        or not salt_remover.StripMol(fragment).GetNumAtoms()
    )


@functools.cache
def _load_fragment_lists() -> tuple[Any, Any, set[str]]:
    counterions = {_get_neutral_smiles(Chem.MolFromSmiles(smiles)) for smiles in COUNTERIONS}
    return rdMolStandardize.FragmentRemover("", False), SaltRemover.SaltRemover(), counterions


def _get_neutral_smiles(fragment: Any) -> str:
    return Chem.MolToSmiles(_neutralize(fragment), isomericSmiles=False)


def _neutralize(fragment: Any) -> Any:
    """Add or remove protons. A permanent charge, as of a quaternary ammonium ion, stays."""
    neutral = rdMolStandardize.Uncharger(canonicalOrder=True).uncharge(fragment)
    Chem.SanitizeMol(neutral)
    return neutral


def _check_no_complex(parent: Any, others: list[Any]) -> None:
    """Raise if one of `others` contains a metal that is more than a counterion of `parent`."""
    is_chelator = len(parent.GetSubstructMatches(ANIONIC_NITROGEN)) > 1  # a porphyrin, for example
    allowed = NONMETALS | ALKALI_METALS | (frozenset() if is_chelator else ALKALINE_EARTH_METALS)
    for fragment in others:
        for atom in fragment.GetAtoms():
            if atom.GetAtomicNum() not in allowed and _get_neutral_smiles(fragment) not in _load_fragment_lists()[2]:
                raise InvalidRecord(
                    f"it is a {atom.GetSymbol()} complex written as fragments, whose arrangement a bond graph does "
                    "not define. Supply a 3D geometry"
                )
