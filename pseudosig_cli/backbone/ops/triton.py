"""Launchers of the Triton kernels. Grids depend only on shapes, so a CUDA graph can capture the launches."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from triton import cdiv, next_power_of_2

from pseudosig_cli.backbone.graph import Graph
from pseudosig_cli.backbone.ops import triton_angular, triton_pairs, triton_tables


class TileSize(NamedTuple):
    edge_count: int
    feature_count: int
    warp_count: int


# No kernel spills registers when compiled for an H100. The sizes have not been tuned on one.
PAIR_TILE = TileSize(8, 64, 2)
TABLE_TILE = TileSize(64, 32, 4)
ANGULAR_TILE = TileSize(16, 64, 4)
MIN_DOT_SIZE = 16  # the minimum matrix dimension of `tl.dot`
WEIGHT_GRADIENT_COPIES = 64

_knot_orders = WeakIdKeyDictionary()  # edges sorted by knot, cached per graph for all layers


def convolve(graph: Graph, features: Tensor, table: Tensor) -> Tensor:
    out = torch.empty_like(features)
    _launch_pair_kernel(triton_pairs.convolve, graph, features, table, out)
    return out


def convolve_backward(graph: Graph, features: Tensor, table: Tensor, grad_output: Tensor) -> tuple[Tensor, ...]:
    grad_table = torch.zeros_like(table)
    _launch_table_kernel(triton_tables.convolve, graph, features, grad_output, grad_table)
    return convolve(graph, grad_output, table), grad_table  # the op is its own transpose


def vector_convolve(graph: Graph, gates: Tensor, vectors: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    outputs = gates.new_empty(len(gates), gates.shape[2]), torch.empty_like(vectors)
    _launch_pair_kernel(triton_pairs.vector_convolve, graph, graph.directions, gates, vectors, table, *outputs)
    return outputs


def vector_convolve_backward(
    graph: Graph, gates: Tensor, vectors: Tensor, table: Tensor, *grad_outputs: Tensor
) -> tuple[Tensor, ...]:
    grad_gates = torch.empty_like(gates)
    grad_vectors = torch.empty_like(vectors)
    grad_table = torch.zeros_like(table)
    inputs = graph.directions, gates, vectors
    _launch_pair_kernel(
        triton_pairs.vector_convolve_backward, graph, *inputs, table, *grad_outputs, grad_gates, grad_vectors
    )
    _launch_table_kernel(triton_tables.vector_convolve, graph, *inputs, *grad_outputs, grad_table)
    return grad_gates, grad_vectors, grad_table


def angular_convolve(graph: Graph, messages: Tensor, radial: Tensor, weight: Tensor) -> Tensor:
    out = torch.zeros_like(messages)  # the kernels skip padding edges
    _launch_angular_kernel(triton_angular.convolve, graph, messages, radial, weight, out)
    return out


def angular_convolve_backward(
    graph: Graph, messages: Tensor, radial: Tensor, weight: Tensor, grad_output: Tensor
) -> tuple[Tensor | None, ...]:
    outputs = torch.zeros_like(messages), weight.new_zeros(WEIGHT_GRADIENT_COPIES, *weight.shape)
    constants = {"COPIES": WEIGHT_GRADIENT_COPIES, "PADDED_ROOTS": max(MIN_DOT_SIZE, next_power_of_2(radial.shape[2]))}
    _launch_angular_kernel(
        triton_angular.convolve_backward, graph, messages, radial, weight, grad_output, *outputs, **constants
    )
    return outputs[0], None, outputs[1].sum(0)


def _launch_pair_kernel(kernel: Any, graph: Graph, *tensors: Tensor) -> None:
    edge_arrays = graph.edge_offsets, graph.edge_index, *graph.stencil, graph.edge_count
    _launch(kernel, len(graph.numbers), PAIR_TILE, *edge_arrays, *tensors)


def _launch_table_kernel(kernel: Any, graph: Graph, *tensors: Tensor) -> None:
    if graph not in _knot_orders:
        _knot_orders[graph] = graph.stencil[0].short().argsort(stable=True)  # a radix sort is faster on short keys
    edge_arrays = _knot_orders[graph], graph.edge_offsets[-1:], graph.edge_index, *graph.stencil, graph.edge_count
    _launch(kernel, cdiv(graph.edge_count, TABLE_TILE.edge_count), TABLE_TILE, *edge_arrays, *tensors)


def _launch_angular_kernel(
    kernel: Any, graph: Graph, messages: Tensor, radial: Tensor, *tensors: Tensor, **constants: int
) -> None:
    arguments = graph.edge_offsets, graph.reverse, graph.directions, messages, radial, *tensors
    constants |= {"DEGREES": radial.shape[1], "ROOTS": radial.shape[2]}
    _launch(kernel, len(graph.numbers), ANGULAR_TILE, *arguments, **constants)


def _launch(kernel: Any, program_count: int, tile: TileSize, *arguments: Any, **constants: int) -> None:
    """Launch `program_count` programs per feature block. The last argument is an output of shape [..., features]."""
    out = arguments[-1]
    constants |= {"WIDTH": out.shape[-1], "BLOCK_FEATURES": tile.feature_count, "BLOCK_EDGES": tile.edge_count}
    grid = program_count, cdiv(out.shape[-1], tile.feature_count)
    with torch.cuda.device_of(out):
        kernel[grid](*arguments, **constants, num_warps=tile.warp_count, enable_fp_fusion=True)
