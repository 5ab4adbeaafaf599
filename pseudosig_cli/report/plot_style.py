"""The style that all plots share: colors, axis scales, axis titles and export to SVG."""

import io
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec, Self

import numpy as np
from matplotlib import style, ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from pseudosig_cli.array_types import FloatArray
from pseudosig_cli.formatting import escape_control_characters

Arguments = ParamSpec("Arguments")

AXIS_MARGIN = 0.05
MIN_LOG_SCALE_RATIO = 10  # of the largest to the smallest value
MAX_NAME_LENGTH = 20  # characters; a longer name or unit would push the axes out of the figure

# Okabe and Ito's palette, which stays distinct under the common kinds of color blindness.
BLUE = "#0072b2"
VERMILION = "#d55e00"
GREEN = "#009e73"
PURPLE = "#cc79a7"
ORANGE = "#e69f00"
SKY = "#56b4e9"
TEXT_COLOR = "#1c2530"
GRAY = "#6b7683"
LIGHT_GRAY = "#e6eaee"

STYLE: dict[str, Any] = {
    "figure.figsize": (4.6, 3.4),  # legible at a phone's width, and at half a desktop's
    "figure.constrained_layout.use": True,
    "savefig.dpi": 200,
    "svg.fonttype": "none",  # the browser draws the text, in any script
    "svg.hashsalt": "pseudosig",  # the same data give the same bytes
    "text.parse_math": False,  # a unit may hold dollar signs
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "font.size": 10,
    "text.color": TEXT_COLOR,
    "axes.labelcolor": TEXT_COLOR,
    "axes.edgecolor": GRAY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-4, 7),
    "xtick.color": GRAY,
    "ytick.color": GRAY,
    "legend.frameon": False,
    "legend.fontsize": 9,
    "legend.handlelength": 1.5,
    "legend.columnspacing": 1.2,
    "legend.handletextpad": 0.5,
}


def render_svg(
    plot: Callable[Concatenate[Axes, Arguments], None], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> str:
    """Draw `plot` in `STYLE`, without reading or changing the user's matplotlib settings."""
    with style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font|Matplotlib currently does not support")
        figure = Figure()
        output = io.StringIO()
        axes = figure.add_subplot()
        plot(axes, *args, **kwargs)
        if entry_count := len(axes.get_legend_handles_labels()[1]):
            figure.legend(loc="outside upper center", ncols=entry_count if entry_count <= 4 else 3)
        figure.savefig(output, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return output.getvalue()


@dataclass(frozen=True)
class Scale:
    """Axis limits that stay readable for one value, equal values, or values many decades apart."""

    low: float
    high: float
    is_log: bool = False

    @classmethod
    def from_values(cls, values: FloatArray) -> Self:
        low = float(values.min())
        high = float(values.max())
        margin = AXIS_MARGIN * ((high - low if has_variation(values) else abs(high)) or 1)
        return cls(low - margin, high + margin)

    @classmethod
    def from_magnitudes(cls, values: FloatArray) -> Self:
        low = float(values.min())
        high = float(values.max())
        if low <= 0 or high < MIN_LOG_SCALE_RATIO * low:
            return cls.from_values(values)
        margin = (high / low) ** AXIS_MARGIN
        return cls(low / margin, high * margin, is_log=True)

    def get_bin_edges(self, bin_count: int) -> FloatArray:
        return (np.geomspace if self.is_log else np.linspace)(self.low, self.high, bin_count + 1)

    def apply(self, axis: Axis) -> None:
        name = "log" if self.is_log else "linear"
        axis.axes.set(**{f"{axis.axis_name}scale": name, f"{axis.axis_name}lim": (self.low, self.high)})  # type: ignore[attr-defined]
        if self.is_log:
            per_decade = (1, 2, 5) if self.high < 200 * self.low else (1,)
            axis.set_major_locator(ticker.LogLocator(subs=per_decade, numticks=7))
            axis.set_major_formatter("{x:g}")  # the default writes mathtext
            axis.set_minor_locator(ticker.NullLocator())
        else:
            has_long_labels = max(abs(self.low), abs(self.high)) >= 1000
            axis.set_major_locator(ticker.MaxNLocator(4 if has_long_labels else 6, steps=[1, 2, 5, 10]))


def has_variation(values: FloatArray) -> bool:
    """Return whether `values` differ by more than rounding. False if any is NaN."""
    return bool(np.ptp(values) > 1e-9 * np.abs(values).max())


def format_axis_title(name: str, unit: str) -> str:
    return f"{name} ({truncate_name(unit)})" if unit else name


def truncate_name(text: str) -> str:
    text = escape_control_characters(text)
    return text if len(text) <= MAX_NAME_LENGTH else text[: MAX_NAME_LENGTH - 1] + "…"
