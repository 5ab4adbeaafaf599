"""PPP one sample at a time for a Gaussian posterior, at O(Nd) per sample where a refit costs O(Nd²)."""

from collections.abc import Iterator

import numpy as np

from pseudosig_cli.array_types import FloatArray
from pseudosig_cli.selection.bayesian_linear import GaussianPosterior, compute_normal_log_density


def select_ppp_sequentially(posterior: GaussianPosterior, X: FloatArray, y: FloatArray) -> Iterator[tuple[int, float]]:
    """Yield the index and score of the best remaining sample, then add it to D. The pseudo-labels `y` are fixed."""
    pool, _ = posterior.basis.project_samples(X)
    covariance = np.diag(posterior.weight_variances)  # A⁻¹
    mean = posterior.predict(X)
    variance = posterior.predict_variance(X)
    is_remaining = np.ones(len(X), dtype=bool)
    while is_remaining.any():
        scores = np.where(is_remaining, compute_normal_log_density(y, mean, variance), -np.inf)
        index = int(scores.argmax())
        yield index, float(scores[index])

        is_remaining[index] = False
        gain = covariance @ pool[index]
        overlap = pool @ gain
        covariance -= np.outer(gain, gain) / variance[index]
        mean += overlap * (y[index] - mean[index]) / variance[index]
        variance -= overlap**2 / variance[index]
