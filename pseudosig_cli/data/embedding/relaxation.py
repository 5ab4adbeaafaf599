"""A few quasi-Newton steps on the GFN2-xTB surface, preconditioned by a force field's Hessian."""

from typing import Any

import numpy as np

from pseudosig_cli.array_types import FloatArray
from pseudosig_cli.data.chemistry import BOHR, HARTREE, KCAL_PER_MOL
from pseudosig_cli.tblite_loader import import_tblite

HARTREE_IN_KCAL = HARTREE / KCAL_PER_MOL
ACCURACY = 100.0  # of tblite's self-consistent field
DISPLACEMENT = 1e-4  # Å, for the finite-difference Hessian
MIN_CURVATURE = 10.0  # kcal/mol/Å²; damps torsions, along which a Cartesian step would stretch bonds
MAX_STEP = 0.3  # Å, for any atom
CONVERGED_ENERGY = 0.02  # kcal/mol, the predicted gain of a step


def relax_with_xtb(
    force_field: Any, numbers: list[int], positions: FloatArray, charge: int, step_count: int
) -> FloatArray:
    """Return `positions` [atoms, 3] after up to `step_count` steps, or unchanged if xTB fails.

    `positions` is a minimum of `force_field`. Each step costs one calculation, with the lowest spin.
    """
    import_tblite()
    from tblite.exceptions import TBLiteRuntimeError, TBLiteValueError
    from tblite.interface import Calculator

    inverse_hessian = _compute_inverse_hessian(force_field, positions)
    current = positions
    result = None
    history: tuple[FloatArray, FloatArray] | None = None  # the previous step and gradient
    try:
        unpaired_count = (sum(numbers) - charge) % 2
        calculator = Calculator("GFN2-xTB", np.array(numbers), current / BOHR, charge, unpaired_count, logger=len)
        calculator.set("verbosity", 0)
        calculator.set("accuracy", ACCURACY)
        for _ in range(step_count):
            calculator.update(current / BOHR)
            result = calculator.singlepoint(result)  # restarts from the previous wavefunction
            gradient = result.get("gradient").ravel() * HARTREE_IN_KCAL / BOHR
            if history:
                inverse_hessian = _update_inverse_hessian(inverse_hessian, history[0], gradient - history[1])
            step = -inverse_hessian @ gradient
            predicted_gain = -0.5 * step @ gradient
            step *= MAX_STEP / max(np.linalg.norm(step.reshape(-1, 3), axis=1).max(), MAX_STEP)
            current = current + step.reshape(-1, 3)
            history = step, gradient
            if predicted_gain < CONVERGED_ENERGY:
                break
    except (TBLiteRuntimeError, TBLiteValueError):
        return positions
    return current


def _compute_inverse_hessian(force_field: Any, positions: FloatArray) -> FloatArray:
    def compute_gradient(coordinates: FloatArray) -> FloatArray:
        values = coordinates.tolist()
        force_field.CalcEnergy(values)  # CalcGrad alone would reuse the cached distances
        return np.array(force_field.CalcGrad(values))

    center = positions.ravel()
    gradients = np.array([compute_gradient(row) for row in center + DISPLACEMENT * np.eye(len(center))])
    hessian = (gradients - compute_gradient(center)) / DISPLACEMENT
    curvatures, modes = np.linalg.eigh((hessian + hessian.T) / 2)
    return (modes / (np.abs(curvatures) + MIN_CURVATURE)) @ modes.T


def _update_inverse_hessian(inverse_hessian: FloatArray, step: FloatArray, gradient_change: FloatArray) -> FloatArray:
    """Apply the BFGS update, unless the curvature along `step` is negative."""
    if (curvature := step @ gradient_change) <= 0:
        return inverse_hessian
    projector = np.eye(len(step)) - np.outer(step, gradient_change) / curvature
    return projector @ inverse_hessian @ projector.T + np.outer(step, step) / curvature
