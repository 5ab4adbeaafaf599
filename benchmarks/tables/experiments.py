"""The runs of each table, from its config in examples/tables."""

import hashlib
import json
import tomllib
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from benchmarks.results_file import DOCS_DIRECTORY, REPOSITORY
from pseudosig_cli.config.choices import ABLATION_VARIANTS
from pseudosig_cli.config.resolution import resolve_config
from pseudosig_cli.config.schedule import Schedule, StageKind, build_stages
from pseudosig_cli.config.schema import EPISODE_KEYS, RunConfig

CONFIG_DIRECTORY = REPOSITORY / "examples/tables"
RESULTS_FILE = DOCS_DIRECTORY / "results.json"
ROUND_COUNTS = {StageKind.SUPERVISED: 10, StageKind.EPISODE: 5}
UNLIMITED_SIZE = 10**6  # molecules
EXPERIMENT_KEYS = (  # those that are not settings of `train`
    "arm",  # an ablation variant
    "steps",  # by stage kind
    "halvings",  # of the learning rate in each stage
    "molecules",  # the maximum count that gets pseudo-labels in one episode
    "validation",  # the maximum count scored after each round
)


@dataclass(frozen=True)
class Experiment:
    parameters: dict[str, Any]  # settings of `train`, and EXPERIMENT_KEYS

    def __getitem__(self, key: str) -> Any:
        return self.parameters.get(key)

    def replace(self, **overrides: Any) -> "Experiment":
        return Experiment(self.parameters | overrides)

    @property
    def name(self) -> str:
        """A function of `parameters`, so that tables share identical runs."""
        digest = hashlib.sha256(json.dumps(self.parameters, sort_keys=True).encode()).hexdigest()[:8]
        return "-".join([*(str(self[key]) for key in ("recipe", "target", "arm", "seed")), digest])

    @property
    def overrides(self) -> dict[str, Any]:
        return ABLATION_VARIANTS[self["arm"]].overrides

    @property
    def base(self) -> "Experiment | None":
        """The supervised stage alone, if this variant differs from the others only in its episodes."""
        has_episodes = self["recipe"] == "paper" and StageKind.EPISODE in (self["steps"] or ())
        if has_episodes and self.overrides.keys() <= EPISODE_KEYS:
            parameters = {key: value for key, value in self.parameters.items() if key not in EPISODE_KEYS}
            return Experiment(parameters).replace(arm="full", steps={"labels": self["steps"]["labels"]})
        return None

    def build_settings(self, data_directory: Path) -> dict[str, Any]:
        settings = {key: value for key, value in self.parameters.items() if key not in EXPERIMENT_KEYS}
        settings.setdefault("init", "none")  # the tables measure training from random weights
        if self["unlabeled"]:
            settings["unlabeled"] = str(data_directory / self["unlabeled"])
        if self["steps"]:
            settings |= {"schedule": self._build_schedule(resolve_config(settings)).model_dump(), "patience": None}
        return settings | self.overrides

    def _build_schedule(self, config: RunConfig) -> Schedule:
        counts = {StageKind.EPISODE: config.episodes}
        stages = [
            stage
            for kind, round_count in ROUND_COUNTS.items()
            if kind in self["steps"]
            for stage in build_stages(kind, counts.get(kind, 1), self["steps"][kind], round_count, self["halvings"])
        ]
        pool_size = self["molecules"] or UNLIMITED_SIZE
        valid_size = self["validation"] or UNLIMITED_SIZE
        return Schedule(stages=stages, valid_size=valid_size, pool_size=pool_size, proxy_size=pool_size)


def list_tables() -> list[str]:
    return sorted(path.stem for path in CONFIG_DIRECTORY.glob("*.toml"))


def load_experiments(table: str) -> list[Experiment]:
    """Return each `[[runs]]` entry over the file's common settings. A list value expands to one run per element."""
    common = tomllib.loads((CONFIG_DIRECTORY / f"{table}.toml").read_text(encoding="utf-8"))
    experiments = []
    for entry in common.pop("runs"):
        grid = {"recipe": "paper", "arm": "full", "seed": 0} | common | entry
        axes = [value if isinstance(value, list) else [value] for value in grid.values()]
        experiments += [Experiment(dict(zip(grid, values, strict=True))) for values in product(*axes)]
    return experiments
