"""Precedence of settings: options over a file, the file over the recipe."""

import json
import tomllib
from pathlib import Path
from typing import Any

from pseudosig_cli.config.choices import BUILTIN_ENCODER
from pseudosig_cli.config.recipes import PAPER_SAFEGUARDS, DataSize, get_recipe_defaults
from pseudosig_cli.config.schema import RunConfig, Settings, Tag, validate_settings
from pseudosig_cli.data.datasets import NAMED_SETS
from pseudosig_cli.data.io.label_requests import normalize_label_name
from pseudosig_cli.errors import PseudosigError

METADATA_KEYS = ("format_version", "record")  # in a run's config.json, but not settings


def merge_settings(path: Path | None, overrides: Settings) -> dict[str, Any]:
    """Return `overrides` over the settings in the TOML or JSON file at `path`, such as a run's config.json.

    The key `backbone_options.NAME` sets one option and keeps the others.
    """
    stored = _read_settings(path) if path else {}
    if "record" in stored and not has_several_targets(stored):
        # Values that a run derived from its own target and backbone do not apply to others.
        stored = RunConfig.model_validate({}).to_settings() | stored
        if overrides.keys() & {"target", "labeled"} and stored.get("pooling") != "paper":
            stored["pooling"] = "auto"
        if overrides.get("backbone", stored.get("backbone")) != stored.get("backbone"):
            stored["backbone_options"] = {}
    settings: dict[str, Any] = {}
    for key, value in [*((key, stored[key]) for key in stored if key not in METADATA_KEYS), *overrides.items()]:
        table, separator, option = key.partition(".")
        if separator and table == "backbone_options":
            options = settings.get(table)
            settings[table] = {**(options if isinstance(options, dict) else {}), option: value}
        else:
            settings[key] = str(value) if isinstance(value, Path) else value
    if isinstance(names := settings.get("target"), list | tuple):
        settings["target"] = list(map(str, names)) if len(names) > 1 else next(iter(names), None)
    if isinstance(names := settings.get("target"), str | list) and names:
        settings["target"] = (
            list(map(normalize_label_name, names)) if isinstance(names, list) else normalize_label_name(names)
        )
    return settings


def has_several_targets(settings: Settings) -> bool:
    return isinstance(settings.get("target"), list)


def resolve_config(settings: Settings, size: DataSize | None = None) -> RunConfig:
    """Validate `settings` over their recipe's defaults for data of `size`."""
    return validate_settings(RunConfig, {**get_recipe_defaults(settings, size), **settings})


def get_safeguard_settings(config: RunConfig) -> dict[str, Any]:
    """Return the settings whose defaults changed in version 0.6.0, which runs that continue a group must share."""
    return {key: value for key, value in config.to_settings().items() if key in PAPER_SAFEGUARDS}


def get_absolute_paths(settings: Settings) -> dict[str, str]:
    """Return the settings that name files, as absolute paths, so that a run resumes from any directory."""
    paths = {key: settings.get(key) for key in RunConfig.get_tagged_keys(Tag.PATH)}
    return {
        key: str(Path(path).absolute())
        for key, path in paths.items()
        if isinstance(path, str) and path not in (*NAMED_SETS, "none", BUILTIN_ENCODER) and Path(path).exists()
    }


def check_resume_settings(stored_settings: Settings, overrides: Settings, directory: Path) -> None:
    """Refuse `overrides` that differ from the settings with which `directory` was started, except the device."""
    stored_settings, overrides = (
        {**settings, "target": ", ".join(settings["target"])} if has_several_targets(settings) else settings
        for settings in (stored_settings, overrides)
    )
    stored = resolve_config(stored_settings).to_settings()
    requested = resolve_config({**stored_settings, **overrides, **get_absolute_paths(overrides)}).to_settings()
    requested["backbone_options"] = stored["backbone_options"] | requested["backbone_options"]
    for key in sorted(overrides.keys() - {"device", "schedule"}):
        if requested[key] != stored[key] and (key, requested[key]) != ("pooling", "auto"):
            raise PseudosigError(
                f"{directory} began with {key}={stored[key]!r}, not {requested[key]!r}. "
                "Resume it with no other option, or start a new run."
            )


def _read_settings(path: Path) -> dict[str, Any]:
    parse = tomllib.loads if path.suffix.lower() == ".toml" else json.loads
    try:
        return {**parse(path.read_text(encoding="utf-8-sig"))}
    except (ValueError, TypeError) as error:
        raise PseudosigError(f"{path} is not a TOML or JSON table of settings: {error}") from None
