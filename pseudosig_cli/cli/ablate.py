"""`pseudosig ablate`."""

from typing import Annotated, Any

from typer import Option

from pseudosig_cli import api
from pseudosig_cli.cli.console import print_json, print_message, print_table, render_progress
from pseudosig_cli.cli.options import Json, with_training_options
from pseudosig_cli.config.choices import ABLATION_VARIANTS

PART_DESCRIPTIONS = "; ".join(
    f"{name} ({arm.description})" for name, arm in ABLATION_VARIANTS.items() if name != "full"
)
DROP_HELP = f"Repeatable. Default: all that apply of {PART_DESCRIPTIONS}."


@with_training_options
def ablate(
    arguments: dict[str, Any],
    drop: Annotated[list[str] | None, Option(metavar="PART", help=DROP_HELP)] = None,
    seeds: Annotated[int | None, Option(metavar="N", help="Runs for each arm. Default: 3.")] = None,
    json: Json = False,
) -> None:
    """Compare the method with variants that lack one part, at equal steps.

    The default recipe here is paper. On full QM9 the pool is ./pc9.h5 if that exists, or else pc9.
    --time-limit covers all the runs. The output directory also gets a report.html, with plots.

    \b
    Examples:
      pseudosig ablate --drop uniform
      pseudosig ablate --label-fraction 0.1 --seeds 2 --time-limit 1h
    """
    with render_progress():
        result = api.ablate(drop=drop or (), seeds=seeds, **arguments)
    if not result:  # under torchrun, only rank 0 prints
        return
    if json:
        print_json(result)
        return
    factor = 1000 if result["unit"] == "eV" else 1
    unit = "meV" if result["unit"] == "eV" else result["unit"]

    def format_error(value: float | None) -> str:
        return "-" if value is None else f"{factor * value:.4g}"

    has_paper_results = result["arms"]["full"]["paper_mae"] is not None
    rows = [
        [name, format_error(arm["mae"]), format_error(arm["mae_std"]), arm["seeds"], f"{arm['steps']:,}"]
        + [format_error(arm["paper_mae"])] * has_paper_results
        for name, arm in result["arms"].items()
    ]
    print_table(rows, ["arm", f"test MAE, {unit}", "std", "seeds", "steps"] + ["paper"] * has_paper_results)
    if has_paper_results:
        print_message("The paper's figures are quoted from its Table 5: full QM9, with PC9 as the pool.")
    print_message(f"Runs: {result['folder']}")
