"""Proxy labels for a set of molecules: xTB on all cores, or a label supplied by the user."""

import functools
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from pseudosig_cli.array_types import BoolArray, FloatArray, IndexArray
from pseudosig_cli.data.molecules import MoleculeSet
from pseudosig_cli.events import ProgressEvent, emit_event
from pseudosig_cli.host import get_core_count
from pseudosig_cli.proxy import xtb, xtb_cache
from pseudosig_cli.tblite_loader import import_tblite
from pseudosig_cli.worker_pool import WorkerPool

# GFN2 labels every molecule; the auxiliary methods cost more and label a subset. Their errors against DFT
# differ, so a network pretrained on all three needs fewer true labels.
PRIMARY_METHOD = "GFN2"
AUXILIARY_METHODS = ("GFN1", "IPEA1")
METHODS = (PRIMARY_METHOD, *AUXILIARY_METHODS)
POPULATION_COLUMNS = [(method, name) for method in METHODS for name in ("homo share", "lumo share")]
MOLECULE_COLUMNS = [(method, name) for method in METHODS for name in ("homo", "lumo")]
MOLECULE_COLUMNS += [(PRIMARY_METHOD, name) for name in xtb.MOLECULE_COLUMNS[2:]]
ATOM_COLUMNS = [*POPULATION_COLUMNS]
ATOM_COLUMNS += [(method, name) for method in AUXILIARY_METHODS for name in ("occupied edge", "virtual edge")]
ATOM_COLUMNS += [(PRIMARY_METHOD, name) for name in xtb.ATOM_COLUMNS[2:]]

AUXILIARY_COST_FACTOR = 3  # both auxiliary methods, relative to GFN2
SECONDS_PER_COMMIT = 0.6
INITIAL_SLOWDOWN = 4.0  # measured over estimated time on a busy machine; replaced by the first measurement


@dataclass(frozen=True)
class ProxyLabels:
    """Low-cost labels for the molecules of one set; NaN where missing."""

    molecules: FloatArray  # [molecules, columns]
    atoms: NDArray[np.float16]  # [atoms, columns]
    solvation_energy: FloatArray | None = None  # [molecules], eV, ALPB water; None unless requested

    @property
    def valid_mask(self) -> BoolArray:
        return np.isfinite(self.molecules[:, 0])

    def take(self, molecules: MoleculeSet, indices: IndexArray) -> "ProxyLabels":
        """Return the labels of `molecules[indices]`."""
        solvation_energy = None if self.solvation_energy is None else self.solvation_energy[indices]
        return ProxyLabels(self.molecules[indices], self.atoms[molecules.get_atom_indices(indices)], solvation_energy)


def get_user_proxy_labels(molecules: MoleculeSet, name: str) -> ProxyLabels:
    """Return the label `name`, such as a cheaper level of theory, as the only column."""
    values = molecules.labels[name].values if name in molecules.labels else np.full(len(molecules), np.nan)
    return ProxyLabels(values[:, None].copy(), np.empty((len(molecules.numbers), 0), np.float16))


def estimate_xtb_seconds(atom_counts: NDArray[np.int64]) -> FloatArray:
    """Estimate the time of GFN2 on one idle core. The solvation energy takes about as long again."""
    return 1.5e-4 * (atom_counts + atom_counts**3 / 2500)


def measure_xtb_slowdown(molecules: MoleculeSet, seconds: float) -> float:
    """Return GFN2's measured time over its estimate, on as many leading molecules as take about `seconds`."""
    import_tblite()
    estimates = estimate_xtb_seconds(molecules.sizes)
    indices = np.flatnonzero(np.cumsum(estimates) < seconds / 2)
    durations = []
    with threadpool_limits(1):
        for index in indices.tolist():
            start_time = time.perf_counter()
            xtb_cache.compute_record(*xtb_cache.get_calculation_arguments(molecules, PRIMARY_METHOD, index))
            durations.append(time.perf_counter() - start_time)
    # The first call initializes the library.
    return sum(durations[1:]) / estimates[indices[1:]].sum() if len(indices) > 1 else INITIAL_SLOWDOWN


def compute_uncached_fraction(molecules: MoleculeSet, indices: IndexArray) -> float:
    """Return the fraction of the cost of all methods on `indices` that the cache does not hold."""
    jobs = [(method, index) for method in (*METHODS, xtb.SOLVATED_METHOD) for index in indices]
    keys = [xtb_cache.compute_key(molecules, *job) for job in jobs]
    records = xtb_cache.read_records(
        {key: int(molecules.sizes[index]) for key, (_, index) in zip(keys, jobs, strict=True)}
    )
    return float(
        np.average([key not in records for key in keys], weights=[_get_cost_factor(method) for method, _ in jobs])
    )


