"""Objects as named arrays in safetensors files, which hold data and never code.

Every stored key is declared in STORED_KEYS, so Python names can change without changing the format.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

import numpy as np
import safetensors
import safetensors.numpy
import torch
from numpy.typing import NDArray
from torch import nn

from pseudosig_cli import filesystem
from pseudosig_cli.data.targets import LabelScaler
from pseudosig_cli.errors import PseudosigError
from pseudosig_cli.inference.applicability import ApplicabilityDomain, AtomEnvironmentCounts
from pseudosig_cli.inference.atom_features import AtomFeaturizer
from pseudosig_cli.inference.calibration import CalibrationReferenceSet, NeighborCalibrator
from pseudosig_cli.inference.conditions import Condition
from pseudosig_cli.inference.error_model import ErrorModel, PredictionInterval
from pseudosig_cli.inference.features import Featurizer
from pseudosig_cli.inference.gaussian_process import BlockKernel, GaussianProcess
from pseudosig_cli.inference.intervals import IntervalCalibrator, VarianceCalibrator
from pseudosig_cli.inference.kernel_model import FeaturePipeline, KernelModel
from pseudosig_cli.inference.nearest_neighbors import NearestNeighborIndex
from pseudosig_cli.inference.predictor import EnsemblePrediction, Predictor
from pseudosig_cli.inference.ridge_correction import RidgeCorrection
from pseudosig_cli.inference.trained_model import ModelArtifacts
from pseudosig_cli.linalg import RidgeRegression
from pseudosig_cli.nn.proxy_scaler import ProxyScaler

ArrayDict = dict[str, NDArray[Any]]

# For each type, its stored keys in the order of its fields.
STORED_KEYS: dict[type, str] = {
    ModelArtifacts: "student stack scaling domain selection graphs prefers_student held_out",
    Predictor: "members pretrained uses_auxiliary_methods kernel calibrator correction",
    EnsemblePrediction: "mean interval ensemble_std",
    PredictionInterval: "std half_width out_of_distribution",
    KernelModel: "features process network_weight calibrator variance_calibrator",
    VarianceCalibrator: "std_ratio interval_ratio",
    FeaturePipeline: "featurizer proxy_scaler pretraining_hashes conditions atom_featurizer",
    AtomFeaturizer: "elements labeled_elements",
    Condition: "name kind unit categories",
    Featurizer: "element_offsets probe_descriptors",
    GaussianProcess: "blocks amplitude noise coefficients variance_reduction",
    BlockKernel: "center scale reference linear_weight distance_weight",
    IntervalCalibrator: "input_range excess_thresholds familiar_limits coefficients std_ratio interval_ratio widening",
    LabelScaler: "offsets shift scale element_scales",
    ApplicabilityDomain: "elements charges multiplicities embedded unlabeled_elements",
    ProxyScaler: "channels columns atom_shifts atom_scales",
    RidgeCorrection: "proxy_scaler regression",
    RidgeRegression: "coefficients intercept",
    NeighborCalibrator: "reference error_model",
    CalibrationReferenceSet: "labeled environments held_out_points held_out_values",
    NearestNeighborIndex: "center axes points",
    AtomEnvironmentCounts: "hashes counts saturated_degree",
    ErrorModel: "coefficients intercept log_scale_range std_ratio interval_ratio novelty_thresholds max_novelty_ratios",
}


def encode_value(value: Any, prefix: str = "") -> ArrayDict:
    """Flatten nested objects, mappings, lists and modules into arrays under dotted keys. None is omitted."""
    if value is None:
        return {}
    if isinstance(value, nn.Module):
        value = value.state_dict()
    elif type(value) in STORED_KEYS:
        value = {key: getattr(value, name) for key, (name, _) in _get_stored_fields(type(value)).items()}
    elif isinstance(value, list):
        value = dict(enumerate(value))
    elif isinstance(value, str):
        value = np.frombuffer(value.encode(), np.uint8)
    if not isinstance(value, Mapping):
        array = value.detach().cpu().numpy() if isinstance(value, torch.Tensor) else value
        return {prefix.rstrip("."): np.asarray(array, order="C")}
    return {name: array for key, item in value.items() for name, array in encode_value(item, f"{prefix}{key}.").items()}


def decode_value(
    value_type: Any, arrays: ArrayDict, key: str = "", build_module: Callable[[str], nn.Module] | None = None
) -> Any:
    """Invert `encode_value` for the value at `key`. `build_module(key)` returns the module to load weights into."""
    prefix = f"{key}." if key else ""
    origin = get_origin(value_type)
    if origin is UnionType or type(None) in get_args(value_type):
        is_stored = key in arrays or any(name.startswith(prefix) for name in arrays)
        return decode_value(get_args(value_type)[0], arrays, key, build_module) if is_stored else None
    if value_type in STORED_KEYS:
        fields = _get_stored_fields(value_type).items()
        return value_type(*(decode_value(hint, arrays, prefix + name, build_module) for name, (_, hint) in fields))
    if origin in (list, dict):
        item_type = get_args(value_type)[-1]
        names = sorted({name.split(".")[0] for name in filter_by_prefix(arrays, key)})
        items = {name: decode_value(item_type, arrays, prefix + name, build_module) for name in names}
        return items if origin is dict else [items[str(index)] for index in range(len(items))]
    if build_module and origin is None and issubclass(value_type, nn.Module):
        return load_module_state(build_module(key), filter_by_prefix(arrays, key))
    if value_type is str:
        return arrays[key].tobytes().decode()
    return value_type(arrays[key]) if value_type in (bool, int, float) else arrays[key]


def _get_stored_fields(value_type: type) -> dict[str, tuple[str, Any]]:
    """Map each stored key to its field's name and type."""
    return dict(zip(STORED_KEYS[value_type].split(), get_type_hints(value_type).items(), strict=True))


def filter_by_prefix(arrays: ArrayDict, prefix: str) -> ArrayDict:
    """Return the arrays under `prefix`, with it and its dot removed from their keys."""
    return {key.removeprefix(f"{prefix}."): array for key, array in arrays.items() if key.startswith(f"{prefix}.")}


def load_module_state(module: nn.Module, arrays: ArrayDict) -> nn.Module:
    module.load_state_dict({key: torch.from_numpy(array) for key, array in arrays.items()})
    return module


def write_arrays(path: Path, content: Any, header: Any = None) -> None:
    """Write `encode_value(content)` atomically, with `header` as JSON in the file's metadata."""
    with filesystem.write_atomically(path) as temporary_path:
        temporary_path.write_bytes(safetensors.numpy.save(encode_value(content), {"notes": json.dumps(header)}))


@contextmanager
def read_arrays(path: Path) -> Iterator[tuple[ArrayDict, Any]]:
    """Yield the arrays and the header. A missing key or wrong shape inside the block is reported as damage."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            header = json.loads(file.metadata()["notes"])
        yield arrays, header
    except (safetensors.SafetensorError, LookupError, TypeError, ValueError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:200]
        raise PseudosigError(
            f"{path} is damaged or does not fit its settings ({cause}). Restore it, or delete it and train again."
        ) from None
