"""From a request to a schedule, in one direction: request, data, configuration, schedule."""

import hashlib
import math
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pseudosig_cli import runtime
from pseudosig_cli.backbone import registry
from pseudosig_cli.backbone.batches import MoleculeStore
from pseudosig_cli.config.choices import BUILTIN_ENCODER, BUILTIN_ENCODER_PATH
from pseudosig_cli.config.recipes import MAX_CROSS_VALIDATION_LABELS, TIME_LIMIT_RULE, DataSize
from pseudosig_cli.config.resolution import get_absolute_paths, resolve_config
from pseudosig_cli.config.schedule import Schedule, Stage, StageKind
from pseudosig_cli.config.schema import RunConfig, Settings, validate_settings
from pseudosig_cli.data.molecules import MoleculeSet
from pseudosig_cli.data.targets import is_extensive
from pseudosig_cli.errors import PseudosigError
from pseudosig_cli.events import MessageEvent, emit_event
from pseudosig_cli.formatting import format_duration
from pseudosig_cli.inference.atom_features import MAX_ATOM_COUNT
from pseudosig_cli.inference.conditions import compute_condition_blocks
from pseudosig_cli.nn.model import build_model
from pseudosig_cli.storage.encoder_store import EncoderCache
from pseudosig_cli.training import timing
from pseudosig_cli.training.budget import get_budget_defaults
from pseudosig_cli.training.initialization import InitialWeights, load_initial_weights
from pseudosig_cli.training.planner import Planner, SplitSizes, ThroughputEstimate, compute_settings_hash
from pseudosig_cli.training.proxy_data import ProxyData, compute_proxy_data
from pseudosig_cli.training.splitting import DataSplit, load_split
from pseudosig_cli.workflows.prediction_request import create_selection_error

BACKBONE_KEYS = ("backbone", "backbone_options")
MIN_CONTINUED_PRETRAINING_POOL_SIZE = 5000  # a pretrained encoder gains nothing from fewer new molecules
GPU_TIME_LIMIT_FACTOR = 1 / 3
MIN_DEFAULT_TIME_LIMIT = 180.0
# A cached encoder is reused if it is worth this fraction of the time limit, or has this fraction of a new one's steps.
MIN_CACHED_TIME_FRACTION = 1 / 3
MIN_CACHED_STEP_FRACTION = 0.75


@dataclass(frozen=True)
class ResolvedRun:
    config: RunConfig
    split: DataSplit
    test: MoleculeSet | None
    initial: InitialWeights | None
    store: MoleculeStore
    throughput: ThroughputEstimate

    @property
    def encoder_cache(self) -> EncoderCache:
        checksum = self.initial.checksum if self.initial else ""
        if checksum is None:  # the initial weights come from a run, which may change
            return EncoderCache(None)
        return EncoderCache.locate(
            self.config, self.split.molecules, len(self.split.train), len(self.split.valid), checksum
        )


@dataclass(frozen=True)
class Plan:
    proxy: ProxyData
    planner: Planner
    schedule: Schedule


def resolve_run(
    settings: Settings, output_directory: Path, timer: timing.Timer, builtin_path: Path = BUILTIN_ENCODER_PATH
) -> ResolvedRun:
    """Load the data, and decide every setting that depends on them, on the device or on the time limit."""
    explicit = {**settings, **get_absolute_paths(settings)}
    request = resolve_config(explicit)
    device = runtime.select_device(request.device)
    if request.init not in (None, BUILTIN_ENCODER) and Path(str(request.init)).resolve() == output_directory.resolve():
        raise PseudosigError(f"--init and -o both name {output_directory}. Write the new run to another directory.")
    initial = load_initial_weights(request, device, builtin_path)
    if "init" not in explicit and (initial := _load_default_encoder(request, device)):
        explicit["init"] = BUILTIN_ENCODER
        request = request.model_copy(update={"init": BUILTIN_ENCODER})
    backbone = (initial.backbone_settings if initial else {}) | {
        key: explicit[key] for key in BACKBONE_KEYS if key in explicit
    }
    backbone = _complete_backbone_settings({"backbone": request.backbone} | backbone)
    split, test = load_split(request, initial.label_hashes if initial and len(initial.label_hashes) else None)

    derived = backbone | {"init": request.init, "target": split.target.name}
    if split.target.scope == "atom" or request.scope == "atom":
        derived |= _get_atom_settings(request, split)
    elif request.pooling == "auto":
        extensive = is_extensive(split.molecules.composition[split.train], split.labels[split.train])
        derived["pooling"] = "sum" if extensive else "mean"
    defaults = _get_data_defaults(request, split, initial, device) if request.recipe == "auto" else {}
    if (defaults | explicit).get("cross_validate"):
        split = split.merge_validation()
    size = DataSize(len(split.train), len(split.pool), float(split.molecules.sizes.mean()))
    config = resolve_config(defaults | explicit | derived, size)
    if config.schedule and config.schedule.settings_hash not in (
        "",
        compute_settings_hash(config, len(split.train), len(split.pool)),
    ):
        emit_event(MessageEvent("The stored schedule was made for other settings or data, so a new one is planned."))
        derived["schedule"] = None
        config = config.model_copy(update={"schedule": None})

    store = MoleculeStore(split.molecules, build_model(config, 0).encoder.backbone.cutoff, device)
    throughput = timing.measure_throughput(config, store)
    if budget_defaults := get_budget_defaults(config, explicit, split, throughput, timer.elapsed):
        config = resolve_config(defaults | budget_defaults | explicit | derived, size)  # other defaults depend on them
    _check_config(config, split, initial)
    return ResolvedRun(config, split, test, initial, store, throughput)


