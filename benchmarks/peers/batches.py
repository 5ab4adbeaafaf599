"""The peers' batches, with their geometry computed before timing starts."""

from collections import defaultdict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from benchmarks.workloads import CUTOFF, TARGET
from pseudosig_cli.data.molecules import MoleculeSet

Batch = dict[str, Tensor]


def build_batches(molecules: MoleculeSet, batch_size: int, triplets: bool, device: str) -> list[Batch]:
    labels = molecules.labels[TARGET].values
    standardized = (labels - labels.mean()) / labels.std()
    batches = []
    for indices in np.split(np.arange(len(molecules)), range(batch_size, len(molecules), batch_size)):
        arrays = _collate(molecules.take(indices), triplets) | {"labels": standardized[indices]}
        batches.append({name: _to_tensor(array, device) for name, array in arrays.items()})
    return batches


def _collate(molecules: MoleculeSet, triplets: bool) -> dict[str, NDArray]:
    """Edges are sorted by target and triplets by the edge j → i, which is the order that scatters fastest."""
    parts = defaultdict(list)
    edge_offset = 0
    for start, end in zip(molecules.offsets[:-1], molecules.offsets[1:], strict=True):
        positions = molecules.positions[start:end]
        adjacency = (np.linalg.norm(positions[:, None] - positions, axis=2) < CUTOFF) & ~np.eye(end - start, dtype=bool)
        target, source = adjacency.nonzero()
        parts["target"].append(start + target)
        parts["source"].append(start + source)
        if triplets:
            ji, kj = ((source[:, None] == target) & (target[:, None] != source)).nonzero()
            parts["ji"].append(edge_offset + ji)
            parts["kj"].append(edge_offset + kj)
        edge_offset += len(target)

    arrays = {name: np.concatenate(part) for name, part in parts.items()}
    vectors = molecules.positions[arrays["source"]] - molecules.positions[arrays["target"]]
    distances = np.linalg.norm(vectors, axis=1)
    if triplets:
        directions = vectors / distances[:, None]
        cosines = np.einsum("tx,tx->t", directions[arrays["ji"]], directions[arrays["kj"]])
        arrays["angles"] = np.arccos(cosines.clip(-1, 1))  # PyG's: π minus the bond angle
    arrays["edge_index"] = np.stack([arrays.pop("source"), arrays.pop("target")])
    atoms = {"numbers": molecules.numbers, "molecule": molecules.molecule_indices}
    return arrays | atoms | {"vectors": vectors, "distances": distances}


def _to_tensor(array: NDArray, device: str) -> Tensor:
    return torch.tensor(array, dtype=torch.float32 if array.dtype.kind == "f" else torch.int64, device=device)


def sum_over_atoms(values: Tensor, batch: Batch) -> Tensor:
    """[atoms, 1] → [molecules], without a device synchronization for the molecule count."""
    return torch.zeros_like(batch["labels"]).index_add(0, batch["molecule"], values[:, 0])
