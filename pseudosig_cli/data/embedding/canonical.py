"""The canonical form of a bond graph, which makes a geometry independent of the input's atom order."""

from typing import Any, NamedTuple

from rdkit import Chem

from pseudosig_cli.array_types import FloatArray
from pseudosig_cli.data.io.records import InvalidRecord

TETRAHEDRAL_TAGS = (Chem.ChiralType.CHI_TETRAHEDRAL_CW, Chem.ChiralType.CHI_TETRAHEDRAL_CCW)


class CanonicalForm(NamedTuple):
    smiles: str
    atom_indices: list[int]  # for each atom of `Chem.AddHs(graph)`, its index in `parse_canonical_smiles(smiles)`
    is_mirrored: bool  # `smiles` is the enantiomer: both share one geometry

    def restore_positions(self, positions: FloatArray) -> FloatArray:
        """Convert `positions` [atoms, 3] of the canonical form to the input's atom order and handedness."""
        return positions[self.atom_indices] * (-1 if self.is_mirrored else 1)


def parse_canonical_smiles(smiles: str) -> Any:
    if (molecule := Chem.MolFromSmiles(smiles)) is None:
        raise InvalidRecord(f"RDKit rejects its canonical SMILES '{smiles[:80]}'. Supply a 3D geometry")
    return Chem.AddHs(molecule)


def canonicalize_graph(graph: Any) -> CanonicalForm:
    """Isotopes and atom map numbers are dropped, since a geometry does not depend on them."""
    molecule = Chem.AddHs(graph)
    molecule.RemoveAllConformers()
    for atom in molecule.GetAtoms():
        atom.SetIsotope(0)
        atom.SetAtomMapNum(0)
        atom.SetIntProp("input_index", atom.GetIdx())
    skeleton = Chem.RemoveHs(molecule)
    Chem.SetDoubleBondNeighborDirections(skeleton)
    Chem.AssignStereochemistry(skeleton, cleanIt=True, force=True)
    candidates = [skeleton]
    tags = {atom.GetChiralTag() for atom in skeleton.GetAtoms()} - {Chem.ChiralType.CHI_UNSPECIFIED}
    if tags and tags.issubset(TETRAHEDRAL_TAGS):
        candidates.append(Chem.Mol(skeleton))
        for atom in candidates[1].GetAtoms():
            atom.InvertChirality()
        Chem.AssignStereochemistry(candidates[1], cleanIt=True, force=True)
    smiles, mirror_index = min((Chem.MolToSmiles(candidate), index) for index, candidate in enumerate(candidates))

    output_order = candidates[mirror_index].GetPropsAsDict(True, True)["_smilesAtomOutputOrder"]
    order = [skeleton.GetAtomWithIdx(index).GetIntProp("input_index") for index in output_order]
    skeleton_indices = set(order)
    for index in list(order):  # AddHs appends hydrogens in the order of the atoms that carry them
        neighbors = molecule.GetAtomWithIdx(index).GetNeighbors()
        order += sorted(atom.GetIdx() for atom in neighbors if atom.GetIdx() not in skeleton_indices)
    return CanonicalForm(smiles, sorted(range(len(order)), key=order.__getitem__), bool(mirror_index))


def assign_stereochemistry(graph: Any) -> None:
    """Sanitize `graph`, and set the stereochemistry that its coordinates and wedges define."""
    Chem.SanitizeMol(graph)
    if not graph.GetNumConformers():
        return
    if graph.GetConformer().Is3D():
        Chem.AssignStereochemistryFrom3D(graph)
    else:
        Chem.AssignChiralTypesFromBondDirs(graph)
        Chem.DetectBondStereochemistry(graph)
        Chem.AssignStereochemistry(graph, cleanIt=True, force=True)
