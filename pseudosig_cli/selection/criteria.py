"""The poster's selection criteria, for any model family.

Below, s_k = log p(ŷ | x, D, M_k). Every model scores the same pseudo-label ŷ, and higher is better. D holds the
labels and the earlier selections. For regression, the models are those of `selector`, and the priors and the noise
are those of `bayesian_linear`. The poster leaves room for interpretation:

- `ppp` ranks by the evidence of D with the candidate, since the poster's expectation would count D twice.
- `alpha-cut` conditions every term on D. Its regret bound holds only with the supremum outside the expectation.
- `gsd` compares a few posterior samples, so it can miss a dominance, and on a large pool it mostly follows its
  shortlists' order.
- A batch is selected under one posterior. `python -m benchmarks selection` compares that with sequential selection.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from pseudosig_cli.array_types import BoolArray, FloatArray, IndexArray
from pseudosig_cli.config.choices import Criterion
from pseudosig_cli.selection.bayesian_linear import CENTRAL_PRIOR, FeatureSubset, LabeledData, Posterior
from pseudosig_cli.selection.dominance import DominanceSolver

QUADRATURE_TOLERANCE = 1e-6


@dataclass(frozen=True)
class CriterionConfig:
    models: tuple[FeatureSubset, ...]  # M_1 … M_K; the last is the working model
    nested_models: tuple[FeatureSubset, ...] = ()  # for `occam`, smallest first, if `models` are not nested
    occam_quantile: float = 0.5  # of the pool's scores, which a candidate must reach to pass a model
    alpha: float = 0.5  # the α-cut bounds the regret by 1/α
    state_count: int = 6  # GSD: posterior samples per model
    shortlist_size: int = 200  # GSD: candidates that are compared pairwise
    max_linear_programs: int = 1500  # GSD: per round
    use_credal_set: bool = True  # GSD: require dominance under every prior, not only the central one
    fill_count: bool = True  # GSD: process further shortlists until `count` candidates are selected


@dataclass(frozen=True, eq=False)
class SelectionProblem:
    """One round of selection: add `count` of the candidates X, with pseudo-labels y, to D."""

    data: LabeledData  # D
    get_iid_data: Callable[[], LabeledData]  # D′: D with randomly sampled instead of selected pseudo-labels
    X: FloatArray
    y: FloatArray
    count: int
    config: CriterionConfig
    rng: np.random.Generator
    ensemble_std: FloatArray | None = None

    @cached_property
    def posterior(self) -> Posterior:
        """The posterior of the working model M_K."""
        return self.data.fit_posterior(self.config.models[-1])

    @cached_property
    def label_std(self) -> FloatArray:
        """τ: the standard deviation of each pseudo-label over an ensemble or, without one, over the K models."""
        if self.ensemble_std is not None:
            return self.ensemble_std
        return np.std([self.data.fit_posterior(model).predict(self.X) for model in self.config.models], axis=0)


class SelectionResult(NamedTuple):
    """The selected candidates, by descending tier, then descending score, then ascending index."""

    indices: IndexArray
    scores: FloatArray
    tiers: IndexArray  # all 0, except for `occam`, `alpha-cut` and `gsd`
    is_fallback: BoolArray  # selected without the guarantee of `alpha-cut` or `gsd`


def select_top(
    count: int, scores: FloatArray, tiers: IndexArray | None = None, is_fallback: BoolArray | None = None
) -> SelectionResult:
    tiers = np.zeros(len(scores), dtype=np.intp) if tiers is None else tiers
    is_fallback = np.zeros(len(scores), dtype=bool) if is_fallback is None else is_fallback
    indices = np.lexsort((-scores, -tiers))[:count]
    return SelectionResult(indices, scores[indices], tiers[indices], is_fallback[indices])


def select_randomly(problem: SelectionProblem) -> SelectionResult:
    return select_top(problem.count, problem.rng.random(len(problem.X)))


def select_by_confidence(problem: SelectionProblem) -> SelectionResult:
    """Rank by the expected distance from ŷ to the label: −τ or, for two classes, the order of the probabilities."""
    labels, weights = problem.posterior.compute_alternative_labels(problem.X, problem.y, problem.label_std)
    return select_top(problem.count, -np.sqrt(np.sum(weights * (labels - problem.y) ** 2, axis=0)))


def select_by_ppp(problem: SelectionProblem) -> SelectionResult:
    """Rank by the pseudo posterior predictive s_K: the Bayes action of Proposition 1."""
    return select_top(problem.count, problem.posterior.compute_log_predictive(problem.X, problem.y))


def compute_model_scores(problem: SelectionProblem, models: Sequence[FeatureSubset]) -> FloatArray:
    """Return (s_1 … s_K), [models, candidates]."""
    return np.array(
        [problem.data.fit_posterior(model).compute_log_predictive(problem.X, problem.y) for model in models]
    )


def select_by_multi_model(problem: SelectionProblem) -> SelectionResult:
    return select_top(problem.count, compute_model_scores(problem, problem.config.models).mean(0))


def select_by_occam(problem: SelectionProblem) -> SelectionResult:
    """Reversed Occam's razor: filter by successively smaller models. The tier is the number of models passed."""
    scores = compute_model_scores(problem, problem.config.nested_models or problem.config.models)[::-1]
    has_passed = scores >= np.quantile(scores, problem.config.occam_quantile, axis=1, keepdims=True)
    return select_top(problem.count, scores[0], tiers=has_passed.cumprod(0).sum(0))


