"""The accuracy suite's results, grouped into table rows."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev
from typing import Any

from benchmarks.accuracy.cases import CASES, OTHER_QM9_UNITS, SPLITS
from benchmarks.measurement import format_number

Run = Mapping[str, Any]  # one entry of a result's `scores`, merged with the result

# The README's rows, by case and scored data.
HEADLINE_TITLES = {
    ("freesolv", "test"): "Hydration free energy (FreeSolv)",
    ("esol", "test"): "Solubility (ESOL)",
    ("photoswitch", "test"): "Photoswitch absorption",
    ("dyes", "test"): "Dye excitation energy",
    ("metals", "test"): "HOMO of metal complexes",
    ("nmr", "test, shift_c"): "¹³C NMR shifts",
}


@dataclass
class Comparison:
    """The runs of all methods on one target of one test set."""

    split: str
    case_name: str
    data: str  # the set's name, and in a run of several targets also the target's
    runs: list[Run] = field(default_factory=list)

    @property
    def title(self) -> str:
        return f"`{self.case_name}`" + self.data.removeprefix("test").replace("didgen", " on `didgen`")

    @property
    def unit(self) -> str:
        return OTHER_QM9_UNITS.get(self.data.partition(", ")[2], CASES[self.case_name].unit)

    @property
    def time_limit(self) -> str:
        return CASES[self.case_name].time_limit

    @property
    def variants(self) -> list[str]:
        return sorted({run["method"] for run in self.runs if run["method"].startswith("pseudosig")})

    def get_runs(self, method: str, network_only: bool = False) -> list[Run]:
        """Return one run for each seed: the one from an empty cache, if there are two."""
        runs = [run for run in self.runs if (run["method"], run.get("network_only", False)) == (method, network_only)]
        return list({run["seed"]: run for run in sorted(runs, key=lambda run: run["cache"] == "empty")}.values())

    def get_best_runs(self, *models: str) -> list[Run]:
        """Return the runs of the method with the lowest mean MAE among the baselines of `models`, if any ran."""
        methods = sorted({run["method"] for run in self.runs if run["method"].partition("-")[0] in models})
        return min(map(self.get_runs, methods), key=compute_mean, default=[])


def group_results(results: Mapping[str, Any]) -> list[Comparison]:
    comparisons: dict[tuple[str, str, str], Comparison] = {}
    for result in results.values():
        for scores in result["scores"]:
            key = result["split"], result["case"], scores["data"]
            comparisons.setdefault(key, Comparison(*key)).runs.append(result | scores)
    return sorted(comparisons.values(), key=lambda item: (SPLITS.index(item.split), [*CASES].index(item.case_name)))


def select_headlines(results: Mapping[str, Any]) -> dict[str, Comparison]:
    finished = [item for item in group_results(results) if item.split == "random" and item.get_runs("pseudosig")]
    comparisons = {(item.case_name, item.data): item for item in finished}
    return {title: comparisons[key] for key, title in HEADLINE_TITLES.items() if key in comparisons}


def compute_mean(runs: Sequence[Run], score: str = "mae") -> float:
    return fmean(run[score] for run in runs)


def format_mean(runs: Sequence[Run], score: str = "mae", format_spec: str = "") -> str:
    """Return the mean of the known values of `score`: by default to three significant digits, and empty if none."""
    if not (known := [run for run in runs if run.get(score) is not None]):
        return ""
    return format(compute_mean(known, score), format_spec) if format_spec else format_number(compute_mean(known, score))


def format_mae(runs: Sequence[Run]) -> str:
    return format_values([run["mae"] for run in runs])


def format_values(values: Sequence[float]) -> str:
    """Return the mean, and with several values their standard deviation, to the same decimals."""
    mean = format_number(fmean(values)) if values else ""
    decimals = len(mean.partition(".")[2])
    return f"{mean} ± {stdev(values):.{decimals}f}" if len(values) > 1 else mean


def format_conditions(runs: Sequence[Run]) -> str:
    """Return the number of seeds with each version, kind of cache and core count, as in `2 (0.6.0, shared, 1)`."""
    seed_counts: dict[str, int] = defaultdict(int)
    for run in runs:
        seed_counts[f"{run['version']}, {run['cache']}, {run['hardware'].rpartition(', ')[2].split()[0]}"] += 1
    return " + ".join(f"{count} ({conditions})" for conditions, count in sorted(seed_counts.items()))


def list_processors(results: Mapping[str, Any]) -> list[str]:
    return sorted({result["hardware"].rpartition(", ")[0] for result in results.values()})
