"""What is timed: each model at one size, and the molecules it runs on."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any

import numpy as np

from pseudosig_cli.data.io import sources
from pseudosig_cli.data.molecules import MoleculeSet

TARGET = "homo"
CUTOFF = 5.0  # Å
CHUNK_SIZE = 50_000  # molecules

# The peers are built from the same values.
BACKBONE_OPTIONS: dict[str, dict[str, Any]] = {
    "schnet": {"features": 128, "layers": 6, "gaussians": 25},
    "dimenetpp": {
        "features": 128,
        "blocks": 4,
        "interaction_features": 64,
        "basis_features": 8,
        "output_features": 256,
        "spherical": 7,
        "radial": 6,
    },
    "painn": {"features": 64, "layers": 4, "gaussians": 25},
}
TITLES = {"schnet": "SchNet", "dimenetpp": "DimeNet++", "painn": "PaiNN"}
SCAFFOLDS = {"small": "C1({})C({})=C({})C({})=N1", "drug-sized": "c1cc({})ccc1C(=O)Nc1cc({})c(c({})c1{})N1CCN(C)CC1"}
SUBSTITUENTS = ("C", "F", "O", "N", "CO", "OC", "C#N", "C=O", "Cl", "CC")


@dataclass(frozen=True)
class Workload:
    """One sample is a whole number of passes over the molecules, so both sides do the same work per molecule."""

    backbone: str
    batch_size: int
    molecule_count: int
    epochs: int  # pseudosig's passes per training sample; a peer makes one
    inference_passes: int  # the same, per inference sample
    inference_batch_sizes: tuple[int, ...]  # a peer uses the fastest

    @property
    def title(self) -> str:
        return TITLES[self.backbone]

    @property
    def options(self) -> Mapping[str, Any]:
        return BACKBONE_OPTIONS[self.backbone] | {"cutoff": CUTOFF}

    def shrink(self) -> "Workload":
        return Workload(self.backbone, 8, 16, epochs=1, inference_passes=1, inference_batch_sizes=(4, 8))


WORKLOADS = {
    "cpu": [
        Workload("schnet", 128, 1024, 4, 16, (8, 16, 32, 64, 128)),
        Workload("dimenetpp", 32, 96, 2, 8, (2, 4, 8, 16, 32)),
        Workload("painn", 64, 768, 4, 16, (4, 8, 16, 32, 64)),
    ],
    "cuda": [
        Workload("schnet", 128, 3840, 4, 16, (240, 480, 960, 1920, 3840)),
        Workload("dimenetpp", 128, 1920, 2, 8, (120, 240, 480, 960)),
        Workload("painn", 64, 1920, 4, 32, (240, 480, 960, 1920)),
    ],
}


@cache
def _load_shuffled_sample() -> MoleculeSet:
    """QM9 is sorted by size, so its first molecules are not typical."""
    sample = sources.load_molecules("qm9-sample").select_labels(TARGET)
    return sample.take(np.random.default_rng(0).permutation(len(sample)))


def load_sample(count: int) -> MoleculeSet:
    """Return the same `count` random QM9 molecules in every process. Beyond the sample's size they repeat."""
    sample = _load_shuffled_sample()
    return sample.take(np.arange(count) % len(sample))


def enumerate_smiles(size: str, count: int) -> list[str]:
    """Return `count` random derivatives of the scaffold of `size`, of which there are 10,000."""
    combinations = np.random.default_rng(0).permutation(list(product(SUBSTITUENTS, repeat=4)))
    return [SCAFFOLDS[size].format(*substituents) for substituents in combinations[:count]]


def iterate_pool_chunks(distinct_count: int, count: int) -> Iterator[MoleculeSet]:
    """Yield `count` unlabeled molecules, cycling through `load_sample(distinct_count)`."""
    molecules = load_sample(distinct_count).select_labels()
    for start in range(0, count, CHUNK_SIZE):
        yield molecules.take(np.arange(start, min(start + CHUNK_SIZE, count)) % distinct_count)
