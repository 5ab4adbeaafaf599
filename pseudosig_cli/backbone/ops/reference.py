"""The ops in eager torch: their definition, the test oracle for the kernels, and the fallback for other dtypes."""

import torch
from torch import Tensor

from pseudosig_cli.backbone.graph import Graph

NORM_EPSILON = 1e-6  # keeps the gradient of a norm finite at 0


def lookup(graph: Graph, table: Tensor) -> Tensor:
    """Interpolate a table [knots, ...] at each edge's distance: [edges, ...]."""
    first_knots, weights = graph.stencil
    flat_table = table.flatten(1)
    terms = [flat_table.index_select(0, first_knots + knot) * weights[knot, :, None] for knot in range(4)]
    return (terms[0] + terms[1] + terms[2] + terms[3]).unflatten(1, table.shape[1:])


def convolve(graph: Graph, features: Tensor, table: Tensor) -> Tensor:
    source, target = graph.edge_index
    return torch.zeros_like(features).index_add(0, target, features.index_select(0, source) * lookup(graph, table))


def vector_convolve(graph: Graph, gates: Tensor, vectors: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    source, target = graph.edge_index
    scalar, gate, radial_gate = (gates.index_select(0, source) * lookup(graph, table)).unbind(1)
    vector = gate[:, None] * vectors.index_select(0, source) + radial_gate[:, None] * graph.directions[:, :, None]
    return (
        torch.zeros_like(gates[:, 0]).index_add(0, target, scalar),
        torch.zeros_like(vectors).index_add(0, target, vector),
    )


def append_norms(scalars: Tensor, projections: Tensor) -> Tensor:
    _, v = projections.chunk(2, 2)
    return torch.cat([scalars, ((v * v).sum(1) + NORM_EPSILON).sqrt()], 1)


def apply_gates(scalars: Tensor, vectors: Tensor, projections: Tensor, gates: Tensor) -> tuple[Tensor, Tensor]:
    u, v = projections.chunk(2, 2)
    scalar_update, product_gate, vector_gate = gates.unbind(1)
    return scalars + scalar_update + product_gate * (u * v).sum(1), vectors + vector_gate[:, None] * u


def angular_convolve(graph: Graph, messages: Tensor, radial: Tensor, weight: Tensor) -> Tensor:
    """One matrix product per center atom j, over its incoming edges. Reads the maximum degree on the host."""
    edge_offsets = graph.edge_offsets[:-1]
    degrees = graph.edge_offsets.diff()
    slots = torch.arange(int(degrees.max()), device=messages.device)
    edge_mask = slots < degrees[:, None]  # [atoms, slots]
    incoming_edges = (edge_offsets[:, None] + slots) * edge_mask
    directions = graph.directions[incoming_edges]
    cosines = -directions @ directions.mT  # [atoms, i, k]
    pair_mask = edge_mask[:, None, :] & (slots[:, None] != slots)
    angular = _compute_legendre(cosines, radial.shape[1]) * pair_mask[..., None]  # [atoms, i, k, L]
    expanded = messages[:, None] * torch.einsum("eln,lnf->elf", radial, weight)
    outgoing_messages = angular.flatten(2) @ expanded[incoming_edges].flatten(1, 2)  # [atoms, i, F]
    return torch.zeros_like(messages).index_copy(
        0, graph.reverse[incoming_edges[edge_mask]], outgoing_messages[edge_mask]
    )


def _compute_legendre(x: Tensor, count: int) -> Tensor:
    terms = [torch.ones_like(x), x]
    for degree in range(2, count):
        terms.append(((2 * degree - 1) * x * terms[-1] - (degree - 1) * terms[-2]) / degree)
    return torch.stack(terms[:count], -1)
