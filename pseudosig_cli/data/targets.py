"""What a model predicts, and the scaling of its labels to unit variance."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from pseudosig_cli.array_types import FloatArray
from pseudosig_cli.data.chemistry import MAX_ATOMIC_NUMBER
from pseudosig_cli.data.io.unit_parsing import CONVERSION_HINT, convert_unit, describe_unit, is_convertible
from pseudosig_cli.data.rows import Rows, Scope
from pseudosig_cli.errors import PseudosigError

MAX_EXTENSIVE_RESIDUAL_RATIO = 0.7
SOURCE_UNIT = "source"  # the value of --unit that selects each target's display unit
MIN_ELEMENT_SCALE_COUNT = 20  # distinct labels; an element with fewer takes the scale of all elements together


@dataclass(frozen=True)
class TargetSpec:
    name: str
    unit: str = ""
    level: str = ""  # level of theory, where known
    scope: Scope = "molecule"
    loss_weight: float = 1.0
    source_unit: str = ""  # as in Label

    @property
    def display_unit(self) -> str:
        """The unit of summaries: the one that the labels came in."""
        return self.source_unit or self.unit

    def format_error(self, error: float) -> str:
        """Format a difference of stored values in the display unit."""
        return f"{convert_unit(error, self.unit, self.source_unit, 'difference'):.4g} {self.display_unit}".rstrip()


def resolve_output_units(targets: Sequence[TargetSpec], unit: str | None) -> list[str]:
    """Return the unit of each target under `--unit`, which leaves targets of another quantity unchanged."""
    if not unit or unit == SOURCE_UNIT:
        return [target.display_unit if unit else target.unit for target in targets]
    if not any(is_convertible(target.unit, unit) for target in targets):
        units = ", ".join(f"{target.name} {describe_unit(target.unit)}" for target in targets)
        raise PseudosigError(f"--unit {unit} fits no target: {units}. {CONVERSION_HINT}")
    return [unit if is_convertible(target.unit, unit) else target.unit for target in targets]


@dataclass(frozen=True)
class LabelScaler:
    """label = composition · element_offsets + shift + scale · standardized. In float64, for total energies.

    A `composition` [molecules, elements] counts the atoms of each element. An atom's label has instead the offset
    and the scale of its element.
    """

    element_offsets: FloatArray  # [elements]; zero unless the label is extensive
    shift: FloatArray  # scalar
    scale: FloatArray  # scalar
    element_scales: FloatArray | None = None  # [elements], for atom labels; NaN for elements without any

    @classmethod
    def fit(cls, composition: NDArray[np.integer], labels: FloatArray, extensive: bool) -> Self:
        offsets = np.zeros(composition.shape[1])
        if extensive:
            is_present = composition.any(axis=0)
            offsets[is_present] = np.linalg.lstsq(composition[:, is_present].astype(float), labels)[0]
        residuals = labels - composition @ offsets
        return cls(offsets, np.array(residuals.mean()), np.array(_compute_scale(residuals, labels)))

    @classmethod
    def fit_atoms(cls, numbers: NDArray[np.uint8], labels: FloatArray) -> Self:
        counts = np.bincount(numbers, minlength=MAX_ATOMIC_NUMBER + 1)
        offsets = np.bincount(numbers, labels, len(counts)) / counts.clip(1)
        residuals = labels - offsets[numbers]
        pooled_scale = _compute_scale(residuals, labels)
        scales = np.where(counts > 0, pooled_scale, np.nan)
        for number in np.flatnonzero(counts):
            if len(np.unique(labels[numbers == number])) >= MIN_ELEMENT_SCALE_COUNT:
                scales[number] = _compute_scale(residuals[numbers == number], labels)
        return cls(offsets, np.array(0.0), np.array(pooled_scale), scales)

    @property
    def is_extensive(self) -> bool:
        return self.element_scales is None and bool(self.element_offsets.any())

    def get_row_scaling(self, rows: Rows) -> tuple[FloatArray, FloatArray]:
        """Return the baseline and the scale of each row."""
        if self.element_scales is not None:
            return self.element_offsets[rows.atom_numbers], self.element_scales[rows.atom_numbers]
        return self.compute_baseline(rows.molecules.composition)[rows.indices], np.full(len(rows), self.scale)

    def compute_baseline(self, composition: NDArray[np.integer]) -> FloatArray:
        elements = np.flatnonzero(self.element_offsets)
        return composition[:, elements] @ self.element_offsets[elements] + self.shift

    def standardize(self, composition: NDArray[np.integer], labels: FloatArray) -> FloatArray:
        return (labels - self.compute_baseline(composition)) / self.scale

    def destandardize(self, composition: NDArray[np.integer], standardized: FloatArray) -> FloatArray:
        return self.compute_baseline(composition) + self.scale * standardized


def _compute_scale(residuals: FloatArray, labels: FloatArray) -> float:
    """If the offsets explain the `labels` in full, the `residuals` are rounding errors."""
    return float(residuals.std()) if residuals.std() > 1e-12 * np.abs(labels).max() else 1.0


def is_extensive(composition: NDArray[np.integer], labels: FloatArray) -> bool:
    """Return whether `labels` grow with size: atom counts explain them far better than atom fractions do."""
    counts = composition[:, composition.any(axis=0)].astype(float)
    count_residual, fraction_residual = (
        float(np.std(labels - inputs @ np.linalg.lstsq(inputs, labels)[0]))
        for inputs in (counts, counts / counts.sum(axis=1, keepdims=True))
    )
    return count_residual < MAX_EXTENSIVE_RESIDUAL_RATIO * fraction_residual - 1e-12 * np.abs(labels).max()


def compute_offset_leverage(composition: NDArray[np.integer]) -> FloatArray:
    """Return the diagonal [molecules] of the hat matrix of the per-element offsets."""
    counts = composition[:, composition.any(axis=0)].astype(float)
    return (counts * np.linalg.pinv(counts).T).sum(axis=1)
