"""The state that sections share: the device, a temporary directory, trained runs and the peers' process."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

from benchmarks import commands, peers, workloads
from benchmarks.workloads import Workload
from pseudosig_cli.data import cache
from pseudosig_cli.storage.run_directory import RunDirectory

# pseudosig's execution modes on each device, with the environment variables that select them.
MODES: dict[str, dict[str, dict[str, str]]] = {
    "cpu": {"default": {}},
    "cuda": {"default": {}, "eager": {"PSEUDOSIG_TRITON": "0", "PSEUDOSIG_CUDA_GRAPHS": "0"}},
}
CUDA_GRAPH_STEP_FACTOR = 5  # more steps per round, so that a round stays long relative to its checkpoint
VALIDATION_FRACTION = 0.1  # of the molecules that a round trains on; QM9's split has 10,000 to 110,000


class Session(ExitStack):
    def __init__(
        self, device: str, is_quick: bool, directory: Path, backbones: Sequence[str], compiles_peers: bool = False
    ) -> None:
        super().__init__()
        self.device = device
        self.is_quick = is_quick
        self.directory = directory
        self.compiles_peers = compiles_peers and device == "cuda"
        self.modes = MODES[device]
        self.workloads = {item.backbone: item.shrink() if is_quick else item for item in workloads.WORKLOADS[device]}
        self.timed_workloads = [self.workloads[name] for name in backbones]
        self.training_rates: dict[tuple[str, str], list[float]] = defaultdict(list)  # by backbone and mode

    @cached_property
    def peer_worker(self) -> commands.Worker:
        return self.enter_context(commands.Worker(peers.ALLOCATOR_ENVIRONMENT))

    def get_labeled_cache(self, count: int) -> Path:
        path = self.directory / f"labeled-{count}.h5"
        if not path.exists():
            cache.write(path, workloads.load_sample(count))
        return path

    def get_trained_run(self, workload: Workload) -> Path:
        """Return a run of recipe `paper`: the one that was timed, or else one of a single step."""
        run = self.directory / workload.backbone
        if not run.exists():
            commands.run_train(run, self._build_settings(workload, [1]))
        return run

    def time_training(self, workload: Workload, mode: str, round_count: int) -> None:
        """Add `round_count` samples to `training_rates`. `mode` is one of `modes`, or "bfloat16"."""
        run = self.directory / workload.backbone
        steps_per_epoch = workload.molecule_count // workload.batch_size
        factor = CUDA_GRAPH_STEP_FACTOR if (self.device, mode) == ("cuda", "default") else 1
        step_count = steps_per_epoch * workload.epochs * factor
        # A GPU needs more than an epoch to encounter the batch shapes for which it captures graphs.
        warmup_count = steps_per_epoch if self.device == "cpu" else step_count
        settings = self._build_settings(workload, [warmup_count, *[step_count] * round_count])
        settings["precision"] = "bfloat16" if mode == "bfloat16" else "float32"
        commands.run_train(run, settings, self.modes.get(mode, {}))
        # Between two history entries lie one checkpoint, one round of steps and one validation.
        self.training_rates[workload.backbone, mode] += [
            (end["molecules"] - start["molecules"]) / (end["seconds"] - start["seconds"])
            for start, end in pairwise(RunDirectory(run).read_history())
        ]

    def _build_settings(self, workload: Workload, rounds: list[int]) -> dict[str, Any]:
        valid_size = max(10, round(VALIDATION_FRACTION * rounds[-1] * workload.batch_size))
        return {
            "recipe": "paper",
            "device": self.device,
            "backbone": workload.backbone,
            "backbone_options": workload.options,
            "batch_size": workload.batch_size,
            "labeled": self.get_labeled_cache(workload.molecule_count),
            "valid": self.get_labeled_cache(valid_size),
            "schedule": {"stages": [{"name": "labels", "rounds": rounds}], "valid_size": valid_size, "pool_size": 0},
        }
