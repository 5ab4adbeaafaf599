"""What an ablation compares. It is stored, so that `--resume` needs no other option."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from pseudosig_cli import filesystem
from pseudosig_cli.config.choices import ABLATION_VARIANTS, PAPER_VARIANTS
from pseudosig_cli.config.resolution import (
    check_resume_settings,
    get_absolute_paths,
    has_several_targets,
    resolve_config,
)
from pseudosig_cli.config.schema import RunConfig, Settings
from pseudosig_cli.errors import PseudosigError
from pseudosig_cli.events import MessageEvent, emit_event

REQUEST_FILE = "request.json"
DEFAULT_SEED_COUNT = 3
ABLATION_OVERRIDES = {"patience": None, "keep_first_stage": False, "reuse_warm_start": False}  # for equal compute


@dataclass(frozen=True)
class AblationRequest:
    settings: dict[str, Any]
    variants: list[str]
    seeds: list[int]

    @classmethod
    def create(cls, overrides: Settings, drop: Sequence[str], seed_count: int | None) -> Self:
        if has_several_targets(overrides):
            raise PseudosigError("An ablation compares errors on one target. Pass --target once.")
        settings = {"recipe": "paper", **overrides, **ABLATION_OVERRIDES}
        config = resolve_config(settings)
        # Explicit settings, so that a short time limit removes no stage.
        settings |= {"proxy": config.proxy, "episodes": config.episodes}
        if config.labeled != "qm9" and config.test is None:
            settings["test"] = 0.1
        if not config.unlabeled and config.label_fraction in (None, 1):
            if config.labeled != "qm9":
                raise PseudosigError("An ablation needs a pool. Give --unlabeled or --label-fraction.")
            settings["unlabeled"] = "pc9.h5" if Path("pc9.h5").exists() else "pc9"
        if not config.episodes:
            raise PseudosigError("An ablation needs episodes. Use --recipe paper or auto.")
        if seed_count is not None and seed_count < 1:
            raise PseudosigError(f"--seeds is {seed_count}. Give --seeds of at least 1.")
        choices = list(ABLATION_VARIANTS)[1:] if config.recipe == "auto" else PAPER_VARIANTS
        if unknown := [name for name in drop if name not in choices]:
            raise PseudosigError(
                f"Recipe {config.recipe} has no part {unknown[0]!r}. Choose from {', '.join(choices)}."
            )
        seeds = [config.seed + index for index in range(seed_count or DEFAULT_SEED_COUNT)]
        return cls(settings | get_absolute_paths(settings), ["full", *dict.fromkeys(drop or choices)], seeds)

    @classmethod
    def load(cls, directory: Path, overrides: Settings, drop: Sequence[str], seed_count: int | None) -> Self:
        """The variants, the seed count and the device may change; other `overrides` must repeat the stored values."""
        try:
            content = json.loads((directory / REQUEST_FILE).read_text(encoding="utf-8"))
            stored = cls(content["settings"], content["arms"], content["seeds"])
        except (ValueError, TypeError, KeyError) as error:
            raise PseudosigError(f"{directory / REQUEST_FILE} is damaged ({error}). Start a new ablation.") from None
        check_resume_settings(stored.settings, {**overrides, **ABLATION_OVERRIDES}, directory)
        return cls.create(
            {**stored.settings, **overrides}, drop or stored.variants[1:], seed_count or len(stored.seeds)
        )

    def save(self, directory: Path) -> None:
        content = {"settings": self.settings, "arms": self.variants, "seeds": self.seeds}
        filesystem.write_text(directory / REQUEST_FILE, json.dumps(content, indent=2) + "\n")

    def remove_duplicates(self, config: RunConfig, drop: Sequence[str]) -> Self:
        """Remove the variants that equal `full` under its resolved `config`. Naming one in `drop` is an error."""
        effective = config.to_settings() | {
            "warm_epochs": config.has_pretraining,
            "correction": config.has_kernel_model,
        }
        duplicates = [
            name for name in self.variants[1:] if ABLATION_VARIANTS[name].overrides.items() <= effective.items()
        ]
        if requested := [name for name in drop if name in duplicates]:
            raise PseudosigError(
                f"Arm {requested[0]!r} would repeat 'full' with these settings and data. "
                "Choose another --drop, or change the settings with --set."
            )
        if duplicates:
            emit_event(MessageEvent(f"Left out, as they would repeat the full method here: {', '.join(duplicates)}."))
        return replace(self, variants=[name for name in self.variants if name not in duplicates])
