import numpy as np
import pytest

from pseudosig_cli.selection.criteria import CRITERIA, compute_statewise_utilities
from pseudosig_cli.selection.dominance import DominanceSolver, compute_min_advantage


def compute_pareto_set(values):
    flat = values.reshape(len(values), -1)
    return {i for i, b in enumerate(flat) if not any((a >= b).all() and (a > b).any() for a in flat)}


def compute_gsd_set(utilities):
    """Compare every ordered pair by linear programs only."""

    def is_dominant(a, b):
        differ = (a.mean(1) != b.mean(1)).any()
        return differ and all(compute_min_advantage(p, q) >= -1e-7 for p, q in zip(a, b, strict=True))

    return {i for i, b in enumerate(utilities) if not any(is_dominant(a, b) for a in utilities)}


def solve_gsd_set(utilities):
    order = np.argsort(-np.log(utilities.mean(2)).sum((1, 2)))
    return set(order[DominanceSolver().find_undominated(utilities[order])[0]])


def test_min_advantage_is_invariant_to_state_order():
    a = np.array([[0.9, 0.8], [0.2, 0.3]])
    assert compute_min_advantage(a, a[::-1] - 0.05) >= -1e-7
    assert compute_min_advantage(a[::-1] - 0.05, a) < -0.01


def test_min_advantage_uses_cardinal_constraints():
    # A gain of 0.5 outweighs a loss of 0.1, which the ordinal constraints alone do not imply.
    assert compute_min_advantage(np.array([[0.1], [1.0]]), np.array([[0.2], [0.5]])) >= -1e-7
    # A higher mean is not enough: φ(0.3) may be as high as ½, against the lottery's ⅓.
    lottery = np.array([[0.0], [0.0], [1.0]])
    constant = np.full((3, 1), 0.3)
    assert compute_min_advantage(lottery, constant) == pytest.approx(1 / 3 - 1 / 2)


def test_gsd_is_between_pareto_sets_and_matches_all_pairs(gaussian):
    config = {"use_credal_set": False, "fill_count": False, "state_count": 4}
    utilities, _ = compute_statewise_utilities(gaussian.make_problem(**config))
    expected = compute_gsd_set(utilities)
    assert compute_pareto_set(utilities.mean(2)) < expected < compute_pareto_set(utilities)
    assert set(CRITERIA["gsd"](gaussian.make_problem(**config)).indices) == expected


def test_gsd_set_grows_with_priors(gaussian):
    utilities, _ = compute_statewise_utilities(gaussian.make_problem(state_count=4))
    one, three, nine = (solve_gsd_set(utilities[:, :priors]) for priors in (1, 3, 9))
    assert one <= three <= nine and one < nine
    assert solve_gsd_set(utilities[:12, :3]) == compute_gsd_set(utilities[:12, :3])


def test_equal_candidates_are_undominated():
    assert solve_gsd_set(np.full((3, 1, 4, 2), 0.5)) == {0, 1, 2}


def test_dominated_candidates_are_marked_as_fallback(case):
    undominated = CRITERIA["gsd"](case.make_problem(use_credal_set=False, fill_count=False)).indices.tolist()
    filled = CRITERIA["gsd"](case.make_problem(use_credal_set=False))
    assert len(undominated) < len(set(filled.indices)) == 30
    assert filled.indices[: len(undominated)].tolist() == undominated == filled.indices[~filled.is_fallback].tolist()


def test_gsd_processes_multiple_shortlists(case):
    result = CRITERIA["gsd"](case.make_problem(count=8, shortlist_size=3))
    assert len(result.indices) == 8 and not result.is_fallback.any()


def test_exhausted_budget_marks_untested_candidates(logistic, monkeypatch):
    config = {"use_credal_set": False, "fill_count": False}
    exact = set(CRITERIA["gsd"](logistic.make_problem(**config)).indices)
    monkeypatch.setattr("pseudosig_cli.selection.dominance.linprog", pytest.fail)
    result = CRITERIA["gsd"](logistic.make_problem(max_linear_programs=0, **config))
    assert (
        set(result.indices)
        == compute_pareto_set(compute_statewise_utilities(logistic.make_problem(**config))[0])
        > exact
    )
    assert set() < set(result.indices[~result.is_fallback]) <= exact
