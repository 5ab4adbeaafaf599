"""Predictive distributions, their losses and their pseudo-label weights. Equation numbers are the PSEUDσ paper's."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.nn.functional import softplus

MIN_VARIANCE = 1e-6


@dataclass(frozen=True)
class PointEstimate:
    """A mean alone, trained on the absolute error."""

    mean: Tensor

    parameter_count: ClassVar[int] = 1

    @classmethod
    def from_outputs(cls, outputs: Tensor) -> Self:
        """Build the distribution from a head's `outputs` [molecules, parameter_count]."""
        return cls(outputs[:, 0])

    @staticmethod
    def get_variance_outputs(error: float) -> list[float]:
        """Return the outputs after the mean that correspond to errors of size `error`."""
        return []

    def rescale(self, scale: Tensor | float) -> Self:
        """Return the distribution of `scale` times the label."""
        return replace(self, mean=self.mean * scale)

    @property
    def aleatoric(self) -> Tensor:
        return torch.full_like(self.mean, math.nan)

    @property
    def epistemic(self) -> Tensor:
        return torch.full_like(self.mean, math.nan)

    @property
    def variance(self) -> Tensor:
        """The squared scale of the predictive distribution, before calibration."""
        return torch.ones_like(self.mean)

    def compute_loss(self, labels: Tensor, evidence_penalty: float) -> Tensor:
        return (labels - self.mean).abs()


@dataclass(frozen=True)
class NormalDistribution(PointEstimate):
    """Appendix B: y ~ N(mean, sigma_squared), with no epistemic uncertainty."""

    sigma_squared: Tensor

    parameter_count: ClassVar[int] = 2

    @classmethod
    def from_outputs(cls, outputs: Tensor) -> Self:
        return cls(outputs[:, 0], softplus(outputs[:, 1]) + MIN_VARIANCE)

    @staticmethod
    def get_variance_outputs(error: float) -> list[float]:
        return [_invert_softplus(error**2)]

    def rescale(self, scale: Tensor | float) -> Self:
        return replace(self, mean=self.mean * scale, sigma_squared=self.sigma_squared * scale**2)

    @property
    def aleatoric(self) -> Tensor:
        return self.sigma_squared

    @property
    def variance(self) -> Tensor:
        return self.sigma_squared

    def compute_loss(self, labels: Tensor, evidence_penalty: float) -> Tensor:
        """Eq. 32, with the logarithm that the paper's first term lacks."""
        return 0.5 * torch.log(2 * math.pi * self.variance) + (labels - self.mean) ** 2 / (2 * self.variance)


@dataclass(frozen=True)
class NormalInverseGamma(PointEstimate):
    """Eq. 1: the evidential prior (γ = mean, v, α, β) over the label's mean and variance."""

    v: Tensor
    alpha_minus_1: Tensor  # stored without the 1, which would round a small value away in float32
    beta: Tensor

    parameter_count: ClassVar[int] = 4

    @classmethod
    def from_outputs(cls, outputs: Tensor) -> Self:
        return cls(outputs[:, 0], *(softplus(outputs[:, 1:]) + MIN_VARIANCE).unbind(1))

    @staticmethod
    def get_variance_outputs(error: float) -> list[float]:
        return [_invert_softplus(value) for value in (1, 1, error**2)]

    def rescale(self, scale: Tensor | float) -> Self:
        return replace(self, mean=self.mean * scale, beta=self.beta * scale**2)

    @property
    def alpha(self) -> Tensor:
        return self.alpha_minus_1 + 1

    @property
    def aleatoric(self) -> Tensor:
        """Eq. 2: E[σ²]."""
        return self.beta / self.alpha_minus_1

    @property
    def epistemic(self) -> Tensor:
        """Eq. 3: Var[μ]."""
        return self.aleatoric / self.v

    @property
    def variance(self) -> Tensor:
        """Eq. 8 and 13: the squared scale of the predictive Student t, which has 2α degrees of freedom."""
        return self.beta * (1 + self.v) / (self.v * self.alpha)

    def compute_log_density_at_mean(self) -> Tensor:
        """Eq. 12."""
        log_beta_function = math.lgamma(0.5) + self.alpha.lgamma() - (self.alpha + 0.5).lgamma()
        return -0.5 * torch.log(2 * self.alpha * self.variance) - log_beta_function

    def compute_loss(self, labels: Tensor, evidence_penalty: float) -> Tensor:
        """Eq. 4: the negative log Student t density, plus λ = `evidence_penalty` times error times evidence."""
        error = labels - self.mean
        alpha = self.alpha
        log_peak = self.compute_log_density_at_mean()
        log_density = log_peak - (alpha + 0.5) * torch.log1p(error**2 / (2 * alpha * self.variance))
        return -log_density + evidence_penalty * error.abs() * (2 * self.v + alpha)

    def compute_entropy(self) -> Tensor:
        """Eq. 9."""
        digamma_difference = (self.alpha + 0.5).digamma() - self.alpha.digamma()
        return (self.alpha + 0.5) * digamma_difference - self.compute_log_density_at_mean()


DISTRIBUTIONS: dict[str, type[PointEstimate]] = {  # by the setting `head`
    "evidential": NormalInverseGamma,
    "gaussian": NormalDistribution,
    "point": PointEstimate,
}
WEIGHTINGS: dict[str, Callable[[Any], Tensor]] = {  # by the setting `weighting`
    "epistemic": lambda distribution: 1 / distribution.epistemic,  # Algorithm 1: v(α − 1) / β
    "likelihood": lambda distribution: distribution.compute_log_density_at_mean().exp(),  # Eq. 14
    "total": lambda distribution: (distribution.epistemic + distribution.aleatoric) ** -0.5,  # Eq. 15
    "aleatoric": lambda distribution: (2 * math.pi * distribution.aleatoric) ** -0.5,  # Appendix B
    "uniform": lambda distribution: torch.ones_like(distribution.mean),
}


def _invert_softplus(value: float) -> float:
    value = max(value, MIN_VARIANCE)
    return value + math.log(-math.expm1(-value))
