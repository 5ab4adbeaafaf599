"""Training speed: `pseudosig train` beside the peers' training steps, on the same molecules."""

import concurrent.futures
from collections import defaultdict

import torch

from benchmarks import peers
from benchmarks.commands import Worker
from benchmarks.measurement import Measurement, Results, find_fastest
from benchmarks.peers.timing import measure_training_rate
from benchmarks.session import Session
from benchmarks.workloads import Workload
from pseudosig_cli.backbone.ops.torch_compat import has_native_bfloat16

TARGETS = {"cpu": {"schnet": 8, "dimenetpp": 2, "painn": 5}, "cuda": {"schnet": 20, "dimenetpp": 10, "painn": 10}}
BFLOAT16_TARGETS = {"schnet": 8, "dimenetpp": 3}  # on a CPU with native bfloat16
REPEAT_AND_SAMPLE_COUNTS = {"cpu": (2, 2), "cuda": (1, 3)}  # each repeat restarts pseudosig, which is slow on CUDA
COMPILE_TIMEOUT_SECONDS = 110
COMPILED_PEER = "PyG, torch.compile"


def measure_training(session: Session) -> Results:
    yield from peers.list_missing_peers()
    compiled_workers: dict[str, Worker] = {}
    if session.compiles_peers:
        yield from _compile_pyg(session, compiled_workers)
    for workload in session.timed_workloads:
        yield from _compare_rates(session, workload, compiled_workers.get(workload.backbone))
    yield (
        "pseudosig's rates include batching, neighbor search, validation, logging and checkpoints. Peers step through "
        "prebuilt batches with fused Adam and a tuned allocator. Start-up and warm-up count for neither."
    )


def _compare_rates(session: Session, workload: Workload, compiled_worker: Worker | None) -> Results:
    """pseudosig and the peers alternate, so that a drift in the machine's speed affects both."""
    backbone = workload.backbone
    repeat_count, sample_count = (1, 1) if session.is_quick else REPEAT_AND_SAMPLE_COUNTS[session.device]
    targets = dict.fromkeys(session.modes, TARGETS[session.device][backbone])
    if session.device == "cpu" and backbone in BFLOAT16_TARGETS and has_native_bfloat16(torch.device("cpu")):
        targets["bfloat16"] = BFLOAT16_TARGETS[backbone]
    peer_rates: dict[str, list[float]] = defaultdict(list)
    for _ in range(repeat_count):
        for mode in targets:
            session.time_training(workload, mode, sample_count)
        for peer in peers.find_installed_peers(backbone) * sample_count:
            peer_rates[peer].append(session.peer_worker.call(measure_training_rate, peer, workload, session.device))
    fastest_eager = find_fastest(peer_rates)
    if compiled_worker:
        job = measure_training_rate, "PyG", workload, session.device, True
        peer_rates[COMPILED_PEER] = [compiled_worker.call(*job) for _ in range(sample_count)]
        compiled_worker.shutdown()

    for mode, target in targets.items():
        name = f"{workload.title}, batch {workload.batch_size}, {mode}"
        rates = session.training_rates[backbone, mode]
        for peer, samples in peer_rates.items():
            yield Measurement(name, rates, "mol/s", peer, samples, target if peer == fastest_eager else None)
        if not peer_rates:
            yield Measurement(name, rates, "mol/s")


def _compile_pyg(session: Session, compiled_workers: dict[str, Worker]) -> Results:
    """Compile the models concurrently, before anything is timed, and add their processes to `compiled_workers`."""
    jobs = {}
    for workload in session.timed_workloads:
        if "PyG" in peers.find_installed_peers(workload.backbone):
            worker = session.enter_context(Worker(peers.ALLOCATOR_ENVIRONMENT))
            jobs[workload] = worker, worker.submit(measure_training_rate, "PyG", workload, session.device, True)
    concurrent.futures.wait([job for _, job in jobs.values()], COMPILE_TIMEOUT_SECONDS)
    for workload, (worker, job) in jobs.items():
        if error := job.exception() if job.done() else f"timeout after {COMPILE_TIMEOUT_SECONDS} s":
            worker.kill()
            yield f"Skipped PyG's {workload.title} under torch.compile: {str(error)[:300]}"
        else:
            compiled_workers[workload.backbone] = worker
