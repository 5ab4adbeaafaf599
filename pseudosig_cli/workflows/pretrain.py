"""`pretrain`: labeling a corpus and training an encoder on it, in rounds that each rewrite the output."""

import hashlib
import math
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import Field, PositiveInt

from pseudosig_cli import runtime
from pseudosig_cli.backbone import registry
from pseudosig_cli.config.choices import BUILTIN_ENCODER, BUILTIN_ENCODER_PATH
from pseudosig_cli.config.recipes import RECIPES
from pseudosig_cli.config.schema import RunConfig, Settings, validate_settings
from pseudosig_cli.data.chemistry import SYMBOLS
from pseudosig_cli.errors import PseudosigError
from pseudosig_cli.events import MessageEvent, ProgressEvent, emit_event
from pseudosig_cli.formatting import format_duration
from pseudosig_cli.host import get_core_count
from pseudosig_cli.nn.model import build_model
from pseudosig_cli.proxy.corpus import inputs
from pseudosig_cli.proxy.corpus.shards import CorpusLabeler
from pseudosig_cli.storage.encoder_store import EncoderArtifact
from pseudosig_cli.storage.serialization import load_module_state
from pseudosig_cli.training.corpus_trainer import CHANNELS, CorpusTrainer, fill_untrained_embeddings

DEFAULTS = {**RECIPES["supervised"], "proxy": "xtb", "batch_size": 256, "weight_decay": 0.03, "time_limit": 3600}
DEFAULT_BACKBONE_OPTIONS = {"painn": {"features": 128, "layers": 6}}
STORED_SETTINGS = {
    *("time_limit", "max_steps", "decay_fraction", "seed", "precision"),
    *("optimizer", "learning_rate", "weight_decay", "clip_norm", "batch_size"),
}
SETTINGS = STORED_SETTINGS | {"backbone", "backbone_options", "init", "device"}

# Of the remaining time, before the first step.
LABELING_FRACTIONS = {"cpu": 0.4, "cuda": 0.05}
OVERLAPPING_DEVICES = {"cuda"}  # these leave the cores free, so labeling continues during training
STEPS_PER_SYNCHRONIZATION = {"cpu": 1, "cuda": 50}
WARMUP_STEPS = 300
MIN_ROUND_SECONDS = 15.0
MAX_ROUND_SECONDS = 600.0
MAX_ROUND_FRACTION = 0.06  # of the time limit
HISTORY_COLUMNS = ("GFN2 homo", "GFN2 lumo", "IPEA1 lumo", "GFN2 solvation energy in water")


class PretrainingConfig(RunConfig):
    decay_fraction: float = Field(0.5, gt=0, le=1)
    max_steps: PositiveInt | None = None


@dataclass
class Progress:
    """The position in the schedule, which includes the runs that this one resumes."""

    time_limit: float
    max_steps: float
    start_time: float  # `time.monotonic` at which an uninterrupted run would have started
    steps: int
    molecules_seen: int

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.start_time

    @property
    def remaining_fraction(self) -> float:
        return max(0.0, 1 - max(self.seconds / self.time_limit, self.steps / self.max_steps))


