"""The captured step without a GPU: a trace of torch operations replaces the CUDA graph."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pseudosig_cli import runtime
from pseudosig_cli.backbone import neighbors, ops
from pseudosig_cli.backbone.batches import MoleculeStore
from pseudosig_cli.backbone.ops import softplus, torch_compat
from pseudosig_cli.config.resolution import resolve_config
from pseudosig_cli.data.targets import TargetSpec
from pseudosig_cli.nn.model import build_model
from pseudosig_cli.nn.proxy_scaler import ProxyScaler
from pseudosig_cli.proxy.labels import ATOM_COLUMNS, MOLECULE_COLUMNS, ProxyLabels
from pseudosig_cli.training import cuda_graphs
from pseudosig_cli.training.cuda_graphs import CapturedStep
from pseudosig_cli.training.job import TrainingStep
from pseudosig_cli.training.losses import WeightedLabels, build_label_loss
from pseudosig_cli.training.pretraining import build_proxy_loss

from ..backbone.test_neighbors import CUTOFF, load_qm9_sample

aten = torch.ops.aten

BACKBONE_OPTIONS = {
    "schnet": {"features": 32, "layers": 2},
    "painn": {"features": 32, "layers": 2},
    "dimenetpp": {"features": 32, "blocks": 1, "interaction_features": 24, "output_features": 16},
}
LOSS_SETTINGS = {
    "paper": {"recipe": "paper"},
    "gaussian": {"recipe": "supervised", "pooling": "mean", "head": "gaussian"},
    "proxy": {"recipe": "supervised", "pooling": "sum", "head": "point"},
}


def build_step(backbone, loss_name, device="cpu", batch_size=4, capturable=True, position_noise=None):
    """Return a training step, its loss and its store."""
    settings = {"backbone": backbone, "backbone_options": BACKBONE_OPTIONS[backbone], "batch_size": batch_size}
    config = resolve_config(settings | LOSS_SETTINGS[loss_name])
    indices = np.arange(16 * batch_size)
    molecules = load_qm9_sample().take(indices)
    rng = np.random.default_rng(0)
    store = MoleculeStore(molecules, CUTOFF, torch.device(device))
    model = build_model(config, 0).to(device)
    model.encoder.backbone.capturable = capturable
    if loss_name == "proxy":
        atom_labels = rng.random((len(molecules.numbers), len(ATOM_COLUMNS))).astype(np.float16)
        labels = ProxyLabels(rng.random((len(indices), len(MOLECULE_COLUMNS))), atom_labels)
        scaler = ProxyScaler.fit(molecules, labels, indices)
        loss = build_proxy_loss(molecules, labels, indices, scaler, batch_size, store.device)
    else:
        labels = WeightedLabels(indices, rng.normal(size=len(indices)), np.ones(len(indices)))
        loss = build_label_loss([labels], [TargetSpec("homo")], model.heads[0].distribution_type, store, config)
        loss = replace(loss, position_noise=position_noise)
    return TrainingStep(model, store, loss, config), loss, store


def build_step_arguments(loss, store, step_count, peak_learning_rate=1e-3):
    """Return the arguments of `step_count` steps, each with a different learning rate."""
    batches = loss.sampler.sample_batches(0, 0, step_count)
    rates = torch.linspace(peak_learning_rate, peak_learning_rate / 10, step_count, device=store.device)
    return list(
        zip(torch.tensor(batches, device=store.device), map(store.get_batch_shape, batches), rates, strict=True)
    )


class OperationTrace(TorchDispatchMode):
    """Like a CUDA graph: it replays the same operations on the same tensors, and rejects host synchronization."""

    def __init__(self):
        super().__init__()
        self.operations = []
        self.overwritten = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        assert not requires_host(operation, args), f"{operation} cannot be captured"
        for argument, value in zip(operation._schema.arguments, args, strict=False):
            if argument.alias_info and argument.alias_info.is_write:
                self.overwritten += [(tensor, tensor.clone()) for tensor in tree_leaves(value)]
        result = operation(*args, **kwargs)
        self.operations.append((operation, args, kwargs, result))
        return result

    @torch.no_grad()
    def undo(self):
        for tensor, original in reversed(self.overwritten):
            tensor.copy_(original)

    @torch.no_grad()
    def replay(self):
        for operation, args, kwargs, result in self.operations:
            for recorded, recomputed in zip(tree_leaves(result), tree_leaves(operation(*args, **kwargs)), strict=True):
                if recorded is not None and recorded.data_ptr() != recomputed.data_ptr():
                    recorded.copy_(recomputed)


def requires_host(operation, args):
    if operation.overloadpacket in (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    host_tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags)
    return bool(host_tags) or operation is aten.lift_fresh.default  # the latter makes a tensor from host values


def run_and_trace(function, device, pool_owner):
    function()
    with OperationTrace() as trace:
        function()
    trace.undo()
    return trace


@pytest.fixture
def simulated_gpu(monkeypatch):
    """Disable the CPU kernels, which a trace cannot record, and capture with OperationTrace."""
    monkeypatch.setattr(neighbors, "find_edges_numba", neighbors.find_edges_torch)
    monkeypatch.setattr(torch_compat, "HAS_ONEDNN_LINEAR", False)
    monkeypatch.setattr(softplus, "_has_kernel", lambda x: False)
    monkeypatch.setattr(ops, "_select_kernels", lambda features: None)
    monkeypatch.setattr(cuda_graphs, "run_and_capture", run_and_trace)


@pytest.mark.parametrize(
    "function",
    [lambda x: x.sum().item(), lambda x: x.nonzero(), lambda x: x[x > 0], lambda x: x[[0, 1]], lambda x: bool(x[0])],
)
def test_trace_rejects_host_synchronization(function):
    with pytest.raises(AssertionError, match="cannot be captured"), OperationTrace():
        function(torch.ones(3))


@pytest.mark.parametrize(("backbone", "loss_name"), [("schnet", "paper"), ("painn", "gaussian"), ("painn", "proxy")])
def test_captured_step_equals_eager_step_bitwise(simulated_gpu, backbone, loss_name):
    eager, eager_loss, store = build_step(backbone, loss_name)
    captured, captured_loss, _ = build_step(backbone, loss_name)
    captured.run = CapturedStep(captured.run)
    first, second = (arguments[:2] for arguments in build_step_arguments(eager_loss, store, 2))
    smallest = torch.full_like(first[0], store.edge_counts.argmin()), first[1]

    def run_steps(step, loss):
        """Replay two graphs out of order, with new rates, new molecules, and labels modified in place."""
        losses = []
        for number, (indices, shape) in enumerate([first, second, second, smallest, first], start=1):
            loss.terms[0].labels.mul_(1.1)
            losses.append(step.run(indices, shape.coarsen(), torch.tensor(1e-3 / number)))
        return [*losses, *step.optimizer.parameters, *step.optimizer.get_state().values()]

    torch.testing.assert_close(run_steps(captured, captured_loss), run_steps(eager, eager_loss), rtol=0, atol=0)
    assert len(captured.run.graphs) == 2


@pytest.mark.parametrize("loss_name", LOSS_SETTINGS)
@pytest.mark.parametrize("backbone", BACKBONE_OPTIONS)
def test_step_with_triton_kernels_never_synchronizes(simulated_gpu, monkeypatch, backbone, loss_name):
    kernels = pytest.importorskip("pseudosig_cli.backbone.ops.triton")
    launched = []
    monkeypatch.setattr(ops, "_select_kernels", lambda features: kernels)
    monkeypatch.setattr(kernels, "_launch", lambda kernel, *arguments, **sizes: launched.append(kernel))
    step, loss, store = build_step(backbone, loss_name, position_noise=torch.full((64,), 0.1))
    [arguments] = build_step_arguments(loss, store, 1)
    with OperationTrace():
        step.run(*arguments)
    assert launched


@pytest.mark.parametrize("unmet_condition", [None, "device", "flag", "backbone", "world_size"])
def test_step_is_captured_only_if_all_conditions_hold(monkeypatch, unmet_condition):
    monkeypatch.setattr(ops, "is_cuda_graph_enabled", lambda: unmet_condition != "flag")
    monkeypatch.setattr(runtime, "get_world_size", lambda: 2 if unmet_condition == "world_size" else 1)
    config = resolve_config({"recipe": "paper", "backbone_options": BACKBONE_OPTIONS["schnet"]})
    model = build_model(config, 0)
    model.encoder.backbone.capturable = unmet_condition != "backbone"
    store = SimpleNamespace(device=torch.device("cpu" if unmet_condition == "device" else "cuda"))
    assert isinstance(TrainingStep(model, store, None, config).run, CapturedStep) == (unmet_condition is None)
