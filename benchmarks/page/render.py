"""Rendering the templates and plots from a directory of results files."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jinja2

from benchmarks.measurement import format_number
from benchmarks.page import accuracy
from benchmarks.results_file import DOCS_DIRECTORY, REPOSITORY, read_results
from benchmarks.tables import figures, quoted
from benchmarks.tables.experiments import list_tables, load_experiments
from benchmarks.tables.run_group import RunGroup
from pseudosig_cli import filesystem
from pseudosig_cli.report.plot_style import render_svg

PAGE_FILE = DOCS_DIRECTORY / "benchmarks.md"
README_FILE = REPOSITORY / "README.md"
HEADLINE_PATTERN = re.compile(r"(?<=<!-- python -m benchmarks.page writes from here -->\n).*(?=<!-- to here -->)", re.S)


def write_pages() -> None:
    for name, plot in _get_plots(_load_groups(DOCS_DIRECTORY)).items():
        filesystem.write_text(DOCS_DIRECTORY / f"figures/{name}.svg", render_svg(plot))
    filesystem.write_text(PAGE_FILE, render_template("benchmarks"))
    filesystem.write_text(README_FILE, render_readme())


def render_readme() -> str:
    return HEADLINE_PATTERN.sub(lambda _: render_template("headline"), README_FILE.read_text(encoding="utf-8"))


def render_template(name: str, directory: Path = DOCS_DIRECTORY) -> str:
    """Render templates/`name`.md.jinja.

    A template reads each `directory`/NAME.json as `files.NAME`, and the runs of examples/tables/NAME.toml as `NAME`.
    """
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        trim_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["number"] = format_number
    files = {path.stem: read_results(path) for path in sorted(directory.glob("*.json"))}
    groups = _load_groups(directory)
    return environment.get_template(f"{name}.md.jinja").render(
        groups, files=files, figures=_get_plots(groups), accuracy=accuracy, quoted=quoted
    )


def _load_groups(directory: Path) -> dict[str, RunGroup]:
    results = read_results(directory / "results.json")
    return {
        table: RunGroup([results[item.name] for item in load_experiments(table) if item.name in results])
        for table in list_tables()
    }


def _get_plots(groups: dict[str, RunGroup]) -> dict[str, Callable[..., None]]:
    """Return the plots that have data, by file name."""
    plots = {"entropy": figures.plot_entropy, "weights": figures.plot_weights}
    if paper_runs := groups["table5"].filter(label_fraction=0.1, arm="full", target="homo"):
        plots["uncertainty"] = partial(figures.plot_error_by_decile, runs=paper_runs)
    return plots
