"""`pseudosig evaluate`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from pseudosig_cli import api
from pseudosig_cli.cli.console import print_json, print_table, render_progress
from pseudosig_cli.cli.options import Device, Json, NetworkOnly, Overwrite, RunArgument, Unit


def evaluate(
    run: RunArgument,
    data: Annotated[
        str | None,
        Argument(metavar="[DATA]", help="Labelled molecules. Default: the run's test or validation split."),
    ] = None,
    network_only: NetworkOnly = False,
    json: Json = False,
    report: Annotated[
        Path | None, Option(metavar="OUT.html", help="Also write one page of plots and molecule drawings.")
    ] = None,
    unit: Unit = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Score a run's predictions and error bars against true labels.

    \b
    Examples:
      pseudosig evaluate runs/homo
      pseudosig evaluate runs/homo other.h5 --json
      pseudosig evaluate runs/homo --report homo.html
    """
    unit = unit if json else unit or "source"
    with render_progress():
        scores = api.evaluate(
            run, data, network_only=network_only, report=report, unit=unit, device=device, overwrite=overwrite
        )
    if json:
        print_json(scores)
        return
    for target_scores in scores.get("targets", {"": scores}).values():
        _print_scores(target_scores)


def _print_scores(scores: dict[str, Any]) -> None:
    unit = scores["unit"]
    spearman = scores["spearman"]
    print_table(
        [
            ("target", scores["target"]),
            ("labels", f"{scores['n']:,}"),
            ("MAE", f"{scores['mae']:.4g} {unit}"),
            ("RMSE", f"{scores['rmse']:.4g} {unit}"),
            ("inside the 90% interval", f"{scores['coverage90']:.1%}"),
            ("Spearman, std against error", "-" if spearman is None else f"{spearman:.2f}"),
        ]
    )