def run_pretraining(
    corpus: Sequence[str | Path], exclude: Sequence[str | Path], output: Path, settings: Settings,
    *, resume: bool, start_time: float,
) -> None:  # fmt: skip
    if runtime.is_distributed_launch():
        raise PseudosigError("`pretrain` uses one device. Run it without torchrun.")
    config, initial = _resolve_config(settings, output if resume else None)
    device = runtime.select_device(config.device)
    excluded_hashes = inputs.read_graph_hashes(exclude)
    exclusion_digest = hashlib.sha256(excluded_hashes.tobytes()).hexdigest()[:16]
    stored = initial.metadata if initial and resume else {}
    if stored.get("exclusion_digest", exclusion_digest) != exclusion_digest:
        raise PseudosigError(f"{output} began with other excluded molecules. Resume it with the same --exclude.")
    progress = Progress(
        config.time_limit or math.inf,
        config.max_steps or math.inf,
        start_time - stored.get("seconds", 0),
        stored.get("steps", 0),
        stored.get("molecules_seen", 0),
    )
    if resume and not progress.remaining_fraction:
        emit_event(MessageEvent(f"{output} has reached its limit. Raise --time-limit or max_steps to train further."))
        return
    metadata = {
        "settings": config.model_dump(include=STORED_SETTINGS),
        "exclusion_digest": exclusion_digest,
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU",
        "history": stored.get("history", []),
    }
    process_count = max(1, get_core_count() - (device.type in OVERLAPPING_DEVICES))
    labeler = CorpusLabeler(inputs.read_chunks(corpus), excluded_hashes, config.seed, process_count)
    with ExitStack() as cleanup:
        cleanup.callback(labeler.stop)
        labeler.start()
        labeler.wait_until(
            time.monotonic() + LABELING_FRACTIONS[device.type] * (progress.time_limit - progress.seconds)
        )
        if device.type == "cuda":
            cleanup.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("high")  # TF32
        if device.type not in OVERLAPPING_DEVICES:
            labeler.stop()
        _train_rounds(labeler, initial, config, device, progress, metadata, output)


def _resolve_config(settings: Settings, resumed_path: Path | None) -> tuple[PretrainingConfig, EncoderArtifact | None]:
    """Return the configuration, and the encoder to start from: the resumed one, or else that of `init`."""
    if unknown_keys := settings.keys() - SETTINGS:
        raise PseudosigError(f"Unknown setting {min(unknown_keys)!r}. Known: {', '.join(sorted(SETTINGS))}.")
    request = validate_settings(PretrainingConfig, DEFAULTS | dict(settings))
    initial_path = BUILTIN_ENCODER_PATH if request.init == BUILTIN_ENCODER else request.init and Path(request.init)
    path = resumed_path or initial_path
    if path and not path.is_file():
        raise PseudosigError(f"--init {path} is not a file. Give an encoder that `pretrain` wrote.")
    initial = EncoderArtifact.load(path) if path else None
    stored = initial.metadata if initial else {}
    backbone = request.backbone if "backbone" in settings else stored.get("backbone", request.backbone)
    options = stored.get("backbone_options", DEFAULT_BACKBONE_OPTIONS.get(backbone, {})) | request.backbone_options
    if initial and (backbone, options) != (stored["backbone"], stored["backbone_options"]):
        raise PseudosigError(
            f"{path} holds {stored['backbone']} with {stored['backbone_options']}. "
            "Omit --backbone and backbone_options to continue from it."
        )
    validated = validate_settings(registry.find_backbone(backbone)[1].config, options, "backbone_options.")
    derived = {"backbone": backbone, "backbone_options": validated.model_dump(mode="json"), "pooling": "mean"}
    defaults = DEFAULTS | (stored.get("settings", {}) if resumed_path else {})
    config = validate_settings(PretrainingConfig, defaults | dict(settings) | derived)
    if not (config.time_limit or config.max_steps):
        raise PseudosigError("time_limit and max_steps are both null. Set at least one.")
    return config, initial


