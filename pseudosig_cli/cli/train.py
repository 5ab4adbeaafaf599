"""`pseudosig train`."""

from typing import Any

from pseudosig_cli import api
from pseudosig_cli.cli.console import render_progress
from pseudosig_cli.cli.options import with_training_options


@with_training_options
def train(arguments: dict[str, Any]) -> None:
    """Train a model on labelled molecules, and an optional pool.

    DATA is a SMILES table, a molecule file, a directory, an archive, a cache, or one of qm9, pc9 and qm9-sample.

    \b
    Examples:
      pseudosig train --labeled table.csv --target pIC50 -o runs/first
      pseudosig train --labeled dft.h5 --unlabeled pool.sdf -o runs/homo
      pseudosig train --recipe paper --label-fraction 0.01 --time-limit 15m
      pseudosig train -o runs/homo --resume
    """
    with render_progress():
        api.train(**arguments)
