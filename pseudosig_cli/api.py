"""The commands as Python functions. See docs/reference.md.

Each imports what it needs when it is called, so that importing this module is instant.
"""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pseudosig_cli import filesystem
from pseudosig_cli.config.choices import BUILTIN_ENCODER, BUILTIN_ENCODER_PATH, ENCODER_SUFFIX
from pseudosig_cli.errors import PseudosigError
from pseudosig_cli.events import MessageEvent as Note
from pseudosig_cli.events import ProgressEvent as Progress
from pseudosig_cli.events import register_listener as listening
from pseudosig_cli.storage.run_directory import RunDirectory

if TYPE_CHECKING:
    from pseudosig_cli.data.io.prepare import PrepareSummary
    from pseudosig_cli.inference.trained_model import TrainedModel
    from pseudosig_cli.workflows.predict import AtomsPredictor

__all__ = [
    "Note",
    "Progress",
    "PseudosigError",
    "ablate",
    "evaluate",
    "info",
    "listening",
    "load",
    "prepare",
    "pretrain",
    "pseudolabel",
    "train",
]

PathLike = str | Path

REPORT_SUFFIXES = (".html", ".htm")


def prepare(
    sources: PathLike | Sequence[PathLike],
    output: PathLike,
    *,
    labels: Sequence[str] = (),
    labels_from: PathLike | None = None,
    charge: int | None = None,
    multiplicity: int | None = None,
    embed: bool = False,
    embedding_protocol: str | None = None,
    skip_invalid: bool = False,
    overwrite: bool = False,
) -> "PrepareSummary":
    """Check molecules and store them as a cache. `labels` are NAME[=KEY][:UNIT], as on the command line."""
    from pseudosig_cli.data.io import prepare as preparing

    return preparing.prepare(
        sources,
        output,
        labels=labels,
        labels_from=labels_from,
        charge=charge,
        multiplicity=multiplicity,
        embed=embed,
        embedding_protocol=embedding_protocol,
        skip_invalid=skip_invalid,
        overwrite=overwrite,
    )


def train(
    output: PathLike | None = None,
    *,
    config: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    **settings: Any,
) -> Path:
    """Train a model and return its run directory. `settings` are the keys of docs/settings.md, over `config`'s."""
    start_time = time.monotonic()
    settings = _merge_settings(config, settings)
    from pseudosig_cli.workflows.train import train_run

    directory = Path(output) if output else None
    return train_run(settings, directory, resume=resume, overwrite=overwrite, start_time=start_time).path


def pseudolabel(
    run: PathLike,
    data: PathLike,
    output: PathLike,
    *,
    network_only: bool = False,
    select: str | None = None,
    top: int | None = None,
    suggest: int | None = None,
    unit: str | None = None,
    device: str = "auto",
    overwrite: bool = False,
) -> int:
    """Write predictions for `data`, or for the molecules chosen from it, and return the number of rows."""
    from pseudosig_cli.workflows.prediction_request import PredictionRequest

    filesystem.check_inputs_preserved(Path(output), [data])
    filesystem.check_inputs_preserved(Path(output), [run], unread_suffixes={".csv", ".extxyz", ".xyz"})
    request = PredictionRequest(Path(output), overwrite, network_only, select, top, suggest, unit)
    from pseudosig_cli import runtime
    from pseudosig_cli.workflows.predict import label_source

    with runtime.init_process_group():
        models = _load_models(run, device, allow_unfinished=not (select or suggest))
        if not (select or suggest):
            return label_source(models, data, request)
        from pseudosig_cli.workflows.select import select_pseudo_labels, suggest_molecules

        choose_molecules = suggest_molecules if suggest else select_pseudo_labels
        return choose_molecules(models, RunDirectory(Path(run)), data, request)


def evaluate(
    run: PathLike,
    data: PathLike | None = None,
    *,
    network_only: bool = False,
    report: PathLike | None = None,
    unit: str | None = None,
    device: str = "auto",
    overwrite: bool = False,
) -> dict[str, Any]:
    """Scores on `data`, or else on the run's test or validation split: the fields of `evaluate --json`.

    `report` names an HTML page to write, with plots and drawings. It is in `unit`, or else in that of the labels.
    """
    if report is not None:
        _check_report_path(Path(report), [run, data], overwrite)
    from pseudosig_cli.data.targets import SOURCE_UNIT, resolve_output_units
    from pseudosig_cli.workflows.evaluate import evaluate_models

    models = _load_models(run, device, allow_unfinished=data is not None)
    targets = [model.target for model in models]
    units, report_units = (
        dict(zip(targets, resolve_output_units(targets, each), strict=True)) for each in (unit, unit or SOURCE_UNIT)
    )
    evaluations = evaluate_models(models, RunDirectory(Path(run)), data, network_only)
    if report is not None:
        from pseudosig_cli.report import pages

        converted = [each.convert_unit(report_units[each.model.target]) for each in evaluations]
        pages.write_evaluation(Path(report), converted, overwrite=overwrite)
    evaluations = [each.convert_unit(units[each.model.target]) for each in evaluations]
    if len(models) == 1:
        return evaluations[0].scores
    return {"targets": {evaluation.scores["target"]: evaluation.scores for evaluation in evaluations}}


