"""AdamW and Muon against torch's implementations."""

import pytest
import torch

from pseudosig_cli.backbone.ops import torch_compat
from pseudosig_cli.config.schema import OptimizerConfig
from pseudosig_cli.training.optimizer import (
    NEWTON_SCHULZ_COEFFICIENTS,
    NEWTON_SCHULZ_STEPS,
    Optimizer,
    orthogonalize_matrices,
)


@pytest.mark.parametrize("name", ["adam", "muon"])
def test_optimizer_matches_torch(name):
    torch.manual_seed(0)
    model, reference_model = (torch.nn.Sequential(torch.nn.Linear(24, 40, bias=False)) for _ in range(2))
    reference_model.load_state_dict(model.state_dict())
    initial_weight = model[0].weight.detach().clone()
    optimizer = Optimizer(model, [model[0].weight], OptimizerConfig(optimizer=name, weight_decay=0.1))
    optimizer.learning_rate.fill_(0.01)
    options = {"adjust_lr_fn": "match_rms_adamw"} if name == "muon" else {}
    oracle = {"adam": torch.optim.AdamW, "muon": torch.optim.Muon}[name](
        reference_model.parameters(), 0.01, weight_decay=0.1, **options
    )
    for _ in range(5):
        reference_model[0].weight.grad = torch.randn(40, 24)
        optimizer.step([reference_model[0].weight.grad.clone()])
        oracle.step()
    update_norm = (reference_model[0].weight - initial_weight).norm()
    assert (model[0].weight - reference_model[0].weight).norm() < (
        0.03 if name == "muon" else 1e-5
    ) * update_norm  # Muon is bfloat16


@pytest.mark.parametrize("rank", [1, 4, 64])
@pytest.mark.parametrize("shape", [(64, 64), (64, 128), (192, 64), (64, 25)], ids=str)
def test_orthogonalization_applies_polynomial_to_singular_values(monkeypatch, shape, rank):
    monkeypatch.setattr(torch_compat, "has_native_bfloat16", lambda device: False)
    torch.manual_seed(0)
    matrices = torch.randn(3, shape[0], rank) @ torch.randn(3, rank, shape[1])
    left, values, right = torch.linalg.svd(matrices.double(), full_matrices=False)
    values = values / values.norm(dim=1, keepdim=True)
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(NEWTON_SCHULZ_STEPS):
        values = a * values + b * values**3 + c * values**5
    expected = left * values[:, None] @ right
    assert (orthogonalize_matrices(matrices) - expected).norm() < 1e-3 * expected.norm()
