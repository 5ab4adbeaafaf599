"""`pseudosig pseudolabel`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pseudosig_cli import api
from pseudosig_cli.cli.console import render_progress
from pseudosig_cli.cli.options import Device, NetworkOnly, Overwrite, RunArgument, Select, Unit


def pseudolabel(
    run: RunArgument,
    data: Annotated[
        str, Argument(metavar="DATA", help="A SMILES table, molecule file, cache, directory, archive or named set.")
    ],
    output: Annotated[Path, Option("--output", "-o", metavar="OUT", help="A .csv, .extxyz or .h5 file.")],
    network_only: NetworkOnly = False,
    select: Select = None,
    top: Annotated[int | None, Option(metavar="K", help="How many --select keeps.")] = None,
    suggest: Annotated[
        int | None, Option(metavar="K", help="Write the K molecules to label next; OUT may be .xyz.")
    ] = None,
    unit: Unit = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Predict the target of every molecule, with an interval.

    \b
    Examples:
      pseudosig pseudolabel runs/homo pool.sdf -o predicted.csv
      pseudosig pseudolabel runs/hydration screen.csv -o out.csv --unit kcal/mol
      pseudosig pseudolabel runs/homo pool.sdf -o best.csv --select ppp --top 500
      pseudosig pseudolabel runs/homo pool.sdf -o next.xyz --suggest 100
    """
    with render_progress():
        api.pseudolabel(
            run,
            data,
            output,
            network_only=network_only,
            select=select,
            top=top,
            suggest=suggest,
            unit=unit,
            device=device,
            overwrite=overwrite,
        )