def ablate(
    output: PathLike | None = None,
    *,
    drop: Sequence[str] = (),
    seeds: int | None = None,
    config: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Train the method with and without each part in `drop`, and return the fields of `ablate --json`.

    The directory that holds the runs also gets a report.html.
    """
    start_time = time.monotonic()
    settings = _merge_settings(config, settings)
    from pseudosig_cli.report import pages
    from pseudosig_cli.workflows.ablate import run_ablation
    from pseudosig_cli.workflows.evaluate import evaluate_model

    directory = Path(output) if output else None
    ablation = run_ablation(settings, drop, seeds, directory, resume=resume, overwrite=overwrite, start_time=start_time)
    if not ablation:  # under torchrun, only rank 0 has the result
        return {}
    first_run = ablation.runs["full"][0]
    model = load(first_run.path, device=settings.get("device", "auto")).model
    pages.write_ablation(ablation.result, ablation.runs, evaluate_model(model, first_run, None, False))
    return ablation.result


def pretrain(
    corpus: PathLike | Sequence[PathLike],
    output: PathLike,
    *,
    exclude: PathLike | Sequence[PathLike] = (),
    resume: bool = False,
    overwrite: bool = False,
    **settings: Any,
) -> Path:
    """Train an encoder on xTB labels of `corpus` and return its path. `settings` are the keys of docs/encoder.md."""
    start_time = time.monotonic()
    settings = _merge_settings(None, settings)
    corpus, exclude = ([paths] if isinstance(paths, PathLike) else list(paths) for paths in (corpus, exclude))
    output = Path(output)
    inputs = [*corpus, *exclude, str(settings.get("init") or "")]
    filesystem.check_inputs_preserved(output, inputs, unread_suffixes={ENCODER_SUFFIX})
    if output.suffix != ENCODER_SUFFIX or output.is_dir():
        raise PseudosigError(f"{output} cannot be the encoder. Give a file name that ends in {ENCODER_SUFFIX}.")
    if resume and overwrite:
        raise PseudosigError("--resume continues the output and --overwrite replaces it. Pass only one.")
    if output.exists() and not (resume or overwrite):
        raise PseudosigError(f"{output} already exists. Choose another name, or pass --resume or --overwrite.")
    from pseudosig_cli.workflows.pretrain import run_pretraining

    run_pretraining(corpus, exclude, output, settings, resume=resume and output.exists(), start_time=start_time)
    return output


def load(run: PathLike, *, device: str = "auto") -> "AtomsPredictor":
    """Return a trained model, whose `predict` takes SMILES, RDKit molecules or ASE `Atoms`."""
    models = _load_models(run, device, allow_unfinished=True)
    from pseudosig_cli.workflows.predict import AtomsPredictor

    return AtomsPredictor(models)


def info(path: PathLike) -> dict[str, Any]:
    """The fields of `info --json`, for a cache, a named set, a run or an encoder file."""
    from pseudosig_cli.data.datasets import NAMED_SETS

    path = BUILTIN_ENCODER_PATH if path == BUILTIN_ENCODER else path
    if path not in NAMED_SETS and Path(path).is_dir():
        return RunDirectory(Path(path)).describe()
    if Path(path).suffix == ENCODER_SUFFIX and Path(path).is_file():
        from pseudosig_cli.storage.encoder_store import EncoderArtifact

        artifact = EncoderArtifact.load(Path(path))
        return artifact.metadata | {"parameters": sum(array.size for array in artifact.weights.values())}
    from pseudosig_cli.data import cache
    from pseudosig_cli.data.io import sources

    if not sources.is_cache(located := sources.locate_source(path)):
        raise PseudosigError(f"{path} is not a cache or a run. `pseudosig prepare` reads it and says what it holds.")
    return cache.describe(located)


def _load_models(run: PathLike, device: str, *, allow_unfinished: bool) -> "list[TrainedModel]":
    directory = RunDirectory(Path(run))
    directory.read_config()  # a wrong path fails before torch is imported
    from pseudosig_cli.runtime import select_device
    from pseudosig_cli.storage.model_file import load_models

    return load_models(directory, select_device(device), allow_unfinished=allow_unfinished)


def _merge_settings(config: PathLike | None, overrides: Mapping[str, Any]) -> dict[str, Any]:
    from pseudosig_cli.config.resolution import merge_settings

    return merge_settings(Path(config) if config else None, overrides)


def _check_report_path(path: Path, inputs: Sequence[PathLike | None], overwrite: bool) -> None:
    filesystem.check_inputs_preserved(path, inputs, unread_suffixes=REPORT_SUFFIXES)
    if path.suffix.lower() not in REPORT_SUFFIXES or path.is_dir():
        raise PseudosigError(f"{path} cannot be the report. Give a file name that ends in .html.")
    if not overwrite:
        filesystem.check_path_available(path)
