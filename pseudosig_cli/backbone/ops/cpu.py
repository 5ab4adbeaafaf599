"""Launchers of the CPU kernels. Threads process whole molecules, so no two write to the same row."""

import threading
from collections.abc import Callable

import numba
import numpy as np
import torch
from torch import Tensor

from pseudosig_cli.backbone.graph import Graph
from pseudosig_cli.backbone.ops import cpu_angular, cpu_pairs, cpu_update, cpu_vectors
from pseudosig_cli.backbone.ops.simd import REGISTER_WIDTH
from pseudosig_cli.backbone.ops.simd import VECTOR_WIDTH as VECTOR_WIDTH

_thread_state = threading.local()


def convolve(graph: Graph, features: Tensor, table: Tensor) -> Tensor:
    out = torch.empty_like(features)
    _launch(cpu_pairs.convolve, graph, graph.edge_index[0], *graph.stencil, features, table, out)
    return out


def convolve_backward(graph: Graph, features: Tensor, table: Tensor, grad_output: Tensor) -> tuple[Tensor, ...]:
    grad_features = torch.empty_like(features)
    grad_table = _allocate_per_thread(table)
    edge_arrays = graph.edge_index[0], *graph.stencil
    _launch(cpu_pairs.convolve_backward, graph, *edge_arrays, features, table, grad_output, grad_features, grad_table)
    return grad_features, grad_table.sum(0)


def vector_convolve(graph: Graph, gates: Tensor, vectors: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    outputs = gates.new_empty(len(gates), gates.shape[2]), torch.empty_like(vectors)
    edge_arrays = graph.edge_index[0], *graph.stencil, graph.directions
    _launch(cpu_pairs.vector_convolve, graph, *edge_arrays, gates, vectors, table, *outputs)
    return outputs


def vector_convolve_backward(
    graph: Graph, gates: Tensor, vectors: Tensor, table: Tensor, *grad_outputs: Tensor
) -> tuple[Tensor, ...]:
    tables = table.view(3 * len(table), -1, REGISTER_WIDTH).transpose(0, 1).flatten(1)
    scratch = gates.new_empty(torch.get_num_threads(), int(graph.offsets.diff().max()) * cpu_vectors.ROW_SIZE)
    outputs = torch.empty_like(gates), torch.empty_like(vectors), _allocate_per_thread(tables)
    graph_arrays = graph.edge_offsets, graph.offsets, graph.edge_index[0], *graph.stencil, graph.directions
    inputs = gates, vectors, tables, scratch, *grad_outputs
    _run_kernel(cpu_vectors.convolve_backward, _partition_molecules(graph), *graph_arrays, *inputs, *outputs)
    grad_table = outputs[2].sum(0).unflatten(1, (-1, REGISTER_WIDTH)).transpose(0, 1).reshape_as(table)
    return outputs[0], outputs[1], grad_table


def append_norms(scalars: Tensor, projections: Tensor) -> Tensor:
    out = scalars.new_empty(len(scalars), projections.shape[2])
    _run_kernel(cpu_update.append_norms, scalars, projections, out)
    return out


def append_norms_backward(scalars: Tensor, projections: Tensor, grad_output: Tensor) -> tuple[Tensor, ...]:
    grad_projections = torch.empty_like(projections)
    _run_kernel(cpu_update.append_norms_backward, projections, grad_output, grad_projections)
    return grad_output[:, : scalars.shape[1]], grad_projections


def apply_gates(scalars: Tensor, vectors: Tensor, projections: Tensor, gates: Tensor) -> tuple[Tensor, Tensor]:
    outputs = torch.empty_like(scalars), torch.empty_like(vectors)
    _run_kernel(cpu_update.apply_gates, scalars, vectors, projections, gates, *outputs)
    return outputs


def apply_gates_backward(
    scalars: Tensor, vectors: Tensor, projections: Tensor, gates: Tensor, *grad_outputs: Tensor
) -> tuple[Tensor, ...]:
    outputs = torch.empty_like(projections), torch.empty_like(gates)
    _run_kernel(cpu_update.apply_gates_backward, projections, gates, *grad_outputs, *outputs)
    return *grad_outputs, *outputs


def angular_convolve(graph: Graph, messages: Tensor, radial: Tensor, weight: Tensor) -> Tensor:
    out = _allocate_per_edge(graph, messages)
    _launch(cpu_angular.convolve, graph, graph.reverse, graph.directions, messages, radial, weight, out)
    return out


def angular_convolve_backward(
    graph: Graph, messages: Tensor, radial: Tensor, weight: Tensor, grad_output: Tensor
) -> tuple[Tensor | None, ...]:
    outputs = _allocate_per_edge(graph, messages), _allocate_per_thread(weight)
    edge_arrays = graph.reverse, graph.directions
    _launch(cpu_angular.convolve_backward, graph, *edge_arrays, messages, radial, weight, grad_output, *outputs)
    return outputs[0], None, outputs[1].sum(0)


def _allocate_per_thread(parameter: Tensor) -> Tensor:
    return parameter.new_zeros(torch.get_num_threads(), *parameter.shape)


def _allocate_per_edge(graph: Graph, template: Tensor) -> Tensor:
    out = torch.empty_like(template)
    out[int(graph.edge_offsets[-1]) :] = 0  # the kernels skip padding edges
    return out


def _partition_molecules(graph: Graph) -> Tensor:
    """Return molecule offsets [threads + 1] that split the edges evenly."""
    thread_count = torch.get_num_threads()
    edge_offsets = graph.edge_offsets.numpy()[graph.offsets.numpy()]
    bounds = edge_offsets.searchsorted(np.arange(thread_count + 1) * edge_offsets[-1] // thread_count)
    bounds[-1] = len(edge_offsets) - 1
    return torch.from_numpy(bounds)


def _launch(kernel: Callable[..., None], graph: Graph, *tensors: Tensor) -> None:
    _run_kernel(kernel, graph.offsets[_partition_molecules(graph)], graph.edge_offsets, *tensors)


def _run_kernel(kernel: Callable[..., None], *tensors: Tensor) -> None:
    set_thread_count(torch.get_num_threads())
    kernel(*(tensor.detach().numpy() for tensor in tensors))


def set_thread_count(thread_count: int) -> None:
    """Apply to the calling thread."""
    if getattr(_thread_state, "thread_count", None) != thread_count:
        _thread_state.thread_count = thread_count
        numba.set_num_threads(min(thread_count, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
        torch.set_num_threads(thread_count)  # starting numba's threads resets the OpenMP pool that it shares with torch
