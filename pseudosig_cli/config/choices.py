"""The allowed values of enumerated settings. Imports neither numpy nor torch, so the CLI starts quickly."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

Criterion = Literal[
    "random",
    "confidence",
    "ppp",
    "multi-model",
    "occam",
    "multi-label",
    "multi-label-log",
    "multi-data",
    "alpha-cut",
    "gsd",
]

CRITERION_NAMES: tuple[Criterion, ...] = get_args(Criterion)


@dataclass(frozen=True)
class AblationVariant:
    description: str
    overrides: dict[str, Any] = field(default_factory=dict)
    dropped_stages: tuple[str, ...] = ()  # their steps go to the other stages


ABLATION_VARIANTS = {
    "full": AblationVariant("the whole method"),
    "pseudo-label": AblationVariant("no pool; the same steps and restarts on the labels alone", {"use_pool": False}),
    "uncertainty": AblationVariant(
        "relabel every epoch, with no evidential head and no weights",
        {"head": "point", "weighting": "uniform", "relabel": "epoch"},
    ),
    "student": AblationVariant("a freshly initialised model in each episode", {"fresh_student": True}),
    "uniform": AblationVariant("equal weights for all pseudo-labels", {"weighting": "uniform"}),
    "warm-start": AblationVariant("auto only: no training on proxy labels", {"warm_epochs": 0}, ("warm start",)),
    "teachers": AblationVariant(
        "auto only: no teachers or kernel model; the student labels the pool itself",
        {"teachers": 0, "correction": False},
        ("teacher",),
    ),
    "correction": AblationVariant("auto only: teachers without the kernel model", {"correction": False}),
    "episodes": AblationVariant("auto only: no episodes", {"episodes": 0}, ("episode",)),
}
PAPER_VARIANTS = ["pseudo-label", "uncertainty", "student", "uniform"]

ENCODER_SUFFIX = ".safetensors"
BUILTIN_ENCODER = "builtin"  # as a value of `init`
BUILTIN_ENCODER_PATH = Path(__file__).parents[1] / "encoder.safetensors"

PREDICTOR_TITLES = {  # by their keys in a run's record
    "constant": "a constant",
    "linear_xtb": "a linear fit on xTB",
    "linear_proxy": "a linear fit on the proxy label",
    "fingerprint_ridge": "a fingerprint ridge",
    "kernel": "the kernel model",
    "networks": "the teacher networks",
    "stack": "the stack",
    "student": "the student network",
}


def get_predictor_titles(has_element_offsets: bool) -> dict[str, str]:
    return PREDICTOR_TITLES | ({"constant": "atomic offsets alone"} if has_element_offsets else {})
