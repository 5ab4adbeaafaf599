"""Proxy labels for every rank: rank 0 computes them on all cores and broadcasts the result."""

import math

from pseudosig_cli import runtime
from pseudosig_cli.array_types import BoolArray, IndexArray
from pseudosig_cli.data.molecules import MoleculeSet
from pseudosig_cli.proxy.labels import ProxyLabels, compute_xtb_labels, get_user_proxy_labels


def compute_proxy_labels(
    proxy: str,
    molecules: MoleculeSet,
    indices: IndexArray,
    auxiliary_mask: BoolArray,
    solvation_mask: BoolArray,
    min_count: int = 0,
    deadline: float = math.inf,
) -> tuple[ProxyLabels, int]:
    """Return the labels that the setting `proxy` names, and how many of `indices` were attempted by `deadline`."""
    if proxy != "xtb":
        return get_user_proxy_labels(molecules, proxy), len(indices)
    local_indices = indices if runtime.is_rank_zero() else indices[:0]
    labels, attempted_count = compute_xtb_labels(
        molecules,
        local_indices,
        auxiliary_mask=auxiliary_mask,
        solvation_mask=solvation_mask,
        min_count=min_count,
        deadline=deadline,
    )
    for array in vars(labels).values():
        runtime.broadcast_array(array)
    return labels, runtime.broadcast_json(attempted_count)
