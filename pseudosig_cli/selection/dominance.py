"""Generalized stochastic dominance (GSD) between candidates whose utility has one dimension per model.

A candidate's utilities are [priors, states, models]. States are equally probable and common to all candidates.
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import linprog

from pseudosig_cli.array_types import BoolArray, FloatArray

DOMINANCE_TOLERANCE = 1e-7


def compute_min_advantage(a: FloatArray, b: FloatArray) -> float:
    """Minimize E φ(a) − E φ(b) over representations φ of the preference system; a and b are [states, models].

    φ is constrained on this pair's outcomes only, which allows false negatives but no false positives.
    """
    outcomes = np.vstack([a, b])
    points = np.vstack([outcomes, outcomes.min(0), outcomes.max(0)])
    phi = np.eye(len(points))  # one variable per point

    better, worse = _find_ordered_pairs(points)
    ordinal = phi[better] - phi[worse]  # φ(p) ≥ φ(q) where p ≥ q
    larger, smaller = _find_ordered_pairs(points[better] - points[worse])
    cardinal = ordinal[larger] - ordinal[smaller]  # φ(p) − φ(q) ≥ φ(r) − φ(t) where p − q ≥ r − t ≥ 0

    constraints = np.vstack([ordinal, cardinal])
    objective = phi[: len(a)].mean(0) - phi[len(a) : len(outcomes)].mean(0)
    bounds = [(0, 1)] * len(outcomes) + [(0, 0), (1, 1)]
    result = linprog(objective, -constraints, np.zeros(len(constraints)), bounds=bounds)
    if not result.success:
        raise ArithmeticError(f"The linear program for stochastic dominance failed: {result.message}")
    return float(result.fun)


def _find_ordered_pairs(points: FloatArray) -> tuple[np.ndarray, ...]:
    """Return the indices i ≠ j with points[i] ≥ points[j] in every component."""
    return np.nonzero((points[:, None] >= points).all(2) & ~np.eye(len(points), dtype=bool))


@dataclass
class DominanceSolver:
    """Finds undominated candidates within a budget of linear programs."""

    remaining_programs: float = np.inf

    def find_undominated(self, utilities: FloatArray) -> tuple[BoolArray, BoolArray]:
        """Return masks of the retained candidates, and of those retained only because the budget was exhausted.

        `utilities` must be sorted with dominators first: each is compared only with earlier retained candidates.
        """
        means = utilities.mean(2).reshape(len(utilities), -1)
        is_no_worse = (means[:, None] >= means).all(2)
        is_better = is_no_worse & ~is_no_worse.T  # necessary for dominance: every linear φ is a representation
        is_retained = np.zeros(len(utilities), dtype=bool)
        is_untested = np.zeros(len(utilities), dtype=bool)
        for index, utility in enumerate(utilities):
            possible_dominators = utilities[is_retained & is_better[:, index]]
            if (possible_dominators >= utility).all(axis=(1, 2, 3)).any():  # sufficient: every φ is monotone
                continue
            is_retained[index] = True
            for other in possible_dominators:
                if self.remaining_programs <= 0:
                    is_untested[index] = True
                    break
                if self._is_dominant(other, utility):
                    is_retained[index] = False
                    break
        return is_retained, is_untested

    def _is_dominant(self, a: FloatArray, b: FloatArray) -> bool:
        """Return whether `a` dominates `b` under every prior."""
        for a_states, b_states in zip(a, b, strict=True):
            if not (a_states >= b_states).all():
                self.remaining_programs -= 1
                if compute_min_advantage(a_states, b_states) < -DOMINANCE_TOLERANCE:
                    return False
        return True
