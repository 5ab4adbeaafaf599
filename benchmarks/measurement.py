"""A measurement, with its peer and its target."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from statistics import median
from typing import Any

import rich
from rich.table import Table


@dataclass(frozen=True)
class Measurement:
    """The median of `samples`. A bound applies to the ratio if there is a peer, and otherwise to the value."""

    name: str
    samples: Sequence[float]
    unit: str
    peer: str | None = None
    peer_samples: Sequence[float] = ()
    lower_bound: float | None = None
    upper_bound: float | None = None

    @property
    def value(self) -> float:
        return median(self.samples)

    @property
    def peer_value(self) -> float | None:
        return median(self.peer_samples) if self.peer else None

    @property
    def ratio(self) -> float | None:
        return self.value / self.peer_value if self.peer_value else None

    @property
    def is_within_bounds(self) -> bool | None:
        value = self.value if self.ratio is None else self.ratio
        if self.lower_bound is not None:
            return bool(value >= self.lower_bound)
        return None if self.upper_bound is None else bool(value <= self.upper_bound)

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {key: getattr(self, key) for key in ("value", "peer_value", "ratio", "is_within_bounds")}


Results = Iterator[Measurement | str]  # a section's measurements, and notes on the method or on what was skipped


def find_fastest(rates: Mapping[str, Sequence[float]]) -> str | None:
    return max(rates, key=lambda name: median(rates[name]), default=None)


def print_table(title: str, measurements: Sequence[Measurement]) -> None:
    table = Table("measurement", "value", "peer", "ratio", "target", title=title)
    for measurement in measurements:
        table.add_row(*format_cells(measurement))
    rich.print(table, flush=True)


def format_cells(item: Measurement) -> tuple[str, ...]:
    bound = f">= {item.lower_bound}" if item.lower_bound is not None else f"<= {item.upper_bound}"
    return (
        item.name,
        f"{format_number(item.value)} {item.unit}",
        "" if item.peer_value is None else f"{format_number(item.peer_value)} ({item.peer})",
        "" if item.ratio is None else f"{item.ratio:.2f}",
        {None: "", True: f"{bound}, met", False: f"{bound}, MISSED"}[item.is_within_bounds],
    )


def format_number(value: float) -> str:
    """Round to three significant digits, without an exponent."""
    decimals = 2 - math.floor(math.log10(abs(value) or 100))
    return f"{round(value, decimals):,.{max(decimals, 0)}f}"
