"""Recipes: default settings, and the one table of rules that adapt them to the size of the data."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from pseudosig_cli.config.choices import BUILTIN_ENCODER, ENCODER_SUFFIX
from pseudosig_cli.config.schema import Settings

# The two thresholds. Each switches a stage, which no interpolation could do.
MAX_CROSS_VALIDATION_LABELS = 3000  # above it, a tenth of the labels is a precise enough validation set
FULL_DATA_MIN_LABELS = 50_000  # the paper's full-data schedule; one long training beats several short ones
MAX_ATOMS_PER_BATCH = 2400  # 128 molecules of QM9; bounds the time of one step

_MUON_DEFAULTS = {
    "backbone": "painn",
    "pooling": "auto",
    "optimizer": "muon",
    "halve_every": None,
    "weight_decay": 0.01,
    "clip_norm": 1.0,
    "batch_size": 64,
}
# Deviations from the published method, chosen on QM9 validation data with 1,100 labels. See docs/method.md.
PAPER_SAFEGUARDS = {"weighting": "likelihood", "labeled_position_noise": 0.05, "pool_position_noise": 0.15}
RECIPES: dict[str, Settings] = {
    "paper": PAPER_SAFEGUARDS,
    "supervised": {**_MUON_DEFAULTS, "learning_rate": 2e-3, "episodes": 0},
    "auto": {
        **_MUON_DEFAULTS,
        "proxy": "xtb",
        "warm_epochs": 100,
        "teachers": 5,
        "full_correction": True,
        "solvation": True,
        "episodes": 2,
    },
}


@dataclass(frozen=True)
class DataSize:
    label_count: int
    pool_size: int
    mean_atom_count: float = 1.0

    @property
    def molecule_count(self) -> int:
        return self.label_count + self.pool_size

    @property
    def molecules_per_label(self) -> float:
        return self.molecule_count / self.label_count


@dataclass(frozen=True)
class SizeRule:
    """A default that is linear in the logarithm of `variable` between `points`, and constant beyond them."""

    variable: Literal["label_count", "molecule_count", "molecules_per_label"]
    points: dict[int, float]

    def compute_value(self, size: DataSize) -> float:
        value = np.interp(np.log(getattr(size, self.variable)), np.log(list(self.points)), list(self.points.values()))
        return float(f"{value:.3g}")


# Recipe auto. The values for 1,000 labels with 100,000 molecules were tuned on QM9 validation data; the other points
# extend them without jumps and are not tuned.
SIZE_RULES = {
    "batch_size": SizeRule("molecule_count", {1000: 32, 30_000: 128}),
    "learning_rate": SizeRule("molecule_count", {1000: 6e-4, 30_000: 1.4e-3}),
    "warm_learning_rate": SizeRule("molecule_count", {1000: 3e-3, 30_000: 4e-3}),
    "first_epochs": SizeRule("label_count", {200: 200, 1000: 80, 10_000: 40, FULL_DATA_MIN_LABELS: 300}),
    "frozen_share": SizeRule("molecules_per_label", {10: 0.0, 40: 0.5}),
    "episode_epochs": SizeRule("molecule_count", {3000: 5, 100_000: 1.5}),
}
# These replace the above when the start is a pretrained encoder. The first points were chosen on held-out parts of the
# training sets of QM9, FreeSolv, ESOL and the dyes.
ENCODER_SIZE_RULES = {
    "batch_size": SizeRule("molecule_count", {300: 16, 1000: 32, 30_000: 128}),
    "learning_rate": SizeRule("molecule_count", {1000: 2e-3, 30_000: 1.4e-3}),
    "first_epochs": SizeRule("label_count", {200: 60, 1000: 40, 10_000: 40, FULL_DATA_MIN_LABELS: 300}),
    "frozen_share": SizeRule("label_count", {3000: 0.5, FULL_DATA_MIN_LABELS: 0.0}),
}
TIME_LIMIT_RULE = SizeRule("molecule_count", {500: 180, 1500: 240, 30_000: 1800})  # seconds on a CPU
ENCODER_LEARNING_RATE_FACTOR = 0.5  # continued pretraining must not erase what the encoder has learned


def get_recipe_defaults(settings: Settings, size: DataSize | None = None) -> dict[str, Any]:
    """Return the defaults of the recipe that `settings` name, for data of `size` if that is known."""
    recipe = str(settings.get("recipe", "auto"))
    defaults = dict(RECIPES.get(recipe, {}))
    if recipe == "paper" and size and size.label_count >= FULL_DATA_MIN_LABELS:
        defaults |= {"first_epochs": 100, "episode_epochs": 75, "halve_every": 25}
        defaults |= {"labeled_position_noise": 0, "pool_position_noise": 0}  # measured only with few labels
    if recipe == "auto" and size:
        defaults |= _get_auto_defaults({**defaults, **settings}, size)
    if recipe == "supervised" and settings.get("select"):  # plain self-training
        defaults |= {"episodes": 5, "episode_epochs": 2}
    if settings.get("head") in ("gaussian", "point"):
        defaults["weighting"] = "aleatoric" if settings["head"] == "gaussian" else "uniform"
    return defaults


def _get_auto_defaults(settings: Settings, size: DataSize) -> dict[str, Any]:
    init = str(settings.get("init"))
    rules = SIZE_RULES | (ENCODER_SIZE_RULES if init == BUILTIN_ENCODER or init.endswith(ENCODER_SUFFIX) else {})
    defaults: dict[str, Any] = {key: rule.compute_value(size) for key, rule in rules.items()}
    defaults["batch_size"] = max(2, int(min(defaults["batch_size"], MAX_ATOMS_PER_BATCH / size.mean_atom_count)))
    # With half of every batch, few labels would be memorized and outweigh the pseudo-labels.
    defaults["labeled_share"] = min(3 * size.label_count / size.molecule_count, 0.5)
    if size.label_count >= FULL_DATA_MIN_LABELS:
        defaults |= {"teachers": 0, "correction": False}
    if settings.get("init") not in (None, "none"):
        defaults["warm_learning_rate"] *= ENCODER_LEARNING_RATE_FACTOR
    elif settings["proxy"] == "none" or settings["warm_epochs"] == 0:  # from scratch
        defaults |= {"first_epochs": 300, "learning_rate": RECIPES["supervised"]["learning_rate"]}
    return defaults
