"""The training rate if only dense layers took time, at this machine's peak float32 throughput."""

import time
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from benchmarks import workloads
from benchmarks.measurement import Measurement, Results
from benchmarks.session import Session
from benchmarks.workloads import Workload
from pseudosig_cli import runtime
from pseudosig_cli.backbone import ops
from pseudosig_cli.backbone.batches import MoleculeStore
from pseudosig_cli.backbone.ops import torch_compat
from pseudosig_cli.config.schema import ModelConfig
from pseudosig_cli.nn.model import build_model

# Rows and width: a batch's atoms, a batch's edges, and large products.
SHAPES = {"cpu": [(2304, 128), (9216, 128), (2304, 256), (1024, 1024)], "cuda": [(36864, 128), (8192, 8192)]}
LAYERS = {"cpu": {"torch's BLAS": nn.Linear, "ops.Linear (oneDNN)": ops.Linear}, "cuda": {"cuBLAS": nn.Linear}}
PRODUCTS_PER_SAMPLE = 5
SECONDS_PER_SHAPE = 0.2


def measure_roofline(session: Session) -> Results:
    device = runtime.select_device(session.device)
    speeds = {
        name: max(_measure_flops_per_second(layer, *shape, device) for shape in SHAPES[session.device])
        for name, layer in LAYERS[session.device].items()
    }
    for name, speed in speeds.items():
        yield Measurement(f"Matrix products, {name}", [speed / 1e9], "GFLOP/s")
    for workload in session.timed_workloads:
        flops = count_training_flops(workload, device)
        yield Measurement(f"{workload.title}, dense layers", [flops / 1e6], "MFLOP/mol")
        for mode in session.modes:
            if (workload.backbone, mode) not in session.training_rates:
                session.time_training(workload, mode, 2)
            rates = session.training_rates[workload.backbone, mode]
            for name, speed in speeds.items():
                title = f"{workload.title}, training, {mode}"
                yield Measurement(title, rates, "mol/s", f"limit of {name}", [speed / flops])
    yield "The limit leaves out the sums over pairs and triplets, the activations and the optimizer."


def count_training_flops(workload: Workload, device: torch.device) -> float:
    """Return the FLOPs per molecule of the forward and backward passes, including padding (under 3%)."""
    config = ModelConfig(backbone=workload.backbone, backbone_options=workload.options)
    model = build_model(config, 0).to(device)
    counts = []

    class LinearCounter(TorchFunctionMode):  # module hooks would miss weights that are read directly
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if function is nn.functional.linear:
                products = 2 + args[0].requires_grad  # the output, the weight's gradient, and perhaps the input's
                counts.append(products * 2 * args[0].numel() * len(args[1]))
            return function(*args, **kwargs or {})

    store = MoleculeStore(workloads.load_sample(workload.molecule_count), workloads.CUTOFF, device)
    with patch.object(torch_compat, "HAS_ONEDNN_LINEAR", False), LinearCounter():
        for indices in np.arange(len(store)).reshape(-1, workload.batch_size):
            model(store.build_batch(torch.tensor(indices, device=device), store.get_batch_shape(indices)).graph)
    return sum(counts) / len(store)


@torch.no_grad()
def _measure_flops_per_second(
    linear: Callable[..., nn.Module], row_count: int, width: int, device: torch.device
) -> float:
    layer = linear(width, width, bias=False).to(device)
    inputs = torch.randn(row_count, width, device=device)
    durations: list[float] = []
    while sum(durations[1:]) < SECONDS_PER_SHAPE:  # the first sample warms up
        start_time = time.perf_counter()
        for _ in range(PRODUCTS_PER_SAMPLE):
            layer(inputs)
        runtime.synchronize_device(device)
        durations.append(time.perf_counter() - start_time)
    return PRODUCTS_PER_SAMPLE * 2 * row_count * width**2 / min(durations)
