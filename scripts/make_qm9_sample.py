"""Regenerate the `qm9-sample` set that ships in the wheel: python scripts/make_qm9_sample.py"""

from dataclasses import replace

import numpy as np

from pseudosig_cli.data import cache
from pseudosig_cli.data.datasets import NAMED_SETS
from pseudosig_cli.data.io import sources

SAMPLE_SIZE = 4000
SEED = 0


def main() -> None:
    qm9 = sources.load_molecules("qm9")
    sample = qm9.take(np.sort(np.random.RandomState(SEED).permutation(len(qm9))[:SAMPLE_SIZE]))
    # Single precision keeps 1e-6 Å and halves the compressed file.
    sample = replace(sample, positions=sample.positions.astype(np.float32).astype(np.float64))
    cache.write(NAMED_SETS["qm9-sample"](), sample, compress=True)


if __name__ == "__main__":
    main()