def _get_atom_settings(request: RunConfig, split: DataSplit) -> dict[str, Any]:
    """No atom feature reads the solvation energy or the auxiliary xTB methods."""
    target = split.target
    if target.scope != "atom" or request.pooling in ("sum", "mean"):
        raise PseudosigError(
            f"{target.name} has a value for each {target.scope}, and pooling={request.pooling} does not. Leave it out."
        )
    if request.select:
        raise create_selection_error(target.name)
    sizes = split.molecules.sizes[: len(split.graph_hashes)]
    if sizes.max() > MAX_ATOM_COUNT:
        raise PseudosigError(
            f"{split.molecules.ids[sizes.argmax()]} has {sizes.max():,} atoms, and per-atom targets allow at most "
            f"{MAX_ATOM_COUNT:,}. Extract the region of interest."
        )
    return {"pooling": "atom", "solvation": False, "full_correction": False}


def _load_default_encoder(request: RunConfig, device: torch.device) -> InitialWeights | None:
    """Return the built-in encoder, if it fits the recipe, the backbone and its options."""
    if request.recipe != "auto" or request.pooling == "paper":
        return None
    initial = load_initial_weights(request.model_copy(update={"init": BUILTIN_ENCODER}), device)
    assert initial
    has_same_options = request.backbone_options.items() <= initial.backbone_settings["backbone_options"].items()
    return initial if request.backbone == initial.backbone_settings["backbone"] and has_same_options else None


def _complete_backbone_settings(settings: Settings) -> dict[str, Any]:
    """Return `backbone`, and `backbone_options` with the backbone's defaults."""
    schema = registry.find_backbone(settings["backbone"])[1].config
    options = validate_settings(schema, settings.get("backbone_options", {}), "backbone_options.")
    return {"backbone": settings["backbone"], "backbone_options": options.model_dump(mode="json")}


def _get_data_defaults(
    request: RunConfig, split: DataSplit, initial: InitialWeights | None, device: torch.device
) -> dict[str, Any]:
    """Return the defaults of recipe auto that depend on more than the size of the data."""
    label_count = len(split.graph_hashes)
    has_learned_labels = bool(initial and len(initial.label_hashes))
    can_cross_validate = not (request.valid or has_learned_labels) and bool(request.correction or request.teacher_count)
    defaults: dict[str, Any] = {"cross_validate": can_cross_validate and label_count <= MAX_CROSS_VALIDATION_LABELS}
    if initial and has_learned_labels and initial.target == split.target.name:
        defaults["teachers"] = 0  # their folds would not be held out
    if initial and initial.elements is not None and not np.isin(split.molecules.numbers, initial.elements).all():
        defaults["frozen_share"] = 0  # the first weights embed the elements, and the encoder lacks some
    if initial and initial.proxy == request.proxy:
        is_finished_run = initial.checksum is None
        if is_finished_run or len(split.pool) < MIN_CONTINUED_PRETRAINING_POOL_SIZE:
            defaults["warm_epochs"] = 0
    if not request.time_limit and not request.schedule:
        seconds = TIME_LIMIT_RULE.compute_value(DataSize(label_count, len(split.pool)))
        defaults["time_limit"] = max(
            MIN_DEFAULT_TIME_LIMIT, seconds * (GPU_TIME_LIMIT_FACTOR if device.type == "cuda" else 1)
        )
        emit_event(MessageEvent(f"No --time-limit: allowing up to {format_duration(defaults['time_limit'])}."))
    return defaults


