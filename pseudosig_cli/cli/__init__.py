"""The `pseudosig` command. Commands parse, call the API and render; none imports torch until it runs."""

import atexit
import gc
import signal
import sys
from types import FrameType
from typing import Annotated

import typer

from pseudosig_cli.cli import ablate, backbones, evaluate, info, prepare, pretrain, pseudolabel, train
from pseudosig_cli.cli.console import print_message
from pseudosig_cli.cli.options import SingleValueCommand
from pseudosig_cli.errors import PseudosigError

app = typer.Typer(
    help="Learn a molecular property from a few labels, and predict it with calibrated intervals.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    prepare.prepare,
    train.train,
    pseudolabel.pseudolabel,
    evaluate.evaluate,
    ablate.ablate,
    pretrain.pretrain,
    backbones.backbones,
    info.info,
):
    app.command(cls=SingleValueCommand)(command)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"pseudosig {version('pseudosig')}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def _exit_on_signal(signal_number: int, frame: FrameType | None) -> None:
    """Exit by an exception, so that `finally` blocks remove temporary files."""
    sys.exit(128 + signal_number)


def _skip_final_collections() -> None:
    """With torch and numba loaded, garbage collection at shutdown takes a second."""
    if "triton" not in sys.modules:  # its bindings would report the uncollected objects as leaks
        gc.freeze()


def main() -> None:
    gc.set_threshold(100_000)  # readers hold thousands of lists at a time, which the default would keep scanning
    atexit.register(_skip_final_collections)
    previous_handler = signal.signal(signal.SIGTERM, _exit_on_signal)
    try:
        app(prog_name="pseudosig")
    except (PseudosigError, OSError) as error:
        print_message(f"error: {error}", style="red")
        sys.exit(1)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
