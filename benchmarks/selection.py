"""How long each selection criterion takes on a large pool of synthetic molecules."""

from itertools import islice
from time import perf_counter

import numpy as np

from benchmarks.measurement import Measurement, Results
from benchmarks.rank_one import select_ppp_sequentially
from benchmarks.session import Session
from pseudosig_cli.config.choices import CRITERION_NAMES, Criterion
from pseudosig_cli.selection.selector import Selector, build_design_matrix

POOL_SIZE = 100_000
FEATURE_COUNT = 128
TRAIN_SIZE = 1_100
VALID_SIZE = 200
SELECTED_COUNT = 5_000
TOP_COUNT = 200
EPISODE_SIZE = 20_000
MAX_SECONDS = {name: 20.0 if name == "gsd" else 5.0 for name in CRITERION_NAMES}


def generate_synthetic_data(count: int) -> tuple[np.ndarray, ...]:
    """Return correlated features, true labels, a network's predictions and a long-tailed ensemble std."""
    rng = np.random.default_rng(0)
    features = np.tanh(rng.normal(size=(count, 24)) @ rng.normal(size=(24, FEATURE_COUNT)) / 4).astype(np.float32)
    signal = features @ rng.normal(size=FEATURE_COUNT) / np.sqrt(FEATURE_COUNT)
    std = 0.05 * rng.lognormal(sigma=0.6, size=count)
    return features, rng.normal(signal, 0.1), rng.normal(signal, std), std


def compute_batch_overlap(selector: Selector, features: np.ndarray, prediction: np.ndarray, count: int) -> float:
    """Return the fraction of PPP's batch that it also selects when the posterior is updated after every row."""
    data, _ = selector.build_datasets()
    X = build_design_matrix(features, selector.feature_mean, selector.projection)
    mean, scale = selector.label_mean_and_scale
    sequence = select_ppp_sequentially(data.fit_posterior(tuple(range(X.shape[1]))), X, (prediction - mean) / scale)
    batch = selector.select_candidates("ppp", count, features, prediction).indices
    return float(np.isin([index for index, _ in islice(sequence, count)], batch).mean())


def measure_selection(session: Session) -> Results:
    features, labels, prediction, std = generate_synthetic_data(POOL_SIZE + TRAIN_SIZE + VALID_SIZE)
    pool = slice(POOL_SIZE)
    labeled = slice(POOL_SIZE, -VALID_SIZE)
    valid = slice(-VALID_SIZE, None)

    start_time = perf_counter()
    selector = Selector.fit(
        (features[labeled], labels[labeled]),
        validation=(features[valid], labels[valid]),
        pool=(features[pool], prediction[pool]),
        selected_indices=np.arange(SELECTED_COUNT),
    )
    yield Measurement(f"fit, pool of {POOL_SIZE:,}", [perf_counter() - start_time], "s")

    cases: list[tuple[str, Criterion, int]] = [(name, name, TOP_COUNT) for name in CRITERION_NAMES]
    cases.append((f"gsd-{EPISODE_SIZE}", "gsd", EPISODE_SIZE))
    for case, name, count in cases:
        start_time = perf_counter()
        result = selector.select_candidates(name, count, features[pool], prediction[pool], ensemble_std=std[pool])
        seconds = perf_counter() - start_time
        yield Measurement(f"{case}, pool of {POOL_SIZE:,}", [seconds], "s", upper_bound=MAX_SECONDS.get(case))
        if name in ("alpha-cut", "gsd"):
            yield Measurement(f"{case}, fallback selections", [int(result.is_fallback.sum())], "rows")

    overlap = compute_batch_overlap(selector, features[:5000], prediction[:5000], 250)
    yield Measurement("ppp, overlap of batch and sequential selection", [100 * overlap], "%")
