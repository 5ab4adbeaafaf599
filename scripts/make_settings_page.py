"""Write docs/settings.md from the fields of `RunConfig` and the defaults that the recipes give them."""

import inspect
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pseudosig_cli.config import recipes, schema
from pseudosig_cli.config.choices import BUILTIN_ENCODER
from pseudosig_cli.config.recipes import DataSize
from pseudosig_cli.config.resolution import resolve_config
from pseudosig_cli.formatting import format_duration
from pseudosig_cli.workflows.configure import MIN_CONTINUED_PRETRAINING_POOL_SIZE

PAGE_FILE = Path(__file__).parents[1] / "docs/settings.md"
SECTIONS = {
    "Run": schema.RunConfig,
    "Data": schema.DataConfig,
    "Model": schema.ModelConfig,
    "Optimizer": schema.OptimizerConfig,
    "Episodes": schema.EpisodeConfig,
    "Proxy labels and the stack": schema.ProxyConfig,
}
REQUESTS: dict[str, dict[str, Any]] = {
    "auto": {"recipe": "auto", "init": BUILTIN_ENCODER},
    "paper": {"recipe": "paper"},
    "supervised": {"recipe": "supervised"},
}
EXAMPLE_SIZES = [
    DataSize(300, 0),
    DataSize(1000, 0),
    DataSize(1000, 100_000),
    DataSize(10_000, 100_000),
    DataSize(recipes.FULL_DATA_MIN_LABELS, 0),
]
# The defaults of recipe auto that `workflows.configure` derives from the data, outside the recipe's rules.
DERIVED_DEFAULTS = {
    "cross_validate": f"true up to {recipes.MAX_CROSS_VALIDATION_LABELS:,} labels",
    "time_limit": "by size",
    "warm_epochs": (
        f"{recipes.RECIPES['auto']['warm_epochs']}; with an encoder, 0 unless the pool has "
        f"{MIN_CONTINUED_PRETRAINING_POOL_SIZE:,} molecules or `proxy` names a label"
    ),
}
INTRODUCTION = """# Settings

`make docs` generates this page from the schema. Give a setting as `--set KEY=VALUE`, in a TOML or JSON file for
`--config` ([example](../examples/low-data.toml)), or as a Python keyword. `--set` overrides the options of `train`,
which override the file. Values are JSON or plain text. The last three columns are each recipe's defaults.
"""
SIZE_INTRODUCTION = f"""## Defaults by size

Recipe `auto` interpolates in the logarithm of the size, by the [rules](../pseudosig_cli/config/recipes.py) of which
this table gives examples. The number of teachers, the kernel model and the schedule of `paper` change in one step, at
{recipes.FULL_DATA_MIN_LABELS:,} labels.

`auto` also limits a batch to {recipes.MAX_ATOMS_PER_BATCH:,} atoms, freezes nothing if the encoder lacks an element,
and skips stages for which the [time limit](training.md#time) is too short. With neither an encoder nor a warm start,
it takes the epochs and learning rate of `supervised`.
"""


def render_page() -> str:
    defaults = {recipe: compute_defaults(request) for recipe, request in REQUESTS.items()}
    parts = [INTRODUCTION]
    for title, section in SECTIONS.items():
        rows = []
        for name in inspect.get_annotations(section):
            field = section.model_fields[name]
            key = field.alias or name
            cells = {
                recipe: "by size" if has_variation(values[key]) else values[key][0]
                for recipe, values in defaults.items()
            }
            cells["auto"] = DERIVED_DEFAULTS.get(key, cells["auto"])
            choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
            choice_text = f" One of {', '.join(f'`{choice}`' for choice in choices)}." if choices else ""
            rows.append([f"`{key}`", f"{field.description}{choice_text}", *cells.values()])
        parts += [f"## {title}\n", format_table(["Key", "Meaning", *(f"`{recipe}`" for recipe in REQUESTS)], rows)]
    return "\n".join([*parts, SIZE_INTRODUCTION, render_size_table(defaults)])


def render_size_table(defaults: dict[str, dict[str, list[str]]]) -> str:
    time_limits = [format_duration(recipes.TIME_LIMIT_RULE.compute_value(size)) for size in EXAMPLE_SIZES]
    rows = [["`auto`", "`time_limit`, on a CPU", *time_limits]]
    for recipe, values in defaults.items():
        rows += [[f"`{recipe}`", f"`{key}`", *cells] for key, cells in values.items() if has_variation(cells)]
    for key, cells in compute_defaults({"recipe": "auto", "init": "none"}).items():
        if has_variation(cells) and cells != defaults["auto"][key]:
            rows.append(["`auto` with `--init none`", f"`{key}`", *cells])
    sizes = [f"{size.label_count:,} / {size.pool_size:,}" for size in EXAMPLE_SIZES]
    return format_table(["Recipe", "Labels / pool", *sizes], rows)


def compute_defaults(request: dict[str, Any]) -> dict[str, list[str]]:
    """Return each setting's formatted value for each of `EXAMPLE_SIZES`."""
    settings = [resolve_config(request, size).to_settings() for size in EXAMPLE_SIZES]
    return {key: [format_value(values[key]) for values in settings] for key in settings[0]}


def has_variation(cells: Sequence[str]) -> bool:
    return len(set(cells)) > 1


def format_value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.3g}"
    return value if isinstance(value, str) else json.dumps(value)


def format_table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [titles, ["---"] * len(titles), *rows])


if __name__ == "__main__":
    PAGE_FILE.write_text(render_page(), encoding="utf-8")
