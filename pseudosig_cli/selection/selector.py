"""Pseudo-label selection for molecules, with nested Bayesian linear models on a network's pooled features."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pseudosig_cli.array_types import FloatArray, IndexArray
from pseudosig_cli.config.choices import Criterion
from pseudosig_cli.errors import PseudosigError
from pseudosig_cli.linalg import compute_principal_axes
from pseudosig_cli.selection.bayesian_linear import GaussianData, estimate_noise_variances
from pseudosig_cli.selection.criteria import CRITERIA, CriterionConfig, SelectionProblem, SelectionResult, select_top

RealArray = NDArray[np.floating]  # float32 or float64
LabeledFeatures = tuple[RealArray, RealArray]  # features [molecules, width], and labels [molecules] in any unit

PRIOR_PRECISION = 1.0  # λ: a weak prior, since components and labels have a variance near 1
MIN_VALIDATION_SIZE = 10  # below this, the leave-one-out estimate of σ² has the lower variance
MAX_COMPONENT_COUNT = 128
CHUNK_SIZE = 16_384  # molecules in the PCA sample, and in every float64 copy of the features

STORAGE_KEYS = {
    "feature_mean": "centre",
    "projection": "axes",
    "label_mean_and_scale": "label_mean_and_scale",
    "model_sizes": "sizes",
    "noise_variances": "noise",
    "grams": "gram",
    "cross_products": "cross",
}


@dataclass(frozen=True, eq=False)
class Selector:
    """The sufficient statistics of D and D′. They are valid until the network's features change."""

    feature_mean: FloatArray  # [width]
    projection: FloatArray  # [width, components]
    label_mean_and_scale: FloatArray  # [2]
    model_sizes: IndexArray  # [models], design matrix columns of each nested model
    noise_variances: FloatArray  # [models]
    grams: FloatArray  # [2, columns, columns], XᵀX of D and of D′
    cross_products: FloatArray  # [2, columns], Xᵀy of D and of D′

    @classmethod
    def fit(
        cls,
        labeled: LabeledFeatures,
        *,
        validation: LabeledFeatures | None = None,
        pool: LabeledFeatures | None = None,
        selected_indices: ArrayLike = (),
        seed: int = 0,
    ) -> Self:
        """`pool` is the whole pool with its current pseudo-labels, and `selected_indices` are its earlier selections.

        D′ takes as many molecules from a permutation of the pool, so `seed` must be constant throughout a run.
        """
        features, labels = labeled
        if len(labels) < 2:
            raise PseudosigError(f"Selecting pseudo-labels needs at least 2 true labels, not {len(labels)}.")
        _validate_arrays("labeled molecules", *labeled)
        feature_mean, projection = fit_projection(features)
        mean = labels.mean(dtype=np.float64)
        scale = labels.std(dtype=np.float64) or 1.0

        def standardize_samples(name: str, features: RealArray, labels: RealArray) -> tuple[FloatArray, FloatArray]:
            _validate_arrays(name, features, labels)
            return build_design_matrix(features, feature_mean, projection), (labels.astype(np.float64) - mean) / scale

        X, y = standardize_samples("labeled molecules", *labeled)
        holdout = None
        if validation and len(validation[1]) >= MIN_VALIDATION_SIZE:
            holdout = standardize_samples("validation molecules", *validation)
        component_count = projection.shape[1]
        model_sizes = 1 + np.unique([component_count // 4, component_count // 2, component_count])
        noise_variances = estimate_noise_variances((X, y), holdout, model_sizes, PRIOR_PRECISION)
        grams = np.stack([X.T @ X] * 2)
        cross_products = np.stack([X.T @ y] * 2)

        selected_indices = np.asarray(selected_indices, dtype=np.intp)
        if len(selected_indices):
            if pool is None:
                raise ValueError("`selected_indices` index `pool`, which is None")
            random_indices = np.random.default_rng(seed).permutation(len(pool[1]))[: len(selected_indices)]
            for dataset_index, indices in enumerate([selected_indices, random_indices]):
                X, y = standardize_samples("pool", pool[0][indices], pool[1][indices])
                grams[dataset_index] += X.T @ X
                cross_products[dataset_index] += X.T @ y
        projection = np.ascontiguousarray(projection)  # the layout after loading, so that scores are bit-identical
        return cls(
            feature_mean, projection, np.array([mean, scale]), model_sizes, noise_variances, grams, cross_products
        )

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray]) -> Self:
        return cls(**{name: arrays[key] for name, key in STORAGE_KEYS.items()})

    def to_arrays(self) -> dict[str, NDArray]:
        return {key: getattr(self, name) for name, key in STORAGE_KEYS.items()}

    def select_candidates(
        self,
        criterion: Criterion,
        count: int,
        features: RealArray,
        pseudo_labels: RealArray,
        *,
        ensemble_std: RealArray | None = None,
        seed: int = 0,
    ) -> SelectionResult:
        """Return at most `count` candidates, best first.

        `pseudo_labels` and `ensemble_std` are in the unit of the labels passed to `fit`. Scores are standardized.
        """
        if criterion not in CRITERIA:
            raise PseudosigError(f"Unknown criterion {criterion!r}. Choose one of: {', '.join(CRITERIA)}.")
        if count < 0:
            raise PseudosigError(f"Cannot select {count} molecules. The count must not be negative.")
        if count == 0 or len(features) == 0:
            return select_top(0, np.empty(0))
        _validate_arrays("candidates", features, pseudo_labels, *([] if ensemble_std is None else [ensemble_std]))

        mean, scale = self.label_mean_and_scale
        data, iid_data = self.build_datasets()
        problem = SelectionProblem(
            data,
            lambda: iid_data,
            X=build_design_matrix(features, self.feature_mean, self.projection),
            y=(pseudo_labels.astype(np.float64) - mean) / scale,
            count=count,
            config=CriterionConfig(models=tuple(data.noise_variances)),
            rng=np.random.default_rng(seed),
            ensemble_std=None if ensemble_std is None else ensemble_std.astype(np.float64) / scale,
        )
        return CRITERIA[criterion](problem)

    def build_datasets(self) -> list[GaussianData]:
        """Return D and D′."""
        models = [tuple(range(size)) for size in self.model_sizes]
        noise_variances = dict(zip(models, self.noise_variances, strict=True))
        moments = zip(self.grams, self.cross_products, strict=True)
        return [GaussianData(gram, cross_product, PRIOR_PRECISION, noise_variances) for gram, cross_product in moments]


