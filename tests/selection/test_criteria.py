import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import norm

from pseudosig_cli.config.choices import CRITERION_NAMES
from pseudosig_cli.selection.criteria import CRITERIA, compute_log_regret, select_top


def get_scores(name, problem):
    """Return a criterion's scores in the pool's order."""
    result = CRITERIA[name](problem)
    return result.scores[np.argsort(result.indices)]


def test_criterion_names_match_and_import_without_numpy():
    assert tuple(CRITERIA) == CRITERION_NAMES
    code = "import sys, pseudosig_cli.config.choices; sys.exit('numpy' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_select_top_breaks_ties_by_index():
    assert select_top(3, np.array([1.0, 2.0, 1.0, 2.0])).indices.tolist() == [1, 3, 0]


def test_random_is_determined_by_seed(gaussian):
    first, repeated, other = (CRITERIA["random"](gaussian.make_problem(seed=s)).indices.tolist() for s in (1, 1, 2))
    assert first == repeated != other


def test_confidence_is_negative_std_for_regression(gaussian):
    label_std = np.linspace(1, 0.1, 30)
    assert_allclose(get_scores("confidence", gaussian.make_problem(label_std=label_std)), -label_std)
    means = [gaussian.data.fit_posterior(model).predict(gaussian.pool) for model in gaussian.models]
    assert_allclose(get_scores("confidence", gaussian.make_problem()), -np.std(means, axis=0))


def test_confidence_ranks_by_probability_for_classification(logistic):
    logits = logistic.pseudo_labels * (logistic.pool @ logistic.data.fit_posterior(logistic.full_model).mode)
    assert_array_equal(CRITERIA["confidence"](logistic.make_problem()).indices, np.argsort(-logits))


def test_ppp_of_posterior_mean_ranks_by_variance(gaussian):
    posterior = gaussian.data.fit_posterior(gaussian.full_model)
    result = CRITERIA["ppp"](gaussian.make_problem(y=posterior.predict(gaussian.pool)))
    assert_array_equal(result.indices, np.argsort(posterior.predict_variance(gaussian.pool)))


@pytest.mark.parametrize("name", ["multi-model", "occam"])
def test_single_model_reduces_to_ppp(case, name):
    single_model = CRITERIA[name](case.make_problem(models=(case.full_model,)))
    ppp = CRITERIA["ppp"](case.make_problem())
    assert_array_equal(single_model.indices, ppp.indices)
    assert_allclose(single_model.scores, ppp.scores)


def test_multi_model_is_mean_of_ppp(case):
    model_scores = [get_scores("ppp", case.make_problem(models=(model,))) for model in case.models]
    assert_allclose(get_scores("multi-model", case.make_problem()), np.mean(model_scores, axis=0))


def test_occam_filters_from_largest_model(gaussian):
    model_scores = [get_scores("ppp", gaussian.make_problem(models=(model,))) for model in gaussian.models]
    tiers = [0] * 30
    survivors = range(30)
    for s in reversed(model_scores):
        survivors = [index for index in survivors if s[index] >= np.median(s)]
        for index in survivors:
            tiers[index] += 1
    expected = sorted(range(30), key=lambda index: (-tiers[index], -model_scores[-1][index]))
    assert CRITERIA["occam"](gaussian.make_problem()).indices.tolist() == expected
    assert (
        CRITERIA["occam"](
            gaussian.make_problem(models=(gaussian.full_model,), nested_models=gaussian.models)
        ).indices.tolist()
        == expected
    )
    assert expected != np.argsort(-model_scores[-1]).tolist()


@pytest.mark.parametrize("name", ["multi-label", "multi-label-log"])
def test_multi_label_with_zero_std_reduces_to_ppp(gaussian, name):
    assert_allclose(
        get_scores(name, gaussian.make_problem(label_std=np.zeros(30))), get_scores("ppp", gaussian.make_problem())
    )


