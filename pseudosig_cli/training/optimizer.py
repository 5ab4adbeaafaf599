"""AdamW, and Muon for the hidden matrices. A step never synchronizes with the device, so a CUDA graph can replay it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from pseudosig_cli.backbone.ops import torch_compat
from pseudosig_cli.config.schema import OptimizerConfig

MUON_MOMENTUM = 0.95
MUON_MIN_DIMENSION = 16
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # Jordan et al. 2024
NEWTON_SCHULZ_STEPS = 5


class Optimizer:
    def __init__(self, model: nn.Module, hidden_matrices: Sequence[Tensor], config: OptimizerConfig) -> None:
        self.config = config
        self.names: dict[Tensor, str] = {
            parameter: name for name, parameter in model.named_parameters() if parameter.requires_grad
        }
        self.parameters: list[Tensor] = list(self.names)
        device = self.parameters[0].device
        self.learning_rate = torch.zeros((), device=device)

        # Matrices of one shape are orthogonalized as one batch.
        self.muon_groups: dict[torch.Size, list[Tensor]] = defaultdict(list)
        for matrix in hidden_matrices if config.optimizer == "muon" else ():
            if min(matrix.shape) >= MUON_MIN_DIMENSION and matrix.requires_grad:
                self.muon_groups[matrix.shape].append(matrix)
        muon_parameters = {matrix for group in self.muon_groups.values() for matrix in group}
        self.adam_parameters = [parameter for parameter in self.parameters if parameter not in muon_parameters]

        self.momenta = [torch.zeros(len(group), *shape, device=device) for shape, group in self.muon_groups.items()]
        self.first_moments = [torch.zeros_like(parameter) for parameter in self.adam_parameters]
        self.second_moments = [torch.zeros_like(parameter) for parameter in self.adam_parameters]
        self.step_counts = [torch.zeros((), device=device) for _ in self.adam_parameters]

    def get_state(self) -> dict[str, Tensor]:
        """Return views of the state tensors, by kind and parameter name."""
        matrices = [matrix for group in self.muon_groups.values() for matrix in group]
        kinds = {
            "momentum": (matrices, [momentum for stacked in self.momenta for momentum in stacked]),
            "first_moment": (self.adam_parameters, self.first_moments),
            "second_moment": (self.adam_parameters, self.second_moments),
            "step_count": (self.adam_parameters, self.step_counts),
        }
        return {
            f"{kind}.{self.names[parameter]}": tensor
            for kind, (parameters, tensors) in kinds.items()
            for parameter, tensor in zip(parameters, tensors, strict=True)
        }

    @torch.no_grad()
    def step(self, gradients: list[Tensor]) -> None:
        """Update at `self.learning_rate`, from `gradients` in the order of `self.parameters`."""
        if self.config.clip_norm:
            norm = torch.nn.utils.get_total_norm(gradients, foreach=True)
            torch_compat.multiply_in_place(gradients, (self.config.clip_norm / (norm + 1e-6)).clamp(max=1))
        gradient_by_parameter = dict(zip(self.parameters, gradients, strict=True))
        adam(
            self.adam_parameters, [gradient_by_parameter[parameter] for parameter in self.adam_parameters],
            self.first_moments, self.second_moments, [], self.step_counts,
            fused=True, decoupled_weight_decay=True, amsgrad=False, maximize=False,
            beta1=0.9, beta2=0.999, eps=1e-8, lr=self.learning_rate, weight_decay=self.config.weight_decay,
        )  # fmt: skip
        for (shape, group), momentum in zip(self.muon_groups.items(), self.momenta, strict=True):
            gradient = torch.stack([gradient_by_parameter[matrix] for matrix in group])
            update = orthogonalize_matrices(gradient.lerp_(momentum.lerp_(gradient, 1 - MUON_MOMENTUM), MUON_MOMENTUM))
            # Scaled to Adam's typical update, so that one learning rate serves both.
            update.mul_(0.2 * math.sqrt(max(shape))).add_(torch.stack(group), alpha=self.config.weight_decay)
            torch_compat.subtract_in_place(group, (update * self.learning_rate).unbind())


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Return `matrices` [count, rows, columns] with every singular value near 1."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    x = x / (torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True) + 1e-7)
    x = x.to(torch.bfloat16 if torch_compat.has_native_bfloat16(x.device) else x.dtype).contiguous()
    is_wide = x.dtype != torch.bfloat16 and x.shape[2] >= 2 * x.shape[1]
    x = _iterate_on_gram_matrices(x) if is_wide else _iterate_newton_schulz(x)
    return (x.mT if is_tall else x).to(matrices.dtype, memory_format=torch.contiguous_format)


def _iterate_newton_schulz(x: Tensor) -> Tensor:
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _iterate_on_gram_matrices(x: Tensor) -> Tensor:
    """The same iteration with only two products that involve the wide `x`. Unstable in bfloat16."""
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    gram = x @ x.mT
    factors: list[Tensor] = []
    for _ in range(NEWTON_SCHULZ_STEPS):
        if factors:
            gram = factors[-1] @ gram @ factors[-1]
        factors.append(torch.baddbmm(gram, gram, gram, beta=b, alpha=c))
        factors[-1].diagonal(dim1=1, dim2=2).add_(a)
    return reduce(torch.bmm, reversed(factors)) @ x
