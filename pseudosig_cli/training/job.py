"""A training job: one model with its loss, learning rate and validation. And one step of it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pseudosig_cli import runtime
from pseudosig_cli.array_types import IndexArray
from pseudosig_cli.backbone import Backbone, Graph, ops
from pseudosig_cli.backbone.batches import BatchShape, MoleculeStore
from pseudosig_cli.config.schema import OptimizerConfig
from pseudosig_cli.nn.model import PropertyModel
from pseudosig_cli.training.cuda_graphs import CapturedStep, StepFunction
from pseudosig_cli.training.losses import MaskedLoss
from pseudosig_cli.training.optimizer import Optimizer


@dataclass(frozen=True)
class TrainingJob:
    stage_index: int  # in the schedule, which holds the job's rounds
    model: PropertyModel
    loss: MaskedLoss
    peak_learning_rate: float
    validate: Callable[[PropertyModel], float | None]  # the MAE in the label's unit; None without held-out labels
    frozen_fraction: float = 0.0  # of the backbone's weights
    select_checkpoint: Callable[[float | None, bool], None] | None = None  # called with (MAE, is the last round)
    before_step: Callable[[IndexArray, int], None] | None = None  # called with (the round's batches, step index)
    metrics: dict[str, float] = field(default_factory=dict)  # added to each round's entry in the history


class TrainingStep:
    """Batching, forward pass, backward pass and update. `run` returns this rank's loss without synchronizing."""

    def __init__(self, model: PropertyModel, store: MoleculeStore, loss: MaskedLoss, config: OptimizerConfig) -> None:
        self.optimizer = Optimizer(model, model.get_hidden_matrices(), config)
        # Not a bound method: in a reference cycle, graphs could be freed during another capture, which CUDA forbids.
        eager = partial(_run_step, model, store, loss, self.optimizer)
        self.run: StepFunction = CapturedStep(eager) if can_capture(model.encoder.backbone, store.device) else eager


def can_capture(backbone: Backbone, device: torch.device) -> bool:
    """Ranks meet new shapes at different steps, so one would capture an all-reduce while the others execute it."""
    return (
        device.type == "cuda" and ops.is_cuda_graph_enabled() and backbone.capturable and runtime.get_world_size() == 1
    )


def _run_step(
    model: PropertyModel, store: MoleculeStore, loss: MaskedLoss, optimizer: Optimizer,
    indices: Tensor, shape: BatchShape, learning_rate: Tensor,
) -> Tensor:  # fmt: skip
    value = loss(model, store.build_batch(indices, shape))
    gradients = torch.autograd.grad(value, optimizer.parameters, materialize_grads=True)
    optimizer.learning_rate.copy_(learning_rate)
    optimizer.step(_reduce_gradients([gradient.contiguous() for gradient in gradients]))
    return value.detach()


def _reduce_gradients(gradients: list[Tensor]) -> list[Tensor]:
    if runtime.get_world_size() == 1:
        return gradients
    flat = runtime.all_reduce_sum(torch.cat([gradient.flatten() for gradient in gradients]))
    parts = flat.split([gradient.numel() for gradient in gradients])
    return [part.view_as(gradient) for part, gradient in zip(parts, gradients, strict=True)]


@contextmanager
def freeze_parameters(backbone: Backbone, fraction: float, example: Graph) -> Iterator[None]:
    """Disable the gradients of the first `fraction` of the weights, in the order in which they act on `example`."""
    parameters = [p for p in _trace_parameter_order(backbone, example) if p.requires_grad] if fraction else []
    ends = np.cumsum([parameter.numel() for parameter in parameters])
    frozen = [parameter for parameter, end in zip(parameters, ends, strict=True) if end <= fraction * ends[-1]]
    for parameter in frozen:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(True)


@torch.no_grad()
def _trace_parameter_order(backbone: Backbone, example: Graph) -> list[nn.Parameter]:
    accessed: list[nn.Parameter] = []

    class ParameterAccessTracer(TorchFunctionMode):  # module hooks would miss weights that are read directly
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            kwargs = kwargs or {}
            for argument in (*args, *kwargs.values()):
                items = argument if isinstance(argument, list | tuple) else [argument]
                accessed.extend(item for item in items if isinstance(item, nn.Parameter))
            return function(*args, **kwargs)

    with ParameterAccessTracer():
        backbone.eval()(example)
    return list(dict.fromkeys(accessed))
