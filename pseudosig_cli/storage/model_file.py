"""Opening a run of any released format as a trained model."""

from typing import Any

import torch

from pseudosig_cli.backbone import registry
from pseudosig_cli.config.schema import RunConfig, validate_settings
from pseudosig_cli.errors import PseudosigError
from pseudosig_cli.events import MessageEvent, emit_event
from pseudosig_cli.inference.trained_model import ModelArtifacts, TrainedModel
from pseudosig_cli.nn.model import PropertyModel, build_model
from pseudosig_cli.storage.migrations import migrate_model
from pseudosig_cli.storage.run_directory import INTERIM_MODEL_FILE, MODEL_FILE, RunDirectory
from pseudosig_cli.storage.serialization import decode_value, read_arrays


def load_models(run: RunDirectory, device: torch.device, *, allow_unfinished: bool) -> list[TrainedModel]:
    """Return the model of each target. With `allow_unfinished`, an unfinished run's is its kernel model."""
    runs = run.get_target_runs()
    if not all(each.is_finished or (allow_unfinished and (each / INTERIM_MODEL_FILE).exists()) for each in runs):
        raise _create_unfinished_error(run)
    if not run.is_finished:
        emit_event(MessageEvent(f"{run.path} has not finished, so its kernel model predicts without the networks."))
    return [_read_model(each, MODEL_FILE if each.is_finished else INTERIM_MODEL_FILE, device) for each in runs]


def load_model(run: RunDirectory, device: torch.device) -> TrainedModel:
    """Return the model of a finished run with one target."""
    if (runs := run.get_target_runs()) != [run]:
        raise PseudosigError(f"{run.path} has several targets. Give the run of one of them, such as {runs[0].path}.")
    if not run.is_finished:
        raise _create_unfinished_error(run)
    return _read_model(run, MODEL_FILE, device)


def _create_unfinished_error(run: RunDirectory) -> PseudosigError:
    return PseudosigError(f"{run.path} has not finished. Run `pseudosig train -o {run.path} --resume`.")


def _read_model(run: RunDirectory, file_name: str, device: torch.device) -> TrainedModel:
    config, metadata = load_config(run)

    def build_member(key: str) -> PropertyModel:
        head = config.head if key.startswith("student.") and file_name == MODEL_FILE else "point"
        return build_model(config, 0, head).to(device)

    with read_arrays(run / file_name) as (arrays, _):
        arrays = migrate_model(arrays, run.read_config().format_version)
        return TrainedModel(config, metadata, decode_value(ModelArtifacts, arrays, build_module=build_member), device)


def load_config(run: RunDirectory) -> tuple[RunConfig, dict[str, Any]]:
    """Return a run's config and metadata, after checking that the installed backbone can read its weights."""
    _, settings, metadata = run.read_config()
    config = validate_settings(RunConfig, settings)
    backbone = metadata.get("backbone", {})
    requirement = f"{backbone.get('package')}=={backbone.get('version')}"
    if config.backbone not in [plugin.name for plugin in registry.discover_plugins()]:
        raise PseudosigError(f"{run.path} needs backbone {config.backbone!r}. Install its package, {requirement}.")
    if registry.find_backbone(config.backbone)[1].state_version != backbone.get("state_version"):
        raise PseudosigError(
            f"The installed {config.backbone!r} cannot read the weights in {run.path}. Install {requirement}."
        )
    return config, metadata
