"""Each equation against scipy's distributions or numerical integration."""

import numpy as np
import pytest
import torch
from scipy import integrate, stats

from pseudosig_cli.nn.distributions import DISTRIBUTIONS, WEIGHTINGS, NormalDistribution, NormalInverseGamma

GAMMA, V, ALPHA, BETA = np.array([[0.3, -2.0, 5.0], [0.2, 1.5, 9.0], [1.6, 2.5, 12.0], [0.4, 3.0, 0.05]])
Y = np.array([1.1, -2.5, 5.01])
PRIOR = NormalInverseGamma(*map(torch.tensor, (GAMMA, V, ALPHA - 1, BETA)))
PREDICTIVE = stats.t(2 * ALPHA, GAMMA, np.sqrt(BETA * (1 + V) / (V * ALPHA)))


def integrate_over_prior(function, case):
    """E[function(σ²)] with σ² ~ InverseGamma(α, β), as in Eq. 1."""
    prior = stats.invgamma(ALPHA[case], scale=BETA[case])
    return integrate.quad(lambda q: function(prior.ppf(q)), 0, 1)[0]


def test_aleatoric_equals_expected_variance():
    np.testing.assert_allclose(PRIOR.aleatoric, stats.invgamma(ALPHA, scale=BETA).mean())


@pytest.mark.parametrize("case", range(3))
def test_epistemic_equals_variance_of_mean(case):
    assert PRIOR.epistemic[case] == pytest.approx(integrate_over_prior(lambda sigma2: sigma2 / V[case], case), rel=1e-6)


@pytest.mark.parametrize("case", range(3))
def test_loss_equals_negative_log_marginal_likelihood(case):
    def compute_density(sigma2):
        return stats.norm.pdf(Y[case], GAMMA[case], np.sqrt(sigma2 + sigma2 / V[case]))

    loss = PRIOR.compute_loss(torch.tensor(Y), evidence_penalty=0)[case]
    assert loss == pytest.approx(-np.log(integrate_over_prior(compute_density, case)), rel=1e-6)


def test_evidential_loss_equals_student_t_plus_penalty():
    expected = -PREDICTIVE.logpdf(Y) + 0.5 * np.abs(Y - GAMMA) * (2 * V + ALPHA)
    np.testing.assert_allclose(PRIOR.compute_loss(torch.tensor(Y), evidence_penalty=0.5), expected)


def test_entropy_matches_student_t():
    np.testing.assert_allclose(PRIOR.compute_entropy(), PREDICTIVE.entropy())


def test_uncertainties_sum_to_predictive_variance():
    np.testing.assert_allclose(PRIOR.epistemic + PRIOR.aleatoric, PREDICTIVE.var())


def test_weightings_match_equations():
    np.testing.assert_allclose(WEIGHTINGS["epistemic"](PRIOR), V / stats.invgamma(ALPHA, scale=BETA).mean())
    np.testing.assert_allclose(WEIGHTINGS["likelihood"](PRIOR), PREDICTIVE.pdf(GAMMA))
    np.testing.assert_allclose(WEIGHTINGS["total"](PRIOR), 1 / PREDICTIVE.std())
    np.testing.assert_array_equal(WEIGHTINGS["uniform"](PRIOR), 1)


def test_total_weighting_is_limit_of_likelihood_weighting():
    concentrated = NormalInverseGamma(*map(torch.tensor, (GAMMA, V, ALPHA * 1e5, BETA)))
    np.testing.assert_allclose(
        WEIGHTINGS["likelihood"](concentrated) * np.sqrt(2 * np.pi), WEIGHTINGS["total"](concentrated), 1e-4
    )


def test_gaussian_loss_and_weights_match_normal_density():
    distribution = NormalDistribution(torch.tensor(GAMMA), torch.tensor(BETA))
    normal = stats.norm(GAMMA, np.sqrt(BETA))
    np.testing.assert_allclose(distribution.compute_loss(torch.tensor(Y), 0.5), -normal.logpdf(Y))
    np.testing.assert_allclose(WEIGHTINGS["aleatoric"](distribution), normal.pdf(GAMMA))


@pytest.mark.parametrize("name", ["evidential", "gaussian"])
def test_rescale_is_change_of_variables(name):
    distribution = DISTRIBUTIONS[name].from_outputs(
        torch.randn(5, 4, generator=torch.Generator().manual_seed(0)).double()
    )
    y = torch.linspace(-1, 1, 5).double()
    np.testing.assert_allclose(
        distribution.rescale(27.0).compute_loss(27 * y, 0), distribution.compute_loss(y, 0) + np.log(27)
    )


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_loss_and_gradients_are_finite_for_extreme_outputs(name):
    outputs = torch.cartesian_prod(*[torch.tensor([-200.0, 0.0, 200.0])] * 4).requires_grad_()
    loss = DISTRIBUTIONS[name].from_outputs(outputs).compute_loss(torch.zeros(len(outputs)), 0.5)
    assert loss.isfinite().all()
    assert torch.autograd.grad(loss.sum(), outputs)[0].isfinite().all()