def fit_projection(features: RealArray) -> tuple[FloatArray, FloatArray]:
    """Return the mean and the scaled principal axes: at most one per two molecules, so no model can interpolate."""
    sample = features[:: -(-len(features) // CHUNK_SIZE)].astype(np.float64)
    rounding_variance = np.finfo(np.float32).eps ** 2 * np.vecdot(sample, sample).mean()
    mean = sample.mean(0)
    sample -= mean
    max_count = min(MAX_COMPONENT_COUNT, len(features) // 2)
    variances, axes = compute_principal_axes(sample.T @ sample / len(sample), max_count)
    rank = int(np.sum(variances > rounding_variance))
    signs = np.sign(axes[np.abs(axes[:, :rank]).argmax(0), np.arange(rank)])  # eigenvector signs are arbitrary
    # A common scale makes the prior independent of the feature units, but still shrinks low-variance components.
    scale = np.sqrt(variances[:rank].mean()) if rank else 1.0
    return mean, axes[:, :rank] * signs / scale


def build_design_matrix(features: RealArray, mean: FloatArray, projection: FloatArray) -> FloatArray:
    """Return an intercept column followed by the principal components."""
    X = np.ones((len(features), 1 + projection.shape[1]))
    for start in range(0, len(features), CHUNK_SIZE):
        chunk = slice(start, start + CHUNK_SIZE)
        X[chunk, 1:] = (features[chunk] - mean) @ projection
    return X


def _validate_arrays(name: str, features: RealArray, *columns: RealArray) -> None:
    if any(column.shape != (len(features),) for column in columns):
        raise ValueError(f"Expected one value for each of the {len(features)} rows of the {name}")
    if not all(np.isfinite(array).all() for array in (features, *columns)):
        raise PseudosigError(
            f"Cannot select pseudo-labels: features or labels of the {name} are NaN or infinite. "
            "If training diverged, lower the learning rate."
        )
