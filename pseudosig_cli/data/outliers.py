"""Finding labels that are too extreme to be real, such as one that lost its decimal point."""

import numpy as np
from numpy.typing import NDArray

from pseudosig_cli.array_types import BoolArray, FloatArray, IndexArray
from pseudosig_cli.data.targets import LabelScaler

# Deviations are multiples of the distance from the median to this quantile, which a tenth of bad labels cannot move.
SCALE_QUANTILE = 0.9
MAX_LINEAR_DEVIATION = 15.0  # 25 standard deviations of a normal distribution
MAX_LOG_DEVIATION = 5.0  # the largest of 100,000 log-normal values is at about 3.4
MIN_DISTINCT_COUNT = 10
MAX_EXTENSIVE_RATIO = 5.0  # of a label to what its composition predicts
ATOMIC_ENERGY_EXPONENT = 2.4  # an atom's total energy is proportional to Z to this power


def find_outliers(composition: NDArray[np.integer], labels: FloatArray) -> IndexArray:
    """Return the indices of impossible `labels`, given the element counts `composition` [molecules, elements].

    A label must be extreme on both a linear and a logarithmic scale, so heavy-tailed labels pass.
    """
    distinct = np.unique(labels)  # repeated values, such as zeros, must not shrink the scale
    if len(distinct) < MIN_DISTINCT_COUNT:
        return np.empty(0, np.int64)
    median = np.median(distinct)
    linear_scale = np.quantile(np.abs(distinct - median), SCALE_QUANTILE, method="lower")
    magnitudes = np.abs(distinct[distinct != 0])
    log_median, log_quantile = np.log(np.quantile(magnitudes, [0.5, SCALE_QUANTILE], method="lower"))
    # Labels of one sign and similar magnitude are extreme on the small side too.
    log_deviations = np.abs(np.log(np.abs(labels) + 1e-300) - log_median)
    is_extreme = np.abs(labels - median) > MAX_LINEAR_DEVIATION * linear_scale
    log_scale = (log_quantile - log_median) * (1 + MIN_DISTINCT_COUNT / len(distinct))  # few values underestimate it
    is_extreme &= log_deviations > MAX_LOG_DEVIATION * log_scale
    if is_extreme.any():
        is_extreme &= ~_is_explained_by_composition(composition, labels, ~is_extreme)
    return np.flatnonzero(is_extreme)


def find_atom_outliers(numbers: NDArray[np.uint8], labels: FloatArray) -> IndexArray:
    """Return the indices of `labels` that are impossible among those of atoms of the same element."""
    groups = [np.flatnonzero(numbers == number) for number in np.unique(numbers)]
    outliers = [group[find_outliers(np.ones((len(group), 1), int), labels[group])] for group in groups]
    return np.sort(np.concatenate(outliers))


def _is_explained_by_composition(
    composition: NDArray[np.integer], labels: FloatArray, is_typical: BoolArray
) -> BoolArray:
    """The total energy of a much larger or smaller molecule, or of one with a heavy element, is extreme and real."""
    scaler = LabelScaler.fit(composition[is_typical], labels[is_typical], extensive=True)
    baseline = scaler.compute_baseline(composition)
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = labels / baseline
    is_predicted = (ratios > 1 / MAX_EXTENSIVE_RATIO) & (ratios < MAX_EXTENSIVE_RATIO)
    is_total_energy = scaler.scale < 1e-2 * np.abs(labels[is_typical]).mean()
    # An element without a fitted offset adds between nothing (a large core potential) and its all-electron energy.
    atomic_energies = np.arange(composition.shape[1]).clip(1) ** ATOMIC_ENERGY_EXPONENT
    atomic_energies *= np.abs(scaler.element_offsets / atomic_energies).max()  # in the unit of `labels`
    new_element_energies = composition @ (atomic_energies * ~composition[is_typical].any(axis=0))
    sign = np.sign(np.median(labels[is_typical]))
    is_within_bounds = (sign * labels > sign * baseline / MAX_EXTENSIVE_RATIO) & (
        sign * labels < MAX_EXTENSIVE_RATIO * (sign * baseline + new_element_energies)
    )
    return is_predicted | (is_total_energy & (new_element_energies > 0) & is_within_bounds)
