"""Labeling a corpus in worker processes. Each chunk becomes a cached shard, named by its inputs, so a rerun resumes."""

import hashlib
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from rdkit import rdBase
from threadpoolctl import threadpool_limits

from pseudosig_cli import filesystem
from pseudosig_cli.data.graph_hash import HashArray, hash_geometry
from pseudosig_cli.data.io.records import InvalidRecord
from pseudosig_cli.data.molecules import MoleculeSet, compute_offsets
from pseudosig_cli.errors import PseudosigError
from pseudosig_cli.events import MessageEvent, ProgressEvent, emit_event
from pseudosig_cli.proxy import xtb
from pseudosig_cli.proxy.corpus.inputs import Chunk
from pseudosig_cli.proxy.corpus.structures import Structure, generate_structure
from pseudosig_cli.proxy.corpus.targets import TargetFractions, compute_targets
from pseudosig_cli.proxy.labels import ProxyLabels
from pseudosig_cli.tblite_loader import import_tblite

SHARD_VERSION = 1  # increment it whenever the structures or the targets change
SMILES_FRACTIONS = TargetFractions(auxiliary_methods=0.12, water=0.35, hexadecane=0.08)
STRUCTURE_FRACTIONS = TargetFractions(auxiliary_methods=1.0, water=0.15, hexadecane=0.04)
CHECKSUM_LENGTH = 32  # a shard file is the SHA-256 digest of its content, then the content in safetensors format

Shard = dict[str, NDArray[Any]]  # empty if every entry is excluded or invalid

_stop_event: Any = None  # in a worker process


@dataclass(frozen=True)
class LabeledCorpus:
    molecules: MoleculeSet  # `embedded` marks those from SMILES
    labels: ProxyLabels  # molecule columns: targets.MOLECULE_COLUMNS
    graph_hashes: HashArray  # [molecules]
    parent_graph_hashes: HashArray  # [molecules]


class CorpusLabeler:
    """Labels the chunks that have no intact shard, in order, from `start` until `stop`."""

    def __init__(self, chunks: Sequence[Chunk], excluded_hashes: HashArray, seed: int, process_count: int) -> None:
        import_tblite()
        self._excluded_hashes = excluded_hashes
        salt = hashlib.sha256(f"{seed} {xtb.VERSION} {SHARD_VERSION}".encode() + excluded_hashes.tobytes()).digest()
        directory = filesystem.get_cache_directory() / "corpus"
        self._chunks = {directory / f"{_compute_digest(chunk, salt)}.shard": chunk for chunk in chunks}
        self._shards = {path: shard for path in self._chunks if (shard := _read_shard(path)) is not None}
        self._pending: dict[Future[Shard], Path] = {}
        context = multiprocessing.get_context("spawn")  # forking a process in which torch has started threads can hang
        self._stop_event = context.Event()
        self._executor = ProcessPoolExecutor(process_count, context, _initialize_worker, (self._stop_event,))
        self.entry_count = sum(map(len, self._chunks.values()))

    def start(self) -> None:
        for path, chunk in self._chunks.items():
            if path not in self._shards:
                self._pending[self._executor.submit(_label_chunk, chunk, self._excluded_hashes, path)] = path

    def wait_until(self, deadline: float) -> None:
        """Wait for all shards, or until `deadline` (`time.monotonic`) has passed and some molecule is labeled."""
        while self._pending and (time.monotonic() < deadline or not any(self._shards.values())):
            wait(self._pending, timeout=1, return_when=FIRST_COMPLETED)
            emit_event(ProgressEvent("xTB", self.collect_shards(), self.entry_count))

    def stop(self) -> None:
        self._stop_event.set()
        self._executor.shutdown(cancel_futures=True)
        self._pending = {}

    def collect_shards(self) -> int:
        """Collect the finished shards, and return the number of corpus entries attempted so far."""
        try:
            for future in [future for future in self._pending if future.done()]:
                self._shards[self._pending.pop(future)] = future.result()
        except BrokenProcessPool:
            self.stop()
            cause = 'A labeling process died: check free memory, and in a script use `if __name__ == "__main__":`.'
            if not any(self._shards.values()):
                raise PseudosigError(cause) from None
            emit_event(MessageEvent(f"{cause} Training continues on the molecules labeled so far."))
        return sum(len(self._chunks[path]) for path in self._shards)

    def build_corpus(self) -> LabeledCorpus:
        """Concatenate the collected shards, in the pseudo-random order of their names."""
        shards = [self._shards[path] for path in sorted(self._shards) if self._shards[path]]
        if not shards:
            raise PseudosigError(
                f"None of the {self.entry_count:,} corpus entries is usable: each is excluded, has several fragments, "
                "or fails in embedding or xTB. Check the corpus and --exclude."
            )
        arrays = _concatenate_shards(shards)
        molecules = MoleculeSet(
            arrays["numbers"],
            arrays["positions"].astype(float),
            compute_offsets(arrays["atom_counts"]),
            np.full(len(arrays["atom_counts"]), "", object),
            arrays["charges"],
            arrays["multiplicities"],
            arrays["embedded"],
        )
        labels = ProxyLabels(arrays["molecule_targets"], arrays["atom_targets"])
        return LabeledCorpus(molecules, labels, arrays["graph_hashes"], arrays["parent_graph_hashes"])