def compute_xtb_labels(
    molecules: MoleculeSet,
    indices: IndexArray,
    *,
    auxiliary_mask: BoolArray | None = None,
    solvation_mask: BoolArray | None = None,
    min_count: int = 0,
    deadline: float = math.inf,
) -> tuple[ProxyLabels, int]:
    """Label `indices` in order, and return the labels and the number of indices attempted.

    The masks [molecules] select the molecules that also get AUXILIARY_METHODS and the solvation energy. After the
    first `min_count` indices, no calculation starts that is estimated to end after `deadline` (`time.monotonic`).
    """
    import_tblite()
    values = np.full((len(molecules), len(MOLECULE_COLUMNS)), np.nan)
    atom_values = np.full((len(molecules.numbers), len(ATOM_COLUMNS)), np.nan, np.float16)
    solvated_energies = np.full(len(molecules), np.nan)
    masks = dict.fromkeys(AUXILIARY_METHODS, auxiliary_mask)
    masks |= {PRIMARY_METHOD: np.ones(len(molecules), bool), xtb.SOLVATED_METHOD: solvation_mask}
    attempted_count = 0
    with WorkerPool() as pool:
        for chunk in _compute_chunks(pool, molecules, indices, masks, min_count, deadline):
            for (method, index), key in chunk.keys.items():
                if not (record := chunk.records[key]):
                    continue
                result, atom_result = xtb_cache.decode_record(record)
                if method == xtb.SOLVATED_METHOD:
                    solvated_energies[index] = result[xtb.MOLECULE_COLUMNS.index("energy")]
                else:
                    (columns, sources), (atom_columns, atom_sources) = get_column_maps(method)
                    values[index, columns] = result[sources]
                    atom_values[molecules.get_atom_slice(index), atom_columns] = atom_result[:, atom_sources]
            attempted_count += chunk.molecule_count
            emit_event(ProgressEvent("xTB", attempted_count, len(indices)))
    solvation = solvated_energies - values[:, MOLECULE_COLUMNS.index((PRIMARY_METHOD, "energy"))]
    return ProxyLabels(values, atom_values, None if solvation_mask is None else solvation), attempted_count


@dataclass
class _Chunk:
    """The calculations between two commits to the cache."""

    molecule_count: int
    keys: dict[tuple[str, int], bytes]  # by method and molecule index
    records: dict[bytes, bytes | None]  # None if the calculation crashed, or has not finished
    results: Iterator[tuple[bytes, bytes | None]]  # of the calculations that this chunk started
    estimated_seconds: float  # on all cores


def _compute_chunks(
    pool: WorkerPool,
    molecules: MoleculeSet,
    indices: IndexArray,
    masks: dict[str, BoolArray | None],
    min_count: int,
    deadline: float,
) -> Iterator[_Chunk]:
    """Yield finished chunks in order. Each starts before the previous one is collected, so that no core idles."""
    core_count = get_core_count()
    seconds = estimate_xtb_seconds(molecules.sizes)
    chunk_ids = np.cumsum(np.minimum(seconds[indices], SECONDS_PER_COMMIT)) // (SECONDS_PER_COMMIT * core_count)
    chunk_ids[min_count:] += 1
    running: _Chunk | None = None
    started_count = 0
    slowdown = INITIAL_SLOWDOWN
    start_time = time.monotonic()  # of `running`

    def collect_chunk(chunk: _Chunk) -> _Chunk:
        nonlocal slowdown, start_time
        computed = dict(chunk.results)
        chunk.records |= computed
        # A crash can depend on the machine's state, so it is not cached.
        xtb_cache.CACHE.write_records({key: record for key, record in computed.items() if record is not None})
        if chunk.estimated_seconds > SECONDS_PER_COMMIT / 4:  # shorter chunks measure only the overhead
            slowdown = (time.monotonic() - start_time) / chunk.estimated_seconds
        start_time = time.monotonic()
        return chunk

    for rows in np.split(indices, np.flatnonzero(np.diff(chunk_ids)) + 1):
        jobs = [(method, i) for method, mask in masks.items() if mask is not None for i in rows[mask[rows]].tolist()]
        keys = {job: xtb_cache.compute_key(molecules, *job) for job in jobs}
        records: dict[bytes, bytes | None] = dict.fromkeys(keys.values())
        records |= xtb_cache.read_records({key: int(molecules.sizes[i]) for (_, i), key in keys.items()})
        shared_records = running.records if running else {}  # complete once `running` is collected
        pending = {key: job for job, key in keys.items() if records[key] is None and key not in shared_records}
        costs = [seconds[i] * _get_cost_factor(method) for method, i in pending.values()]
        duration = max([sum(costs) / core_count, *costs])
        if started_count >= min_count:
            if running and start_time + slowdown * (running.estimated_seconds + duration) > deadline:
                yield collect_chunk(running)  # the decision is then made on a current measurement
                running = None
            if not running and time.monotonic() + slowdown * duration > deadline:
                return
        calls = [xtb_cache.get_calculation_arguments(molecules, *job) for job in pending.values()]
        results = zip(pending, pool.map(xtb_cache.compute_record, calls, costs), strict=True)
        started_count += len(rows)
        if running:
            yield collect_chunk(running)
        records |= {key: shared_records[key] for key in records.keys() & shared_records.keys()}
        running = _Chunk(len(rows), keys, records, results, duration)
    if running:
        yield collect_chunk(running)


def _get_cost_factor(method: str) -> float:
    return AUXILIARY_COST_FACTOR / len(AUXILIARY_METHODS) if method in AUXILIARY_METHODS else 1


@functools.cache
def get_column_maps(method: str) -> list[IndexArray]:
    """For molecules, then atoms, return [2, columns]: the columns of `method` in ProxyLabels and in its results."""
    return [
        np.array([(index, computed.index(name)) for index, (owner, name) in enumerate(stored) if owner == method]).T
        for stored, computed in ((MOLECULE_COLUMNS, xtb.MOLECULE_COLUMNS), (ATOM_COLUMNS, xtb.ATOM_COLUMNS))
    ]
