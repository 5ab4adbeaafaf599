"""`pseudosig pretrain`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from pseudosig_cli import api
from pseudosig_cli.cli.console import render_progress
from pseudosig_cli.cli.options import Device, Overwrite, parse_settings


def pretrain(
    corpus: Annotated[list[str], Argument(metavar="CORPUS...", help="SMILES files (.smi, .smi.gz) or 3D structures.")],
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The encoder, a .safetensors file.")],
    time_limit: Annotated[str | None, Option(metavar="TIME", help="In total, with resumed runs. Default: 1h.")] = None,
    backbone: Annotated[str | None, Option(metavar="NAME", help="Default: painn.")] = None,
    set_: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Such as batch_size=64. Repeatable.")
    ] = None,
    init: Annotated[Path | None, Option(metavar="FILE", help="Start from this encoder.")] = None,
    exclude: Annotated[
        list[str] | None, Option(metavar="DATA", help="Molecules to leave out, by bond graph. Repeatable.")
    ] = None,
    device: Device = "auto",
    seed: Annotated[int | None, Option(metavar="N", help="Default: 0.")] = None,
    resume: Annotated[bool, Option("--resume", help="Continue -o, if it exists.")] = False,
    overwrite: Overwrite = False,
) -> None:
    """Pretrain an encoder on xTB labels, for `train --init`.

    \b
    Examples:
      pseudosig pretrain corpus.smi.gz -o encoder.safetensors --time-limit 2h
      pseudosig pretrain corpus.smi.gz -o encoder.safetensors --time-limit 6h --resume
    """
    options = {"time_limit": time_limit, "backbone": backbone, "init": init, "device": device, "seed": seed}
    settings: dict[str, Any] = {key: value for key, value in options.items() if value is not None}
    settings |= parse_settings(set_, {"corpus", "output", "exclude", "resume", "overwrite"})
    with render_progress():
        api.pretrain(corpus, output, exclude=exclude or (), resume=resume, overwrite=overwrite, **settings)
