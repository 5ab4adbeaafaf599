"""Recipe auto under a time limit: which xTB calculations and which stages the time pays for."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from pseudosig_cli import runtime
from pseudosig_cli.array_types import BoolArray
from pseudosig_cli.config.schedule import MAX_KERNEL_SIZE, StageKind
from pseudosig_cli.config.schema import RunConfig, Settings
from pseudosig_cli.data.molecules import MoleculeSet
from pseudosig_cli.events import MessageEvent, emit_event
from pseudosig_cli.host import get_core_count
from pseudosig_cli.proxy.labels import (
    AUXILIARY_COST_FACTOR,
    compute_uncached_fraction,
    estimate_xtb_seconds,
    measure_xtb_slowdown,
)
from pseudosig_cli.training.planner import Planner, SplitSizes, ThroughputEstimate
from pseudosig_cli.training.proxy_data import MAX_LABELED_TIME_FRACTION, MAX_PROXY_TIME_FRACTION
from pseudosig_cli.training.splitting import DataSplit

XTB_PROBE_SECONDS = 0.3
CACHE_PROBE_SIZE = 50
MAX_AUXILIARY_TIME_FRACTION = 0.8  # for all methods on the labeled molecules
MIN_XTB_LABEL_COUNT = 200  # with xTB on fewer labels than this, the kernel model is better off without it
MIN_STEPS_FROM_SCRATCH = 200
# A stage with fewer steps than this is skipped. The value is the setting that skips it.
MIN_STEP_COUNTS = {
    StageKind.PRETRAINING: (200, "warm_epochs"),
    StageKind.EPISODE: (20, "episodes"),
    StageKind.TEACHER: (40, "teachers"),
}


def get_budget_defaults(
    config: RunConfig, explicit: Settings, split: DataSplit, throughput: ThroughputEstimate, elapsed_seconds: float
) -> dict[str, Any]:
    """Return the settings that turn off what does not fit the time limit. Those in `explicit` are never changed."""
    time_limit = config.time_limit
    if config.recipe != "auto" or config.schedule or not time_limit:
        return {}
    defaults: dict[str, Any] = {}

    def turn_off(key: str, value: Any, description: str) -> None:
        if key not in explicit and (config.to_settings() | defaults)[key] != value:
            defaults[key] = value
            emit_event(MessageEvent(f"The time limit is too short for {description}."))

    xtb_seconds = 0.0
    if config.proxy == "xtb":
        seconds = estimate_xtb_seconds(split.molecules.sizes) * _find_first_occurrences(split.molecules)
        slowdown = measure_xtb_slowdown(split.molecules, XTB_PROBE_SECONDS) / get_core_count()
        seconds *= runtime.broadcast_json(slowdown)
        uncached_fraction = compute_uncached_fraction(split.molecules, split.train[:CACHE_PROBE_SIZE])
        seconds[: len(split.graph_hashes)] *= runtime.broadcast_json(uncached_fraction)
        gas_seconds = seconds[: min(len(split.graph_hashes), MAX_KERNEL_SIZE)].sum()
        if seconds[split.train[:MIN_XTB_LABEL_COUNT]].sum() > MAX_LABELED_TIME_FRACTION * time_limit:
            turn_off("proxy", "none", "xTB on these molecules")
        if config.has_kernel_model and not defaults:
            if (2 + AUXILIARY_COST_FACTOR) * gas_seconds > MAX_AUXILIARY_TIME_FRACTION * time_limit:
                turn_off("full_correction", False, "three xTB methods on every label, so only GFN2 is used")
            if 2 * gas_seconds > MAX_LABELED_TIME_FRACTION * time_limit:
                turn_off("solvation", False, "xTB's solvation energy")
        if "proxy" not in defaults:
            cost = 1 + defaults.get("solvation", config.solvation)
            cost += AUXILIARY_COST_FACTOR * defaults.get("full_correction", config.full_correction)
            labeled_seconds = min(cost * gas_seconds, MAX_LABELED_TIME_FRACTION * time_limit)
            xtb_seconds = max(labeled_seconds, min(seconds.sum(), MAX_PROXY_TIME_FRACTION * time_limit))

    remaining_seconds = runtime.broadcast_json(time_limit - elapsed_seconds - xtb_seconds)
    sizes = SplitSizes(len(split.train), len(split.valid), len(split.pool), len(split.molecules))
    sizes = replace(sizes, atom_labels_per_molecule=split.atom_labels_per_molecule)
    for kind, (min_step_count, key) in MIN_STEP_COUNTS.items():
        planner = Planner(config.model_validate(config.to_settings() | defaults), sizes, throughput)
        counts = [stage.step_count for stage in planner.plan_schedule(remaining_seconds).stages if stage.kind == kind]
        if not planner.config.is_finetuning:
            min_step_count = max(min_step_count, MIN_STEPS_FROM_SCRATCH * (kind == StageKind.TEACHER))
        is_required = kind == StageKind.EPISODE and config.select
        if min(counts, default=math.inf) < min(min_step_count, planner.count_full_steps(kind)) and not is_required:
            turn_off(key, 0, f"stage '{kind}', which is skipped")
    return defaults


def _find_first_occurrences(molecules: MoleculeSet) -> BoolArray:
    """A geometry that is repeated, as under several conditions, is calculated once."""
    checksums = np.add.reduceat(np.abs(molecules.positions).sum(1), molecules.offsets[:-1])
    return np.isin(np.arange(len(molecules)), np.unique(checksums, return_index=True)[1])
