"""Captured training steps on a CUDA device."""

import pytest
import torch

from pseudosig_cli.training.cuda_graphs import CapturedStep

from ..training.test_cuda_graphs import BACKBONE_OPTIONS, LOSS_SETTINGS, build_step, build_step_arguments


def flatten_weights(step):
    return torch.nn.utils.parameters_to_vector(step.optimizer.parameters).detach()


def run_steps(step, calls):
    """Return each step's loss, and the total update of the weights."""
    initial_weights = flatten_weights(step)
    losses = torch.stack([step.run(*arguments) for arguments in calls])
    return losses, flatten_weights(step) - initial_weights


def assert_captured_matches_eager(device, monkeypatch, backbone, loss_name, enabled_flags):
    """Compare eager training without Triton to training with the environment variables `enabled_flags` unset."""
    eager, loss, store = build_step(backbone, loss_name, device, batch_size=32)
    calls = build_step_arguments(loss, store, 24, peak_learning_rate=1e-4)
    expected_losses, expected_update = run_steps(eager, calls)

    for flag in enabled_flags:
        monkeypatch.delenv(flag)
    captured, _, _ = build_step(backbone, loss_name, device, batch_size=32)
    losses, update = run_steps(captured, calls)

    assert not isinstance(eager.run, CapturedStep)
    assert 1 < len(captured.run.graphs) <= len(calls) / 2
    # Atomic sums differ in their rounding, which Adam and Muon's bfloat16 amplify.
    torch.testing.assert_close(losses, expected_losses, rtol=5e-3, atol=1e-4)
    assert (update - expected_update).norm() < 0.1 * expected_update.norm()
    assert captured.optimizer.step_counts[0] == len(calls)


@pytest.mark.parametrize("loss_name", LOSS_SETTINGS)
@pytest.mark.parametrize("backbone", BACKBONE_OPTIONS)
def test_captured_step_matches_eager_step(cuda, monkeypatch, backbone, loss_name):
    assert_captured_matches_eager(cuda, monkeypatch, backbone, loss_name, ["PSEUDOSIG_TRITON", "PSEUDOSIG_CUDA_GRAPHS"])


@pytest.mark.parametrize(("backbone", "loss_name"), [("schnet", "paper"), ("painn", "proxy")])  # DimeNet++ needs Triton
def test_captured_step_without_triton_matches_eager_step(cuda, monkeypatch, backbone, loss_name):
    assert_captured_matches_eager(cuda, monkeypatch, backbone, loss_name, ["PSEUDOSIG_CUDA_GRAPHS"])


@pytest.mark.parametrize("capturable", [True, False], ids=["captured", "eager"])
@pytest.mark.parametrize("loss_name", ["paper", "proxy"])
@pytest.mark.parametrize("backbone", BACKBONE_OPTIONS)
def test_step_never_synchronizes_for_known_shapes(cuda, fast, backbone, loss_name, capturable):
    step, loss, store = build_step(backbone, loss_name, cuda, batch_size=32, capturable=capturable)
    assert isinstance(step.run, CapturedStep) == capturable
    calls = build_step_arguments(loss, store, 6)
    run_steps(step, calls)
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses, update = run_steps(step, calls)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert losses.isfinite().all() and update.norm() > 0
