from types import SimpleNamespace

import numpy as np
import pytest

from examples.logistic import LogisticData
from pseudosig_cli.selection.bayesian_linear import GaussianData
from pseudosig_cli.selection.criteria import CriterionConfig, SelectionProblem

MODELS = ((0, 1), (0, 1, 2), (0, 1, 2, 3))


def make_case(family):
    """16 labeled samples, 30 candidates with imperfect pseudo-labels, and three nested models."""
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(46), rng.normal(size=(46, 3))])
    y = X @ [0.2, 1.0, -0.5, 0.3] + rng.normal(scale=0.5, size=46)
    if family == "gaussian":
        noise = dict(zip(MODELS, (0.6, 0.35, 0.25), strict=True))
        data = GaussianData(X[:16].T @ X[:16], X[:16].T @ y[:16], 0.7, noise)
    else:
        y = np.sign(y)
        data = LogisticData(X[:16], y[:16], 1.0)
    pool = X[16:]
    pseudo_labels = y[16:]

    def make_problem(count=30, label_std=None, iid_data=data, y=pseudo_labels, seed=1, **config):
        config = CriterionConfig(**{"models": MODELS} | config)
        return SelectionProblem(data, lambda: iid_data, pool, y, count, config, np.random.default_rng(seed), label_std)

    return SimpleNamespace(
        X=X[:16],
        y=y[:16],
        data=data,
        pool=pool,
        pseudo_labels=pseudo_labels,
        models=MODELS,
        full_model=MODELS[-1],
        make_problem=make_problem,
    )


@pytest.fixture
def gaussian():
    return make_case("gaussian")


@pytest.fixture
def logistic():
    return make_case("logistic")


@pytest.fixture(params=["gaussian", "logistic"])
def case(request):
    return make_case(request.param)
