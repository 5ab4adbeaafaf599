"""Write the inputs of the built-in encoder: corpus.smi.gz, and QM9 structures as qm9.h5 and excluded.h5.

usage: python scripts/build_pretraining_corpus.py CORPUS.smi.gz OUTPUT_DIRECTORY

CORPUS has lines of `SMILES source`. docs/encoder.md has the `pseudosig pretrain` command that reads the outputs.
"""

import gzip
import sys
from pathlib import Path

import numpy as np

from pseudosig_cli.data import cache, splits
from pseudosig_cli.data.io import sources

LABELED_QM9_COUNT = 11_000  # the leading training molecules, which experiments with few labels use
DYE_RANK_FACTOR = 0.6
ADVANCED_FRACTION = 0.1


def reorder_corpus(lines: list[str]) -> list[str]:
    """Move dyes and a random fraction of all lines forward, so that a time-limited run reaches large molecules."""
    rng = np.random.default_rng(0)
    factors = np.where([line.split()[1] == "dyes" for line in lines], DYE_RANK_FACTOR, 1.0)
    factors = np.where(rng.random(len(lines)) < ADVANCED_FRACTION, factors * rng.random(len(lines)), factors)
    return [lines[index] for index in np.argsort(np.arange(len(lines)) * factors, kind="stable")]


def main(corpus_path: Path, output_directory: Path) -> None:
    qm9 = sources.load_molecules("qm9").select_labels()
    train_indices, validation_indices, test_indices = splits.get_qm9_split()
    labeled_indices, corpus_indices = np.split(train_indices, [LABELED_QM9_COUNT])
    excluded_indices = np.concatenate([labeled_indices, validation_indices, test_indices])
    cache.write(output_directory / "qm9.h5", qm9.take(corpus_indices))
    cache.write(output_directory / "excluded.h5", qm9.take(excluded_indices))
    lines = reorder_corpus(gzip.decompress(corpus_path.read_bytes()).decode().splitlines())
    (output_directory / "corpus.smi.gz").write_bytes(gzip.compress("\n".join(lines).encode(), mtime=0))
    print(f"{len(corpus_indices):,} QM9 structures, {len(lines):,} SMILES, {len(excluded_indices):,} excluded")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