@pytest.mark.parametrize(("ratio", "error"), [(0.3, 1e-5), (1, 1e-5), (2, 1e-5), (4, 1e-5), (8, 0.05)])
def test_multi_label_quadrature_matches_closed_form(gaussian, ratio, error):
    posterior = gaussian.data.fit_posterior(gaussian.full_model)
    mean = posterior.predict(gaussian.pool)
    variance = posterior.predict_variance(gaussian.pool)
    label_std = ratio * np.sqrt(variance)
    expected = norm.logpdf(gaussian.pseudo_labels, mean, np.sqrt(variance + label_std**2))
    assert_allclose(get_scores("multi-label", gaussian.make_problem(label_std=label_std)), expected, atol=error)


def test_multi_label_and_log_form_rank_oppositely_for_classification(logistic):
    posterior = logistic.data.fit_posterior(logistic.full_model)
    problem = logistic.make_problem(y=posterior.predict(logistic.pool))
    certainty = get_scores("ppp", problem)
    assert np.corrcoef(get_scores("multi-label", problem), certainty)[0, 1] > 0.9
    assert np.corrcoef(get_scores("multi-label-log", problem), certainty)[0, 1] < -0.8


def test_multi_data_is_minimum_over_datasets(case):
    ppp_scores = get_scores("ppp", case.make_problem())
    assert_allclose(get_scores("multi-data", case.make_problem()), ppp_scores, atol=1e-6)
    iid_data = case.data.add_samples(case.pool[:8], case.pseudo_labels[:8])
    other = iid_data.fit_posterior(case.full_model).compute_log_predictive(case.pool, case.pseudo_labels)
    assert (other < ppp_scores).any() and (other > ppp_scores).any()
    assert_allclose(
        get_scores("multi-data", case.make_problem(iid_data=iid_data)), np.minimum(ppp_scores, other), atol=1e-6
    )


def test_alpha_cut_shrinks_with_alpha(case):
    results = [CRITERIA["alpha-cut"](case.make_problem(alpha=alpha)) for alpha in (0.1, 0.5, 0.95)]
    loose, middle, tight = (set(result.indices[~result.is_fallback]) for result in results)
    assert set() < tight < middle <= loose


def test_alpha_cut_uses_worst_prior_and_ranks_empty_cuts_last(case):
    regret, s = compute_log_regret(case.make_problem())
    keys = []
    for index in range(30):
        cut = [s[prior, index] for prior in range(len(s)) if np.exp(regret[prior, index]) <= 1 / 0.7]
        keys.append((False, -min(cut)) if cut else (True, regret[:, index].min()))
    result = CRITERIA["alpha-cut"](case.make_problem(alpha=0.7))
    assert result.indices.tolist() == sorted(range(30), key=keys.__getitem__)
    assert result.is_fallback.tolist() == [keys[index][0] for index in result.indices]
    assert 0 < result.is_fallback.sum() < 30


def test_alpha_cut_bounds_regret_of_proposition_2(gaussian):
    """sup over labels j and models k of E[u_jk / u_hh], under the posterior that includes the candidate."""
    rng = np.random.default_rng(0)
    alpha = 0.5
    regret, _ = compute_log_regret(gaussian.make_problem())
    x = gaussian.pool[:2]
    y = gaussian.pseudo_labels[:2]
    case_count = 0
    for prior_index, index in np.argwhere(regret[:, :2] <= -np.log(alpha)):
        prior = gaussian.data.credal_set[prior_index]
        updated_posterior = gaussian.data.add_samples(x[[index]], y[[index]]).fit_posterior(gaussian.full_model, prior)
        ppp_scores = updated_posterior.compute_log_likelihood(x, y, updated_posterior.sample_parameters(40_000, rng))[
            index
        ]
        ratios = []
        for model in gaussian.models:
            alternative = gaussian.data.fit_posterior(model, prior)
            theta = alternative.sample_parameters(40_000, rng)
            for label in (y, alternative.predict(x), alternative.predict(x) + 0.3):
                ratios.append(np.exp(alternative.compute_log_likelihood(x, label, theta)[index] - ppp_scores).mean())
        assert max(ratios) == pytest.approx(np.exp(regret[prior_index, index]), rel=0.03)
        assert max(ratios) <= 1.03 / alpha
        case_count += 1
    assert case_count >= 5
