"""Options that several commands share."""

import inspect
import json
from collections import Counter
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option
from typer.core import TyperCommand

from pseudosig_cli.config.choices import CRITERION_NAMES
from pseudosig_cli.errors import PseudosigError

RunArgument = Annotated[Path, Argument(metavar="RUN", help="A directory that `train` wrote.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the output if it exists.")]
Device = Annotated[str, Option(metavar="D", help="auto, cpu, cuda or cuda:N.")]
NetworkOnly = Annotated[bool, Option("--network-only", help="Use the student network alone: no teachers, no xTB.")]
Unit = Annotated[
    str | None,
    Option("--unit", metavar="UNIT", help="Convert to this unit, such as kcal/mol; `source` is that of the labels."),
]
Select = Annotated[
    str | None, Option(metavar="CRITERION", help=f"Choose the pseudo-labels to trust: {', '.join(CRITERION_NAMES)}.")
]


class SingleValueCommand(TyperCommand):
    """A command that rejects a repeated single-valued option, where the parser would keep only the last value."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, occurrences = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(occurrences).items():
            if count > 1 and not (option.multiple or getattr(option, "is_flag", False) or ctx.resilient_parsing):
                is_dataset = (option.metavar or "").startswith("DATA")
                remedy = "Join the sets with `pseudosig prepare A B -o BOTH.h5`" if is_dataset else "Pass it once"
                raise PseudosigError(f"{option.opts[0]} takes one value, but was given {count} times. {remedy}.")
        return super().parse_args(ctx, args)


def _make_option(metavar: str, help: str) -> Any:
    return Option(metavar=metavar, help=help)


def _collect_training_arguments(
    labeled: Annotated[str | None, _make_option("DATA", "Molecules with labels. Default: qm9.")] = None,
    unlabeled: Annotated[str | None, _make_option("DATA", "The pool. Any labels in it are ignored.")] = None,
    valid: Annotated[
        str | None, _make_option("DATA", "Validation set. Default: cross-validation, or a tenth of many labels.")
    ] = None,
    test: Annotated[str | None, _make_option("DATA|FRACTION", "Test set, kept for `evaluate`.")] = None,
    target: Annotated[
        list[str] | None, _make_option("NAME", "The label to learn. Repeatable. Default: the only one, or homo.")
    ] = None,
    condition: Annotated[
        list[str] | None, _make_option("COLUMN", "An input that the label depends on, such as solvent. Repeatable.")
    ] = None,
    backbone: Annotated[str | None, _make_option("NAME", "Default: painn, or schnet under recipe paper.")] = None,
    recipe: Annotated[
        str | None,
        _make_option("NAME", "auto: a kernel model stacked with networks; paper: PSEUDσ; supervised."),
    ] = None,
    proxy: Annotated[str | None, _make_option("xtb|none|LABEL", "The cheap labels that auto builds on.")] = None,
    label_fraction: Annotated[
        float | None, _make_option("F", "Keep this fraction of the labels; pool the rest.")
    ] = None,
    select: Select = None,
    init: Annotated[
        str | None, _make_option("RUN|FILE|none", "Initial weights. Default: the built-in encoder.")
    ] = None,
    seed: Annotated[int | None, _make_option("N", "Default: 0.")] = None,
    time_limit: Annotated[
        str | None, _make_option("TIME", "Such as 90s, 15m or 2h. The schedule shrinks to fit.")
    ] = None,
    device: Annotated[str | None, _make_option("D", "auto, cpu, cuda or cuda:N.")] = None,
    config: Annotated[Path | None, _make_option("FILE", "Settings in TOML or JSON, such as RUN/config.json.")] = None,
    set_: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any key of a run's config.json. Repeatable.")
    ] = None,
    output: Annotated[Path | None, Option("--output", "-o", metavar="RUN", help="Default: under runs/.")] = None,
    resume: Annotated[bool, Option("--resume", help="Resume from the last checkpoint in -o.")] = False,
    overwrite: Overwrite = False,
) -> dict[str, Any]:
    """Keyword arguments for `api.train`, limited to the options that the user passed."""
    arguments = {name: value for name, value in locals().items() if value is not None and name != "set_"}
    return arguments | parse_settings(set_, {"output", "config", "resume", "overwrite", "drop", "seeds"})


def parse_settings(assignments: list[str] | None, option_names: set[str]) -> dict[str, Any]:
    """Parse the values of --set, whose keys must not be among `option_names`."""
    settings = dict(map(_parse_assignment, assignments or ()))
    if reserved_keys := settings.keys() & option_names:
        raise PseudosigError(f"{min(reserved_keys)!r} is not a setting. Use --{min(reserved_keys)}.")
    return settings


def _parse_assignment(text: str) -> tuple[str, Any]:
    key, separator, value = text.partition("=")
    if not separator:
        raise PseudosigError(f"--set {text} has no value. Write --set KEY=VALUE, such as --set batch_size=64.")
    try:
        return key.strip(), json.loads(value)
    except ValueError:
        return key.strip(), value


def with_training_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add train's options to a command, which receives them as its first argument."""
    shared_parameters = inspect.signature(_collect_training_arguments).parameters
    _, *command_parameters = inspect.signature(command).parameters.values()

    @wraps(command)
    def wrapper(**options: Any) -> None:
        command(_collect_training_arguments(**{name: options.pop(name) for name in shared_parameters}), **options)

    parameters = [*command_parameters, *shared_parameters.values()]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper
