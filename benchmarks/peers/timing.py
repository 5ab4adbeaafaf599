"""Timing the peers. This runs in their own process, where networks and batches are cached."""

import time
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module

import torch
from torch import Tensor, nn

from benchmarks import workloads
from benchmarks.peers.batches import Batch, build_batches
from benchmarks.workloads import Workload

BatchFunction = Callable[[Batch], Tensor]

LEARNING_RATE = 1e-4
TUNING_PASSES = 2


def measure_training_rate(peer: str, workload: Workload, device: str, compiled: bool = False) -> float:
    """Return the molecules per second in one pass."""
    return _measure_rate(*_prepare_training(peer, workload, device, compiled))


def measure_inference_rate(peer: str, workload: Workload, device: str, batch_size: int) -> float:
    network = _build_network(peer, workload, device).eval()
    batches = _load_batches(workload, workload.molecule_count, batch_size, device)
    return _measure_rate(torch.inference_mode()(network.forward), batches)


@cache
def find_best_batch_size(peer: str, workload: Workload, device: str) -> int:
    predict = torch.inference_mode()(_build_network(peer, workload, device).eval().forward)
    sizes = workload.inference_batch_sizes

    def measure_best_rate(size: int) -> float:
        batches = _load_batches(workload, max(sizes), size, device)
        return max(_measure_rate(predict, batches) for _ in range(TUNING_PASSES))

    return max(sizes, key=measure_best_rate)


@cache
def _prepare_training(peer: str, workload: Workload, device: str, compiled: bool) -> tuple[BatchFunction, list[Batch]]:
    network = _build_network(peer, workload, device).train()
    forward = torch.compile(network, dynamic=True) if compiled else network  # no two batches have one shape
    optimizer = torch.optim.Adam(network.parameters(), LEARNING_RATE, fused=True)

    def run_step(batch: Batch) -> Tensor:
        optimizer.zero_grad()
        loss = nn.functional.l1_loss(forward(batch), batch["labels"])
        loss.backward()
        optimizer.step()
        return loss.detach()

    batches = _load_batches(workload, workload.molecule_count, workload.batch_size, device)
    _measure_rate(run_step, batches)  # warm-up: the allocator grows, and kernels are chosen or compiled
    return run_step, batches


@cache
def _build_network(peer: str, workload: Workload, device: str) -> nn.Module:
    """Cached, because PyG spends 15 seconds in sympy for each DimeNet++."""
    torch.manual_seed(0)
    module = import_module(f"benchmarks.peers.{peer.lower()}")
    return module.build_network(workload.backbone, workload.options).to(device)


@cache
def _load_batches(workload: Workload, count: int, size: int, device: str) -> list[Batch]:
    return build_batches(workloads.load_sample(count), size, workload.backbone == "dimenetpp", device)


def _measure_rate(function: BatchFunction, batches: Sequence[Batch]) -> float:
    start_time = time.perf_counter()
    for batch in batches:
        result = function(batch)
    is_finite = bool(result.isfinite().all())  # the only device synchronization
    seconds = time.perf_counter() - start_time
    if not is_finite:
        raise FloatingPointError("The peer's output is not finite, so its rate is invalid.")
    return sum(len(batch["labels"]) for batch in batches) / seconds
