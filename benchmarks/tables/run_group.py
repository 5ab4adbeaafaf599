"""A group of finished runs, and the table cells that aggregate it over seeds."""

from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any


@dataclass(frozen=True)
class RunGroup:
    """In all methods, `data` is "test" or a set outside QM9. A cell without runs is empty."""

    results: list[dict[str, Any]]

    def __bool__(self) -> bool:
        return bool(self.results)

    def filter(self, **expected: Any) -> "RunGroup":
        return RunGroup([run for run in self.results if list(map(run["asked"].get, expected)) == [*expected.values()]])

    def get_scores_by_seed(self, score: str = "mae", data: str = "test") -> dict[int, Any]:
        scores = {run["asked"]["seed"]: run["scores"].get(data, {}).get("network", {}) for run in self.results}
        if len(scores) < len(self.results):
            raise ValueError(f"{len(self.results)} runs have only {len(scores)} seeds: they differ in other settings.")
        return {seed: values[score] for seed, values in scores.items() if values.get(score) is not None}

    def format_mae(self, data: str = "test") -> str:
        """Return the mean and standard deviation, in thousandths of the label's unit."""
        values = [1000 * value for value in self.get_scores_by_seed("mae", data).values()]
        return (f"{fmean(values):.1f}" + (f" ± {stdev(values):.1f}" if values[1:] else "")) if values else ""

    def format_mean(self, score: str, format_spec: str, data: str = "test") -> str:
        values = self.get_scores_by_seed(score, data).values()
        return format(fmean(values), format_spec) if values else ""

    def format_difference(self, baseline: "RunGroup") -> str:
        """Return the paired difference in MAE and its standard error, in bold if it exceeds two standard errors."""
        maes, baseline_maes = (group.get_scores_by_seed("mae") for group in (self, baseline))
        differences = [1000 * (maes[seed] - baseline_maes[seed]) for seed in maes if seed in baseline_maes]
        if len(differences) < 2:
            return f"{differences[0]:+.1f}" if differences else ""
        standard_error = stdev(differences) / len(differences) ** 0.5
        text = f"{fmean(differences):+.1f} ({standard_error:.1f})"
        return f"**{text}**" if abs(fmean(differences)) > 2 * standard_error else text

    @property
    def effective_fraction_cell(self) -> str:
        return f"{fmean(run['episodes']['effective_share'] for run in self.results):.1%}" if self else ""

    @property
    def label_count_cell(self) -> str:
        return f"{self.results[0]['labels']['train']:,}"

    @property
    def protocol_cells(self) -> str:
        """Two columns: seed count and schedule."""
        seed_count = len({run["asked"]["seed"] for run in self.results})
        schedules = {" + ".join(f"{steps:,}" for steps in run["steps"].values()) for run in self.results}
        return f"{seed_count} | {'; '.join(sorted(schedules))}"

    @property
    def hardware(self) -> str:
        return "; ".join(sorted({run["hardware"] for run in self.results}))