def _train_rounds(
    labeler: CorpusLabeler, initial: EncoderArtifact | None, config: PretrainingConfig, device: torch.device,
    progress: Progress, metadata: dict[str, Any], output: Path,
) -> None:  # fmt: skip
    """Each round takes over the new shards, trains, validates and writes `output`."""
    model = build_model(config, config.seed).to(device)
    if initial:
        load_module_state(model.encoder, initial.weights)
    scaler = initial.proxy_scaler if initial and initial.proxy_scaler.channels.tolist() == CHANNELS else None
    hashes = np.array(initial.training_hashes if initial else (), np.uint64)
    element_counts = Counter[str](initial.metadata.get("molecules_by_element") if initial else None)
    attempted_count = labeler.collect_shards()
    trainer = CorpusTrainer(model, labeler.build_corpus(), scaler, config)
    if not progress.remaining_fraction:
        raise PseudosigError(
            f"The time limit of {format_duration(progress.time_limit)} ended before the first step. "
            "Raise --time-limit; the labels computed so far are cached."
        )
    torch.manual_seed(config.seed + progress.steps)  # for dropout
    first_step = progress.steps
    while True:
        loss = _run_round(trainer, config, progress, first_step)
        errors = trainer.compute_validation_errors()
        description = trainer.describe_training_set()
        counters = {"steps": progress.steps, "molecules_seen": progress.molecules_seen, "seconds": progress.seconds}
        summary = {group: {name: mae.get(name) for name in HISTORY_COLUMNS} for group, mae in errors.items()}
        record = counters | {"molecules": description["molecules"], "loss": round(loss, 4), "validation_mae": summary}
        metadata["history"].append(record)
        element_counts |= Counter(description["molecules_by_element"])  # the maximum, since corpora may overlap
        hashes = np.union1d(hashes, trainer.corpus.graph_hashes[trainer.train_indices])
        metadata |= description | counters | {"validation_mae": errors, "finished": not progress.remaining_fraction}
        metadata["elements"] = sorted(element_counts, key=SYMBOLS.index)
        metadata["molecules_by_element"] = {symbol: element_counts[symbol] for symbol in metadata["elements"]}
        fill_untrained_embeddings(model.encoder, element_counts)
        EncoderArtifact.create(model.encoder, trainer.scaler, hashes, config, metadata).save(output)
        if metadata["finished"]:
            break
        if attempted_count < (attempted_count := labeler.collect_shards()):
            previous_trainer = trainer
            trainer = CorpusTrainer(model, labeler.build_corpus(), trainer.scaler, config)
            trainer.load_optimizer_state(previous_trainer)
            del previous_trainer  # frees its device memory
    text = (
        f"Wrote {output} after {progress.steps:,} steps. Of {labeler.entry_count:,} corpus entries, "
        f"{len(trainer.train_indices):,} were trained on, {len(trainer.validation_indices):,} held out, "
        f"{attempted_count - len(trainer.corpus.molecules):,} excluded or invalid, "
        f"and {labeler.entry_count - attempted_count:,} not reached."
    )
    emit_event(MessageEvent(text))


def _run_round(trainer: CorpusTrainer, config: PretrainingConfig, progress: Progress, first_step: int) -> float:
    """Return the mean loss. The learning rate warms up from `first_step`, where the optimizer state is new."""
    # Rounds are short at first, when the number of shards grows fastest in proportion.
    duration = min(progress.seconds / 3, MAX_ROUND_FRACTION * progress.time_limit, MAX_ROUND_SECONDS)
    end_seconds = progress.seconds + max(duration, MIN_ROUND_SECONDS)
    losses: list[float] = []
    while not losses or (progress.remaining_fraction and progress.seconds < end_seconds):
        step_count = int(min(STEPS_PER_SYNCHRONIZATION[trainer.store.device.type], progress.max_steps - progress.steps))
        warmup = np.minimum(1, (progress.steps - first_step + 1 + np.arange(step_count)) / WARMUP_STEPS)
        decay = min(1, progress.remaining_fraction / config.decay_fraction)
        losses.append(trainer.run_steps(progress.steps, config.learning_rate * warmup * decay))
        progress.steps += step_count
        progress.molecules_seen += step_count * trainer.loss.sampler.draw_counts[0]
        if not math.isfinite(losses[-1]):
            raise PseudosigError(
                f"The loss is {losses[-1]} at step {progress.steps:,}. "
                f"Resume with a learning_rate below {config.learning_rate:g}."
            )
        detail = f"step {progress.steps:,}, loss {losses[-1]:.3g}"
        emit_event(ProgressEvent("pretraining", 1 - progress.remaining_fraction, 1, detail))
    return float(np.mean(losses))
