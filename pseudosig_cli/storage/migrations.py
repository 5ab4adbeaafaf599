"""Migrations of stored models and checkpoints from each released run format to the next."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from pseudosig_cli.storage.serialization import ArrayDict, filter_by_prefix

# Regular expressions over format 3's keys and their replacements, applied in order.
_V3_MODULE_KEYS = {
    r"^((?:student|networks\.\w+|teachers\.ensemble\.(?:warm|members\.\d+))\.)(backbone|readout)\.": r"\1encoder.\2.",
    r"^((?:student|networks\.\w+|teachers\.ensemble\.(?:warm|members\.\d+))\.)output\.": r"\1heads.0.",
}
_V3_MODEL_KEYS = _V3_MODULE_KEYS | {
    r"^student\.": "student.members.0.",
    r"^uncertainty\.": "student.uncertainty.",
    r"^teachers\.ensemble\.warm\.": "teachers.pretrained.",
    r"^teachers\.ensemble\.members\.": "teachers.members.",
    r"^teachers\.ensemble\.proxy_scale\.": "teachers.correction.proxy_scaler.",
    r"^teachers\.ensemble\.correction\.": "teachers.correction.regression.",
    r"^teachers\.ensemble\.second_opinions$": "teachers.uses_auxiliary_methods",
    r"^(\w+)\.uncertainty\.calibration\.": r"\1.calibrator.error_model.",
    r"^(\w+)\.uncertainty\.surroundings\.": r"\1.calibrator.reference.",
    r"(regression|error_model)\.slopes$": r"\1.coefficients",
    r"error_model\.span$": "error_model.log_scale_range",
    r"error_model\.reach$": "error_model.novelty_thresholds",
    r"error_model\.ceiling$": "error_model.max_novelty_ratios",
    r"reference\.neighbourhood\.centre$": "reference.labeled.center",
    r"reference\.neighbourhood\.axes$": "reference.labeled.axes",
    r"reference\.neighbourhood\.labeled$": "reference.labeled.points",
    r"reference\.groups\.keys$": "reference.environments.hashes",
    r"reference\.groups\.counts$": "reference.environments.counts",
    r"reference\.groups\.saturation$": "reference.environments.saturated_degree",
    r"reference\.held_out$": "reference.held_out_points",
    r"reference\.outcomes$": "reference.held_out_values",
    r"^teachers\.": "stack.",
}
_V3_CHECKPOINT_KEYS = _V3_MODULE_KEYS | {
    r"^networks\.warm\.": "models.pretrained.",
    r"^networks\.": "models.",
    r"^pseudo_labels\.rows$": "pseudo_labels.indices",
}
_UNNAMED_STATE = "unnamed"


def migrate_model(arrays: ArrayDict, version: int) -> ArrayDict:
    """Formats 5 and 6 only add keys, which may be absent."""
    for migration in (migrate_model_v1_to_v2, migrate_model_v2_to_v3, migrate_model_v3_to_v4)[version - 1 :]:
        arrays = migration(arrays)
    return arrays


def migrate_model_v1_to_v2(arrays: ArrayDict) -> ArrayDict:
    """Format 1 stored no atom environments, so unseen ones must not widen its intervals."""
    added = {}
    for prefix in _get_calibration_prefixes(arrays):
        added[f"{prefix}.calibration.reach"] = np.append(arrays[f"{prefix}.calibration.reach"], np.inf)
        added[f"{prefix}.calibration.ceiling"] = np.full(3, np.inf)
        added[f"{prefix}.surroundings.groups.keys"] = np.empty(0, np.uint64)
        added[f"{prefix}.surroundings.groups.counts"] = np.empty(0, np.int64)
    if "teachers.uncertainty.calibration.reach" in arrays:
        added["teachers.ensemble.second_opinions"] = np.array(False)
    return arrays | added


def migrate_model_v2_to_v3(arrays: ArrayDict) -> ArrayDict:
    """Format 2 distinguished atom environments by their elements alone."""
    prefixes = _get_calibration_prefixes(arrays)
    return arrays | {f"{prefix}.surroundings.groups.saturation": np.array(0) for prefix in prefixes}


def migrate_model_v3_to_v4(arrays: ArrayDict) -> ArrayDict:
    """Format 4 stores the student and the teachers in one layout, and a proxy scaler's atom columns."""
    arrays = _rename_keys(arrays, _V3_MODEL_KEYS) | dict.fromkeys(
        ("student.uses_auxiliary_methods", "prefers_student"), np.array(False)
    )
    if "stack.correction.proxy_scaler.channels" in arrays:
        arrays |= {f"stack.correction.proxy_scaler.atom_{name}": np.empty(0) for name in ("shifts", "scales")}
    return arrays


def migrate_checkpoint_v3_to_v4(arrays: ArrayDict, header: dict[str, Any]) -> tuple[ArrayDict, dict[str, Any]]:
    """Formats 1 to 3 had one stage and round counter, and optimizer state by list index."""
    position = header["position"]
    stages = header["schedule"]["stages"]
    completed = [stage["rounds"] for stage in stages[: position["stage"]]]
    completed += [stage["rounds"][: position["round"]] for stage in stages[position["stage"] :][:1]]
    progress = {key: position[key] for key in ("seconds", "best_mae", "best_episode", "history")}
    progress["has_best_model"] = math.isfinite(position["best_mae"])
    progress["completed_rounds"] = completed + [[]] * (len(stages) - len(completed))
    optimizer_state = filter_by_prefix(arrays, "optimizer")
    arrays = _rename_keys({k: v for k, v in arrays.items() if not k.startswith("optimizer.")}, _V3_CHECKPOINT_KEYS)
    if optimizer_state:
        values = [optimizer_state[str(index)].ravel() for index in range(len(optimizer_state))]
        arrays[f"optimizer.{position['stage']}.{_UNNAMED_STATE}"] = np.concatenate(values)
    return arrays, {"schedule": header["schedule"], "progress": progress}


def name_optimizer_state(stored: ArrayDict, state: Mapping[str, Tensor]) -> ArrayDict:
    """Split the concatenated state of a migrated checkpoint by the names and shapes of the optimizer's `state`."""
    if _UNNAMED_STATE not in stored:
        return stored
    parts = np.split(stored[_UNNAMED_STATE], np.cumsum([tensor.numel() for tensor in state.values()])[:-1])
    return {name: part.reshape(tensor.shape) for (name, tensor), part in zip(state.items(), parts, strict=True)}


def _get_calibration_prefixes(arrays: ArrayDict) -> list[str]:
    return [prefix for prefix in ("uncertainty", "teachers.uncertainty") if f"{prefix}.calibration.reach" in arrays]


def _rename_keys(arrays: ArrayDict, replacements: Mapping[str, str]) -> ArrayDict:
    for pattern, replacement in replacements.items():
        arrays = {re.sub(pattern, replacement, key): array for key, array in arrays.items()}
    return arrays