def _check_config(config: RunConfig, split: DataSplit, initial: InitialWeights | None) -> None:
    if initial:
        if _complete_backbone_settings(initial.backbone_settings) != config.model_dump(include=set(BACKBONE_KEYS)):
            raise PseudosigError(
                f"init={config.init} has another backbone or other options. Leave them out to take its own, "
                "or pass --init none."
            )
        has_learned_labels = np.isin(split.graph_hashes[split.train], initial.label_hashes).any()
        if (config.teacher_count or config.cross_validate) and initial.target == config.target and has_learned_labels:
            raise PseudosigError(
                f"{config.init} has already learned some of these labels, so teachers that start from it would get "
                "intervals that are too narrow. Use --recipe supervised or paper, or --set teachers=0."
            )
    if config.teacher_count > len(split.train):
        raise PseudosigError(f"{len(split.train)} training labels are too few for {config.teacher_count} teachers.")
    # A model with no stage would be used untrained.
    expected_counts = {StageKind.PRETRAINING: int(config.has_pretraining), StageKind.TEACHER: config.teacher_count}
    for kind, expected_count in expected_counts.items():
        if config.schedule and (actual_count := len(config.schedule.get_stage_indices(kind))) != expected_count:
            raise PseudosigError(
                f"The schedule has {actual_count} stage(s) named '{kind}', and the settings need {expected_count}. "
                "Change one of them, or leave the schedule out."
            )


def plan_run(run: ResolvedRun, timer: timing.Timer, stored: Schedule | None) -> Plan:
    """Compute the proxy labels, then divide the remaining time, unless a `stored` schedule fixes both."""
    config = run.config
    split = run.split

    def build_plan(proxy_size: int | None, cached_stage: Stage | None = None) -> Plan:
        proxy = compute_proxy_data(config, split, proxy_size, stored.auxiliary_size if stored else None)
        sizes = SplitSizes(
            len(split.train),
            len(split.valid),
            len(split.pool),
            len(proxy.pretraining_indices),
            proxy.attempted_count or len(split.train),
            split.atom_labels_per_molecule,
        )
        planner = Planner(config, sizes, run.throughput)
        if stored:
            return Plan(proxy, planner, stored)
        seconds = runtime.broadcast_json(config.time_limit - timer.elapsed) if config.time_limit else math.inf
        schedule = planner.plan_schedule(seconds, cached_stage)
        proxy_sizes = {"proxy_size": proxy.attempted_count, "auxiliary_size": proxy.auxiliary_count}
        return Plan(proxy, planner, schedule.model_copy(update=proxy_sizes))

    cached = run.encoder_cache.load() if config.reuse_cached_encoder and not stored else None
    if not cached:
        return build_plan(stored.proxy_size if stored else None)
    step_count = cached.stage.step_count
    new_plan = None
    # For a long cached stage, planning a new one would run xTB on molecules that then go unused.
    if step_count * run.throughput.seconds_per_step < MIN_CACHED_TIME_FRACTION * (config.time_limit or math.inf):
        new_plan = build_plan(None)
        if step_count < MIN_CACHED_STEP_FRACTION * new_plan.schedule.stages[0].step_count:
            return new_plan
    plan = build_plan(cached.proxy_size, cached.stage)
    if step_count > plan.planner.count_full_steps(StageKind.PRETRAINING):  # more epochs than were requested
        return new_plan or build_plan(None)
    emit_event(MessageEvent(f"Reusing a warm start of {step_count:,} steps on these molecules."))
    return plan


def build_run_metadata(run: ResolvedRun) -> dict[str, Any]:
    """Return the `record` of config.json."""
    split = run.split
    plugin, spec = registry.find_backbone(run.config.backbone)
    proxy = split.molecules.labels.get(run.config.proxy)
    return {
        "unit": split.target.unit,
        "source_unit": split.target.source_unit,
        "level": split.target.level,
        "proxy": proxy and {"unit": proxy.unit, "level": proxy.level},
        "labels": {"train": len(split.train), "valid": len(split.valid), "test": len(run.test or ())},
        "pool": len(split.pool),
        "embedding_protocol": split.molecules.get_main_embedding_protocol(),
        "fingerprints": {
            "training": split.molecules.compute_fingerprint(),
            "test": run.test.compute_fingerprint() if run.test else None,
        }
        | ({"conditions": _hash_conditions(split)} if split.conditions else {})
        | ({"encoder": run.initial.checksum} if run.initial and run.initial.checksum else {}),
        "backbone": {"package": plugin.package, "version": plugin.version, "state_version": spec.state_version},
        "versions": {package: version(package) for package in ("pseudosig", "torch", "numpy", "numba")},
        "threads": torch.get_num_threads(),
        "paced": bool(run.config.time_limit and not run.config.schedule),
    }


def _hash_conditions(split: DataSplit) -> str:
    blocks = compute_condition_blocks(split.conditions, split.molecules.take(np.arange(len(split.graph_hashes))))
    return hashlib.sha256(np.hstack(list(blocks.values())).round(4).tobytes()).hexdigest()
