"""Running several models over the same batches, so that each neighbor list is built once."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pseudosig_cli import runtime
from pseudosig_cli.array_types import FloatArray, IndexArray
from pseudosig_cli.backbone import Graph
from pseudosig_cli.backbone.batches import MoleculeStore
from pseudosig_cli.data.rows import count_rows, get_row_indices
from pseudosig_cli.nn.distributions import PointEstimate
from pseudosig_cli.nn.heads import AtomHead
from pseudosig_cli.nn.model import PropertyModel
from pseudosig_cli.nn.readout import pool_atom_features

BATCH_SIZE_FACTORS = {"cpu": 1, "cuda": 8}


@dataclass(frozen=True)
class InferenceOutput:
    """One model's results for one target, in float64. The arrays have no columns unless features were requested.

    An atom head gives a row for each atom, and of the features only `head_inputs`.
    """

    distribution: PointEstimate  # of the standardized label
    head_inputs: FloatArray  # [rows, in_features]
    channels: FloatArray  # [molecules, channels]
    features: FloatArray  # [molecules, width], pooled as the head pools them
    pooled_features: FloatArray  # the readout's hidden features, as `pool_atom_features` returns them
    pooled_layer_features: FloatArray  # likewise, the backbone's

    @property
    def mean(self) -> FloatArray:
        return self.distribution.mean.numpy()


@torch.no_grad()
def run_models(
    models: Sequence[PropertyModel],
    store: MoleculeStore,
    indices: IndexArray,
    feature_models: Collection[PropertyModel] = (),
    pooling_models: Collection[PropertyModel] = (),
    target_index: int = 0,
) -> dict[PropertyModel, InferenceOutput]:
    """Return the output of each model, with features for `feature_models`, and pooled ones for `pooling_models`.

    Under torchrun each rank computes a slice of `indices`, and every rank gets the whole result.
    """
    batches: dict[PropertyModel, list[list[Tensor]]] = {model.eval(): [] for model in models}
    is_sharded = len(indices) >= runtime.get_world_size() > 1
    local_indices = indices[runtime.get_rank_slice()] if is_sharded else indices
    edge_count = models[0].encoder.backbone.batch_edges * BATCH_SIZE_FACTORS[store.device.type]
    for batch in store.iterate_batches(local_indices, edge_count):
        for model, results in batches.items():
            results.append(
                _run_batch(model, batch.graph, target_index, model in feature_models, model in pooling_models)
            )
    outputs = {}
    for model, results in batches.items():
        head = model.heads[target_index]
        columns = [torch.cat(parts).cpu().double() for parts in zip(*results, strict=True)]
        if is_sharded:
            atom_counts = store.atom_counts[indices]
            local_rows = get_row_indices(atom_counts, head.scope, np.arange(len(indices))[runtime.get_rank_slice()])
            row_count = int(count_rows(atom_counts, head.scope).sum())
            columns = [_gather_rows(column, local_rows, row_count) for column in columns]
        raw, *extras = columns
        arrays = [extra.numpy() for extra in extras] + [np.empty((len(raw), 0))] * (5 - len(extras))
        outputs[model] = InferenceOutput(head.distribution_type.from_outputs(raw), *arrays)
    return outputs


def run_model(
    model: PropertyModel, store: MoleculeStore, indices: IndexArray, *, with_features: bool = False
) -> InferenceOutput:
    return run_models([model], store, indices, [model] if with_features else [])[model]


def _run_batch(
    model: PropertyModel, graph: Graph, target_index: int, with_features: bool, with_pooling: bool
) -> list[Tensor]:
    """Return the head's outputs, then the requested arrays in the order of InferenceOutput."""
    output = model(graph)
    head = model.heads[target_index]
    columns = [output.head_outputs[target_index]]
    if with_features or with_pooling:
        columns.append(output.head_inputs[target_index])
    if isinstance(head, AtomHead):
        return [column[: int(graph.offsets[-2])] for column in columns]  # without the padding
    if with_features or with_pooling:
        columns += [output.readout.channels[:-1], head.pool_features(graph, output.readout)]
    if with_pooling:
        atom_features = output.readout.hidden, model.encoder.backbone.compute_layer_features(graph)
        columns += [pool_atom_features(graph, output.readout, features) for features in atom_features]
    return columns


def _gather_rows(values: Tensor, local_rows: IndexArray, row_count: int) -> Tensor:
    rows = values.new_zeros(row_count, values.shape[1])
    rows[local_rows] = values
    return runtime.all_reduce_sum(rows)
