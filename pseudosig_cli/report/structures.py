"""A molecule's structural formula, inferred from its 3D geometry, charge and spin."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from rdkit import Chem, rdBase
from rdkit.Chem import Descriptors, rdDepictor, rdDetermineBonds
from rdkit.Chem.Draw import rdMolDraw2D

from pseudosig_cli.data.chemistry import BOND_RADIUS_FACTOR
from pseudosig_cli.data.molecules import MoleculeSet
from pseudosig_cli.inference.descriptors import build_molecule

WIDTH = 220
HEIGHT = 150
MAX_ATOM_COUNT = 300  # a larger molecule is illegible at this size
# Of the summed covalent radii, in the order tried. RDKit's own 1.3 bonds atoms across four-membered rings.
RADIUS_FACTORS = (BOND_RADIUS_FACTOR, 1.3, 1.1)


@dataclass(frozen=True)
class Drawing:
    svg: str | None
    warning: str = ""


def draw_structure(molecules: MoleculeSet, index: int, atom_index: int | None = None) -> Drawing:
    """Highlight the atom at `atom_index`, which is drawn even if it is a hydrogen atom."""
    if molecules.sizes[index] > MAX_ATOM_COUNT:
        return Drawing(None, "too large to draw")
    with rdBase.BlockLogs(), suppress(ValueError, RuntimeError):
        if structure := infer_lewis_structure(molecules, index):
            return Drawing(_render_svg(structure, atom_index))
        return Drawing(
            _render_svg(_infer_connectivity(molecules, index, BOND_RADIUS_FACTOR), atom_index),
            "bond orders unknown: connections only",
        )
    return Drawing(None, "could not be drawn")


def infer_lewis_structure(molecules: MoleculeSet, index: int) -> Chem.Mol | None:
    """Return None unless there are bond orders that give the molecule's charge and multiplicity."""
    numbers = molecules.numbers[molecules.get_atom_slice(index)]
    for radius_factor in RADIUS_FACTORS:
        skeleton = _infer_connectivity(molecules, index, radius_factor)
        bonds = np.argwhere(np.triu(Chem.GetAdjacencyMatrix(skeleton)))
        structure = build_molecule(numbers, bonds, int(molecules.charge[index]), np.zeros(len(numbers)))
        if structure and Descriptors.NumRadicalElectrons(structure) == molecules.multiplicity[index] - 1:
            structure.AddConformer(skeleton.GetConformer())
            Chem.AssignStereochemistryFrom3D(structure)
            return structure
    return None


def _infer_connectivity(molecules: MoleculeSet, index: int, radius_factor: float) -> Chem.Mol:
    atoms = molecules.get_atom_slice(index)
    molecule = Chem.RWMol()
    for number in molecules.numbers[atoms]:
        molecule.AddAtom(Chem.Atom(int(number)))
    conformer = Chem.Conformer(molecule.GetNumAtoms())
    conformer.SetPositions(molecules.positions[atoms])
    molecule.AddConformer(conformer)
    rdDetermineBonds.DetermineConnectivity(molecule, covFactor=radius_factor, useVdw=True)
    molecule.UpdatePropertyCache(strict=False)
    return molecule.GetMol()


def _render_svg(molecule: Chem.Mol, atom_index: int | None) -> str:
    if atom_index is not None:
        molecule.GetAtomWithIdx(atom_index).SetIsotope(1)  # RemoveHs keeps isotopes
    skeleton = Chem.RemoveHs(molecule, updateExplicitCount=True, sanitize=False)
    highlighted = [atom.GetIdx() for atom in skeleton.GetAtoms() if atom.GetIsotope()]
    for index in highlighted:
        skeleton.GetAtomWithIdx(index).SetIsotope(0)
    skeleton.UpdatePropertyCache(strict=False)
    rdDepictor.Compute2DCoords(skeleton)
    drawer = rdMolDraw2D.MolDraw2DSVG(WIDTH, HEIGHT)
    options: Any = drawer.drawOptions()  # RDKit's stubs mistype its fields
    options.bondLineWidth = 1.5
    options.fixedBondLength = 32
    options.padding = 0.08
    options.updateAtomPalette(dict.fromkeys((9, 15, 16, 17), (0.0, 0.45, 0.35)))  # the defaults have low contrast
    drawer.DrawMolecule(skeleton, highlightAtoms=highlighted)
    drawer.FinishDrawing()
    return drawer.GetDrawingText()
