"""Embedding and GFN2 on one core and on all, with an empty cache. The start of the worker processes counts."""

import os
import tempfile
import time

import numpy as np

from benchmarks import workloads
from benchmarks.commands import Worker
from benchmarks.measurement import Measurement, Results
from benchmarks.session import Session
from pseudosig_cli.data.io import sources
from pseudosig_cli.host import get_core_count
from pseudosig_cli.proxy.labels import compute_xtb_labels

MOLECULES_PER_CORE = {"small": 400, "drug-sized": 150}
MIN_SPEEDUP_PER_CORE = 0.95  # on two cores


def measure_labeling(session: Session) -> Results:
    if not hasattr(os, "sched_setaffinity"):
        yield "Skipped: this platform cannot restrict a process to one core."
        return
    core_count = get_core_count()
    for size, count in MOLECULES_PER_CORE.items():
        smiles = workloads.enumerate_smiles(size, 2 if session.is_quick else count * core_count)
        rates = []
        for used_count in (1, core_count):
            with Worker({"PSEUDOSIG_CACHE": tempfile.mkdtemp(dir=session.directory)}) as worker:
                rates.append(worker.call(_measure_rates, smiles, used_count))
        for step, single_rate, rate in zip(("embedding", "GFN2"), *rates, strict=True):
            bound = 2 * MIN_SPEEDUP_PER_CORE if core_count == 2 else None
            yield Measurement(f"{step}, {size}, {core_count} cores", [rate], "mol/s", "1 core", [single_rate], bound)


def _measure_rates(smiles: list[str], core_count: int) -> tuple[float, float]:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:core_count])
    sources.convert_molecules("C")  # imports and compiles the checks
    start_time = time.perf_counter()
    molecules = sources.convert_molecules(smiles)
    embedded_time = time.perf_counter()
    labels, _ = compute_xtb_labels(molecules, np.arange(len(molecules)))
    assert labels.valid_mask.all()
    return len(smiles) / (embedded_time - start_time), len(smiles) / (time.perf_counter() - embedded_time)
