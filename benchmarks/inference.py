"""Prediction speed in float32, for the network alone: the command and the Python API beside the peers."""

import contextlib
import io
import time
from collections import defaultdict
from functools import cache
from pathlib import Path

from ase import Atoms

from benchmarks import peers, workloads
from benchmarks.commands import Worker
from benchmarks.measurement import Measurement, Results, find_fastest
from benchmarks.peers import timing
from benchmarks.session import Session
from benchmarks.workloads import Workload
from pseudosig_cli import api, cli
from pseudosig_cli.data import cache as molecule_cache

TARGETS = {"cpu": {"schnet": 8, "dimenetpp": 2}, "cuda": {}}
REPEAT_COUNT = 3


def measure_inference(session: Session) -> Results:
    yield from peers.list_missing_peers()
    with contextlib.ExitStack() as stack:
        workers = {mode: stack.enter_context(Worker(environment)) for mode, environment in session.modes.items()}
        for workload in session.timed_workloads:
            yield from _compare_rates(session, workload, workers)
    yield (
        "The command runs in a process that has run it before, which excludes imports and loading kernels. It "
        "includes loading the model, reading HDF5, neighbor search, intervals and writing CSV. The API starts "
        "from ASE's Atoms. Peers run forward over prebuilt batches of their fastest size."
    )


def _compare_rates(session: Session, workload: Workload, workers: dict[str, Worker]) -> Results:
    device = session.device
    run = session.get_trained_run(workload)
    pool = session.directory / f"{workload.backbone}-pool.h5"
    count = workload.molecule_count
    molecule_cache.write(pool, workloads.iterate_pool_chunks(count, count * workload.inference_passes))
    for worker in workers.values():  # warm-up
        worker.call(_measure_command_rate, run, session.get_labeled_cache(count), device)

    rates: dict[str, list[float]] = defaultdict(list)
    peer_rates: dict[str, list[float]] = defaultdict(list)
    for _ in range(1 if session.is_quick else REPEAT_COUNT):
        for mode, worker in workers.items():
            rates[f"pseudolabel, {mode}"].append(worker.call(_measure_command_rate, run, pool, device))
            rates[f"Python API, {mode}"].append(worker.call(_measure_api_rate, run, pool, device))
        for peer in peers.find_installed_peers(workload.backbone):
            batch_size = session.peer_worker.call(timing.find_best_batch_size, peer, workload, device)
            rate = session.peer_worker.call(timing.measure_inference_rate, peer, workload, device, batch_size)
            peer_rates[f"{peer}, batch {batch_size}"].append(rate)
    fastest = find_fastest(peer_rates)
    target = TARGETS[device].get(workload.backbone) if fastest else None
    for name, samples in rates.items():
        yield Measurement(f"{workload.title}, {name}", samples, "mol/s", fastest, peer_rates.get(fastest, ()), target)


def _measure_command_rate(run: Path, pool: Path, device: str) -> float:
    arguments = ["pseudolabel", run, pool, "-o", pool.with_suffix(".csv"), "--network-only", "--overwrite"]
    with contextlib.redirect_stderr(io.StringIO()):
        start_time = time.perf_counter()
        cli.app([*map(str, arguments), "--device", device], standalone_mode=False)
        seconds = time.perf_counter() - start_time
    return api.info(pool)["molecules"] / seconds


def _measure_api_rate(run: Path, pool: Path, device: str) -> float:
    predictor = api.load(run, device=device)
    atoms = _load_atoms(pool)
    start_time = time.perf_counter()
    predictor.predict(atoms, network_only=True)
    return len(atoms) / (time.perf_counter() - start_time)


@cache
def _load_atoms(pool: Path) -> list[Atoms]:
    molecules = molecule_cache.read(pool)
    slices = map(molecules.get_atom_slice, range(len(molecules)))
    return [Atoms(molecules.numbers[atoms], molecules.positions[atoms]) for atoms in slices]
