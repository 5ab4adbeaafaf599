"""`pseudosig info`."""

from typing import Annotated, Any

from typer import Argument

from pseudosig_cli import api
from pseudosig_cli.cli.console import print_json, print_table, render_progress
from pseudosig_cli.cli.options import Json
from pseudosig_cli.formatting import format_counts

ENCODER_KEYS = ("backbone", "backbone_options", "parameters", "elements", "molecules", "steps", "seconds", "finished")


def info(
    path: Annotated[
        str, Argument(metavar="CACHE|RUN|ENCODER", help="A cache, a named set, a run directory or an encoder file.")
    ],
    json: Json = False,
) -> None:
    """Describe a cache, a run or an encoder.

    \b
    Example:
      pseudosig info qm9-sample
    """
    with render_progress():
        description = api.info(path)
    if json:
        print_json(description)
        return
    fields = _convert_to_source_unit({key: value for key, value in description.items() if key != "head"})
    if "head" in description:
        fields |= {f"label {name}": _convert_to_source_unit(label) for name, label in fields.pop("labels").items()}
        fields |= {
            f"atom label {name}": _convert_to_source_unit(label) for name, label in fields.pop("atom_labels").items()
        }
        fields |= {key: format_counts(fields.pop(f"{key}_counts")) for key in ("charge", "multiplicity")}
        fields["first"] = [f"{row['id']} ({row['formula']})" for row in description["head"]]
    if "targets" in description:
        fields |= {f"target {name}": _convert_to_source_unit(target) for name, target in fields.pop("targets").items()}
    if "encoder_format_version" in description:
        fields = {key: description[key] for key in ENCODER_KEYS if key in description}
        for group, errors in description.get("validation_mae", {}).items():
            fields[f"validation MAE (eV), {group}"] = {key: errors.get(key) for key in ("GFN2 homo", "GFN2 lumo")}
    # A key with a space already is a title, and may contain a label's name.
    print_table((key if " " in key else key.replace("_", " "), _format_value(value)) for key, value in fields.items())


def _convert_to_source_unit(description: dict[str, Any]) -> dict[str, Any]:
    """Express the description of a label or a run in the unit that the labels came in."""
    fields = dict(description)
    if not (source_unit := fields.pop("source_unit", "")):
        return fields
    from pseudosig_cli.data.io.unit_parsing import convert_unit

    for key in ("mean", "valid_mae"):
        if fields.get(key) is not None:
            fields[key] = convert_unit(fields[key], fields["unit"], source_unit)
    return fields | {"unit": source_unit, "stored in": fields["unit"]}


def _format_value(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {_format_value(item)}" for key, item in value.items())
    if isinstance(value, list):
        return ", ".join(value) or "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:,.6g}"
    if isinstance(value, int):
        return f"{value:,}"
    return "-" if value is None else value
