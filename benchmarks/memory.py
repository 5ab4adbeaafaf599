"""Peak resident memory of whole commands, and how it and their time grow with the input."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import commands, workloads
from benchmarks.commands import ResourceUsage
from benchmarks.measurement import Measurement, Results
from benchmarks.session import Session
from pseudosig_cli import api
from pseudosig_cli.data import cache, splits
from pseudosig_cli.data.io import sources

MAX_FULL_QM9_MEGABYTES = 2000
SMALL_SCHNET = {"features": 32, "layers": 1}  # so that the data dominate memory
TOLERANCE = 1.2  # on a ratio that should be constant or linear
POOL_SIZES = (100_000, 250_000, 1_000_000)
ATOM_COUNTS = (500, 1000, 2000)
PAIR_BYTES = 12  # what a float32 vector between every two atoms would take
LATTICE_SPACING = 2.1  # Å; about the number density of an organic solid


def measure_memory(session: Session) -> Results:
    if session.is_quick:
        yield "Skipped full QM9 under --quick."
    else:
        yield _measure_full_qm9(session)
    yield from _measure_pool_scaling(session, *(size // (500 if session.is_quick else 1) for size in POOL_SIZES))
    yield from _measure_atom_scaling(session)


def _measure_full_qm9(session: Session) -> Measurement:
    """A few steps on the labels, one labeling of the whole pool, and a few steps on both."""
    run = session.directory / "full"
    pool = session.directory / "qm9-pool.h5"
    # From the training split, because `train` drops test molecules from a pool.
    cache.write(pool, sources.load_molecules("qm9").select_labels().take(splits.get_qm9_split()[0][: POOL_SIZES[0]]))
    usage = commands.run_train(run, _build_episode_settings(session, pool, POOL_SIZES[0]) | {"labeled": "qm9"})
    name = f"train, SchNet, full QM9, pool of {api.info(run)['pool']:,}"
    return Measurement(name, [usage.megabytes], "MB", upper_bound=MAX_FULL_QM9_MEGABYTES)


def _measure_pool_scaling(session: Session, small: int, medium: int, large: int) -> Results:
    run = session.directory / "small"
    pools = {size: session.directory / f"pool-{size}.h5" for size in (small, medium, large)}
    for size, pool in pools.items():
        cache.write(pool, workloads.iterate_pool_chunks(4000, size))
    settings = {"labeled": session.get_labeled_cache(1100), "backbone_options": SMALL_SCHNET}
    usages = {
        size: commands.run_train(run, _build_episode_settings(session, pools[size], size) | settings)
        for size in (medium, large)
    }
    yield from _compare_usage("train", usages, memory_ratio=large / medium)
    usages = {size: _run_pseudolabel(session, run, pools[size]) for size in (small, large)}
    yield from _compare_usage("pseudolabel", usages, memory_ratio=1)
    yield "Pools use a SchNet of 32 × 1. Times include start-up."


def _compare_usage(command: str, usages: dict[int, ResourceUsage], memory_ratio: float) -> Results:
    (small_size, small), (large_size, large) = usages.items()
    name = f"{command}, pool of {large_size:,}"
    peer = f"pool of {small_size:,}"
    time_ratio = large_size / small_size
    yield Measurement(name, [large.seconds], "s", peer, [small.seconds], upper_bound=TOLERANCE * time_ratio)
    yield Measurement(name, [large.megabytes], "MB", peer, [small.megabytes], upper_bound=TOLERANCE * memory_ratio)


def _measure_atom_scaling(session: Session) -> Results:
    """A parabola through the three peaks separates the quadratic term from the constant and linear ones."""
    paths = [_write_carbon_rod(session.directory, atom_count) for atom_count in ATOM_COUNTS]
    for backbone in ["schnet"] if session.is_quick else ["schnet", "dimenetpp"]:
        workload = session.workloads[backbone]
        peaks = [_run_pseudolabel(session, session.get_trained_run(workload), path).megabytes for path in paths]
        for atom_count, peak in zip(ATOM_COUNTS, peaks, strict=True):
            yield Measurement(f"pseudolabel, {workload.title}, {atom_count:,} atoms", [peak], "MB")
        if backbone == "schnet":  # with DimeNet++'s large arrays, allocator noise exceeds the term
            quadratic = float(np.polyfit(ATOM_COUNTS, peaks, 2)[0] * 1e6)
            yield Measurement("pseudolabel, SchNet, quadratic term", [quadratic], "bytes/atom²", upper_bound=PAIR_BYTES)


def _build_episode_settings(session: Session, pool: Path, size: int) -> dict[str, Any]:
    stages = [{"name": "labels", "rounds": [3]}, {"name": "episode", "index": 1, "rounds": [3]}]
    schedule = {"stages": stages, "valid_size": 10_000, "pool_size": size}
    return {"recipe": "paper", "backbone": "schnet", "device": session.device, "unlabeled": pool, "schedule": schedule}


def _run_pseudolabel(session: Session, run: Path, data: Path) -> ResourceUsage:
    output = session.directory / "predicted.csv"
    return commands.run_pseudosig("pseudolabel", run, data, "-o", output, "--overwrite", "--device", session.device)


def _write_carbon_rod(directory: Path, atom_count: int) -> Path:
    """Five by five atoms across, so that the number of neighbors is linear in the length."""
    positions = LATTICE_SPACING * np.indices((atom_count // 25, 5, 5)).reshape(3, -1).T
    template = workloads.load_sample(1).select_labels()
    path = directory / f"rod-{atom_count}.h5"
    numbers = np.full(atom_count, 6, np.uint8)
    cache.write(path, replace(template, numbers=numbers, positions=positions, offsets=np.array([0, atom_count])))
    return path
