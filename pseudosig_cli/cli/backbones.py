"""`pseudosig backbones`."""

import sys
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Annotated

from typer import Option

from pseudosig_cli.cli.console import print_json, print_table, render_progress
from pseudosig_cli.cli.options import Json
from pseudosig_cli.errors import PseudosigError

if TYPE_CHECKING:
    from pseudosig_cli.backbone import BackboneSpec


def backbones(
    check: Annotated[
        str | None, Option(metavar="NAME", help="Test that this backbone conforms to the contract.")
    ] = None,
    json: Json = False,
) -> None:
    """List the installed backbones, or check one.

    Choose one with `train --backbone NAME`, and change an option with `--set backbone_options.OPTION=VALUE`.

    \b
    Example:
      pseudosig backbones --check schnet
    """
    if check is None:
        _list_backbones(json)
    else:
        _check_backbone(check, json)


def _list_backbones(json: bool) -> None:
    from pseudosig_cli.backbone import registry

    plugins = registry.discover_plugins()
    if json:
        print_json([{"name": p.name, "package": p.package, "version": p.version, "status": p.status} for p in plugins])
        return
    rows = [(p.name, f"{p.package} {p.version}", p.status, _format_options(p.spec) if p.spec else "") for p in plugins]
    print_table(rows, header=("name", "package", "status", "options"))


def _format_options(spec: "BackboneSpec") -> str:
    return " ".join(
        f"{name}={'(required)' if field.is_required() else field.get_default(call_default_factory=True)}"
        for name, field in spec.config.model_fields.items()
    )


def _check_backbone(name: str, json: bool) -> None:
    from pseudosig_cli.backbone.check import run_checks

    with render_progress(), redirect_stdout(sys.stderr):  # keep a backbone's debug output out of the results
        results = run_checks(name)
    if json:
        print_json([{"check": r.name, "passed": not r.error_message, "problem": r.error_message} for r in results])
    else:
        print_table((r.name, f"FAILED: {r.error_message}" if r.error_message else "ok") for r in results)
    if failed_checks := [result.name for result in results if result.error_message]:
        raise PseudosigError(f"Backbone {name!r} fails: {', '.join(failed_checks)}. Fix it before training with it.")
