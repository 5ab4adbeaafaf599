"""Replaying a training step from CUDA graphs. Launched one by one, its hundreds of small kernels leave a GPU idle."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from pseudosig_cli.backbone.batches import BatchShape

StepFunction = Callable[[Tensor, BatchShape, Tensor], Tensor]  # (molecule indices, shape, learning rate) → loss


@dataclass(frozen=True)
class CapturedGraph:
    """A graph refers to tensors by address, so each call's values are copied through these buffers."""

    indices: Tensor
    learning_rate: Tensor
    loss: Tensor
    graph: torch.cuda.CUDAGraph


class CapturedStep:
    """`step`, captured once for each coarse shape. Only a call that captures synchronizes with the device.

    `step` must never read a tensor on the host, and must update all other state in place.
    """

    def __init__(self, step: StepFunction) -> None:
        self.step = step
        self.graphs: dict[tuple[int, BatchShape], CapturedGraph] = {}

    def __call__(self, indices: Tensor, shape: BatchShape, learning_rate: Tensor) -> Tensor:
        shape = shape.coarsen()
        if captured := self.graphs.get((len(indices), shape)):
            captured.indices.copy_(indices)
            captured.learning_rate.copy_(learning_rate)
            captured.graph.replay()
        else:
            captured = self.graphs[len(indices), shape] = self._capture(indices.clone(), shape, learning_rate.clone())
        return captured.loss.clone()

    def _capture(self, indices: Tensor, shape: BatchShape, learning_rate: Tensor) -> CapturedGraph:
        loss = torch.zeros((), device=indices.device)
        pool_owner = next((captured.graph for captured in self.graphs.values()), None)
        graph = run_and_capture(
            lambda: loss.copy_(self.step(indices, shape, learning_rate)), indices.device, pool_owner
        )
        return CapturedGraph(indices, learning_rate, loss, graph)


def run_and_capture(
    function: Callable[[], object], device: torch.device, pool_owner: torch.cuda.CUDAGraph | None
) -> torch.cuda.CUDAGraph:
    """Execute `function` exactly once: the run compiles its kernels, and the capture executes nothing.

    The graph shares the memory pool of `pool_owner`. They may replay in any order if `function` keeps no new tensor.
    """
    graph = torch.cuda.CUDAGraph()
    current_stream = torch.cuda.current_stream(device)
    capture_stream = _get_capture_stream(current_stream)
    capture_stream.wait_stream(current_stream)
    with torch.cuda.stream(capture_stream):
        function()
    current_stream.wait_stream(capture_stream)
    with torch.cuda.graph(graph, pool_owner.pool() if pool_owner else None, capture_stream):
        function()
    return graph


@cache
def _get_capture_stream(replay_stream: torch.cuda.Stream) -> torch.cuda.Stream:
    """The default stream cannot capture. cuBLAS keeps a workspace per stream, which concurrent graphs cannot share."""
    return torch.cuda.Stream(replay_stream.device)
