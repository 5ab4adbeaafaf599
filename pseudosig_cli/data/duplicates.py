"""Repeated molecules whose labels disagree, and the input column that may explain it."""

import numpy as np

from pseudosig_cli.array_types import IndexArray
from pseudosig_cli.data.graph_hash import HashArray
from pseudosig_cli.data.io.unit_parsing import convert_unit, split_title
from pseudosig_cli.data.molecules import MoleculeSet

MIN_RELATIVE_DIFFERENCE = 1e-3  # of the labels' standard deviation


def describe_conflicts(molecules: MoleculeSet, graph_hashes: HashArray, target: str) -> str:
    """Return a message about identical structures with different labels, or an empty string if there are none."""
    labels = molecules.labels[target].values
    groups = _group_structures(molecules, graph_hashes)
    first_rows = np.unique(groups, return_index=True)[1][groups]
    rows = np.flatnonzero(np.abs(labels - labels[first_rows]) > MIN_RELATIVE_DIFFERENCE * labels.std())
    if not len(rows):
        return ""
    columns = {split_title(title)[0]: cells for title, cells in molecules.columns.items()}
    columns |= {name: label.values.astype(str) for name, label in molecules.labels.items()}
    # A condition repeats its values across molecules; an id or another measurement does not.
    differing_fractions = {
        name: (cells[rows] != cells[first_rows[rows]]).mean()
        for name, cells in columns.items()
        if name.casefold() != target.casefold() and len(set(cells)) <= max(2, len(cells) / 2)
    }
    label = molecules.labels[target]
    examples = " and ".join(
        f"{molecules.ids[row]} ({convert_unit(labels[row], label.unit, label.source_unit):.6g})"
        for row in (first_rows[rows[0]], rows[0])
    )
    text = (
        f"{len(np.unique(groups[rows])):,} molecule(s) are repeated with different values of {target}, such as "
        f"{examples}, and the model learns their mean."
    )
    name = max(differing_fractions, key=differing_fractions.__getitem__, default="")
    if name and differing_fractions[name] > 0.5:
        return f"{text} They differ in the column {name!r}: to learn its effect, pass --condition {name!r}."
    return text


def _group_structures(molecules: MoleculeSet, graph_hashes: HashArray) -> IndexArray:
    """Number the distinct structures. The second moment distinguishes stereoisomers and conformers of one graph."""
    starts = molecules.offsets[:-1]
    sums = np.add.reduceat(molecules.positions, starts)
    moments = np.add.reduceat((molecules.positions**2).sum(1), starts) - (sums**2).sum(1) / molecules.sizes
    keys = graph_hashes.astype(np.int64), molecules.charge, molecules.multiplicity, np.rint(moments * 1e3).astype(int)
    return np.unique(np.column_stack(keys), axis=0, return_inverse=True)[1]