def select_by_multi_label(problem: SelectionProblem) -> SelectionResult:
    """Rank by log Σ_j w_j p(ỹ_j | x, D) over the candidate's possible labels ỹ_j."""
    posterior = problem.posterior
    labels, weights = posterior.compute_alternative_labels(
        problem.X, problem.y, problem.label_std, QUADRATURE_TOLERANCE
    )
    return select_top(problem.count, logsumexp(posterior.compute_log_predictive(problem.X, labels), b=weights, axis=0))


def select_by_multi_label_log(problem: SelectionProblem) -> SelectionResult:
    """Rank by unweighted log predictives, as in the authors' code. With two classes, the least certain is first."""
    labels, _ = problem.posterior.compute_alternative_labels(problem.X, problem.y, problem.label_std)
    return select_top(problem.count, problem.posterior.compute_log_predictive(problem.X, labels).mean(0))


def select_by_multi_data(problem: SelectionProblem) -> SelectionResult:
    """Rank by the minimum of s_K on D, which has selection bias, and on D′, which has none."""
    posteriors = problem.posterior, problem.get_iid_data().fit_posterior(problem.config.models[-1])
    scores = [posterior.compute_log_predictive(problem.X, problem.y) for posterior in posteriors]
    return select_top(problem.count, np.minimum(*scores))


def compute_log_regret(problem: SelectionProblem) -> tuple[FloatArray, FloatArray]:
    """Return ρ, the margin of the best model and label over s_K, and s_K; each [priors, candidates]."""
    X = problem.X
    scores = []
    max_scores = []
    for prior in problem.data.credal_set:
        posteriors = [problem.data.fit_posterior(model, prior) for model in problem.config.models]
        scores.append(posteriors[-1].compute_log_predictive(X, problem.y))
        mode_scores = [posterior.compute_log_predictive(X, posterior.predict(X)) for posterior in posteriors]
        max_scores.append(np.max(mode_scores, axis=0))
    return np.subtract(max_scores, scores).clip(min=0), np.array(scores)


def select_by_alpha_cut(problem: SelectionProblem) -> SelectionResult:
    """Rank by the minimum of s_K over Π_α, the priors whose regret is at most 1/α (Proposition 2).

    Candidates with an empty Π_α come last, by ascending regret.
    """
    log_regret, prior_scores = compute_log_regret(problem)
    is_in_cut = log_regret <= -np.log(problem.config.alpha)
    is_guaranteed = is_in_cut.any(0)
    scores = np.where(is_guaranteed, prior_scores.min(0, where=is_in_cut, initial=np.inf), -log_regret.min(0))
    return select_top(problem.count, scores, is_guaranteed.astype(np.intp), ~is_guaranteed)


def compute_statewise_utilities(problem: SelectionProblem) -> tuple[FloatArray, FloatArray]:
    """Return the likelihoods of ŷ, [candidates, priors, states, models], and each candidate's Σ log mean."""
    config = problem.config
    priors = problem.data.credal_set if config.use_credal_set else [CENTRAL_PRIOR]
    utilities = np.empty((len(priors), len(config.models), config.state_count, len(problem.X)))
    scores = np.zeros(len(problem.X))
    for model_index, model in enumerate(config.models):
        seed = problem.rng.integers(2**63)  # common random numbers, so that priors do not differ by sampling noise
        for prior_index, prior in enumerate(priors):
            posterior = problem.data.fit_posterior(model, prior)
            theta = posterior.sample_parameters(config.state_count, np.random.default_rng(seed))
            log_likelihoods = np.ascontiguousarray(posterior.compute_log_likelihood(problem.X, problem.y, theta).T)
            utilities[prior_index, model_index] = np.exp(log_likelihoods)
            scores += np.logaddexp.reduce(log_likelihoods) - np.log(len(theta))  # an outlier's likelihoods underflow
    return utilities.transpose(3, 0, 2, 1), scores


def select_by_gsd(problem: SelectionProblem) -> SelectionResult:
    """Select the candidates that are undominated within their shortlist, then dominated ones up to `count`."""
    config = problem.config
    utilities, scores = compute_statewise_utilities(problem)
    order = np.argsort(-scores, kind="stable")  # a candidate precedes all that it dominates
    solver = DominanceSolver(config.max_linear_programs)
    is_retained = np.zeros(len(order), dtype=bool)
    is_untested = np.zeros(len(order), dtype=bool)
    for start in range(0, len(order), config.shortlist_size):
        shortlist = order[start : start + config.shortlist_size]
        is_retained[shortlist], is_untested[shortlist] = solver.find_undominated(utilities[shortlist])
        if is_retained.sum() >= problem.count or not config.fill_count:
            break
    count = problem.count if config.fill_count else min(problem.count, int(is_retained.sum()))
    return select_top(count, scores, is_retained.astype(np.intp), is_untested | ~is_retained)


CRITERIA: dict[Criterion, Callable[[SelectionProblem], SelectionResult]] = {
    "random": select_randomly,
    "confidence": select_by_confidence,
    "ppp": select_by_ppp,
    "multi-model": select_by_multi_model,
    "occam": select_by_occam,
    "multi-label": select_by_multi_label,
    "multi-label-log": select_by_multi_label_log,
    "multi-data": select_by_multi_data,
    "alpha-cut": select_by_alpha_cut,
    "gsd": select_by_gsd,
}