def _compute_digest(chunk: Chunk, salt: bytes) -> str:
    content = chunk.compute_fingerprint() if isinstance(chunk, MoleculeSet) else repr(chunk)
    return hashlib.sha256(salt + content.encode()).hexdigest()[:32]


def _read_shard(path: Path) -> Shard | None:
    """Return None if the file is missing or damaged."""
    data = path.read_bytes() if path.exists() else b""
    content = data[CHECKSUM_LENGTH:]
    return safetensors.numpy.load(content) if hashlib.sha256(content).digest() == data[:CHECKSUM_LENGTH] else None


def _concatenate_shards(shards: list[Shard]) -> Shard:
    return {key: np.concatenate([shard[key] for shard in shards]) for key in (shards[0] if shards else ())}


def _initialize_worker(stop_event: Any) -> None:
    def exit_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    global _stop_event
    _stop_event = stop_event
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    threading.Thread(target=exit_with_parent, daemon=True).start()
    import_tblite()
    threadpool_limits(1)


def _label_chunk(chunk: Chunk, excluded_hashes: HashArray, path: Path) -> Shard:
    rng = np.random.default_rng(int(path.stem, 16))
    records = []
    for index in range(len(chunk)):
        if _stop_event.is_set():
            return {}
        with rdBase.BlockLogs():
            records.append(_label_entry(chunk, index, excluded_hashes, rng))
    shard = _concatenate_shards(list(filter(None, records)))
    content = safetensors.numpy.save(shard)
    with filesystem.write_atomically(path) as temporary_path:
        temporary_path.write_bytes(hashlib.sha256(content).digest() + content)
    return shard


def _label_entry(chunk: Chunk, index: int, excluded_hashes: HashArray, rng: np.random.Generator) -> Shard:
    is_smiles = isinstance(chunk, list)
    try:
        structure = generate_structure(chunk[index], rng) if isinstance(chunk, list) else _get_structure(chunk, index)
        hashes = np.array([structure.graph_hash, structure.parent_graph_hash], np.uint64)
        if (hashes[:, None] == excluded_hashes).any():
            return {}
        values, atom_values = compute_targets(structure, SMILES_FRACTIONS if is_smiles else STRUCTURE_FRACTIONS, rng)
    except (InvalidRecord, ValueError, RuntimeError):  # the last two are RDKit's
        return {}
    return {
        "numbers": structure.numbers,
        "positions": structure.positions.astype(np.float32),
        "atom_targets": atom_values,
        "atom_counts": np.array([len(structure.numbers)]),
        "charges": np.array([structure.charge], np.int16),
        "multiplicities": np.array([structure.multiplicity], np.int16),
        "embedded": np.array([is_smiles]),
        "molecule_targets": values[None],
        "graph_hashes": hashes[:1],
        "parent_graph_hashes": hashes[1:],
    }


def _get_structure(molecules: MoleculeSet, index: int) -> Structure:
    atoms = molecules.get_atom_slice(index)
    geometry = molecules.numbers[atoms], molecules.positions[atoms]
    state = int(molecules.charge[index]), int(molecules.multiplicity[index])
    graph_hash = hash_geometry(*geometry)
    return Structure(*geometry, *state, graph_hash, graph_hash)
