"""`pseudosig prepare`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from pseudosig_cli import api
from pseudosig_cli.cli.console import print_message, print_table, render_progress
from pseudosig_cli.cli.options import Overwrite
from pseudosig_cli.formatting import format_counts, format_ignored_files, format_list

if TYPE_CHECKING:
    from pseudosig_cli.data.cache import StoredLabel
    from pseudosig_cli.data.io.prepare import PrepareSummary


def prepare(
    sources: Annotated[
        list[str],
        Argument(metavar="SOURCE...", help="Molecule files, directories, archives, caches, or qm9, pc9, qm9-sample."),
    ],
    output: Annotated[Path, Option("--output", "-o", metavar="OUT.h5", help="The cache to write.")],
    label: Annotated[
        list[str] | None,
        Option(
            metavar="NAME[=KEY][:UNIT]",
            help="Store the field KEY, written in UNIT, as the label NAME. Repeat for more. "
            "Default: every field whose unit the file defines.",
        ),
    ] = None,
    labels_from: Annotated[
        Path | None, Option(metavar="TABLE", help="A CSV or Excel table of labels, joined by id.")
    ] = None,
    charge: Annotated[
        int | None, Option(metavar="Q", help="Net charge of every molecule. It must agree with the file.")
    ] = None,
    multiplicity: Annotated[
        int | None,
        Option(metavar="M", help="2S + 1 of every molecule. It must agree with the file."),
    ] = None,
    embed: Annotated[bool, Option("--embed", help="Build 3D geometries for SMILES and 2D records.")] = False,
    embedding_protocol: Annotated[
        str | None, Option(metavar="NAME", help="Embed with gfn2 (the default) or mmff (force field only).")
    ] = None,
    skip_invalid: Annotated[bool, Option("--skip-invalid", help="List invalid records and leave them out.")] = False,
    overwrite: Overwrite = False,
) -> None:
    """Check molecules and labels, and store them as one cache.

    \b
    Examples:
      pseudosig prepare qm9-sample -o sample.h5
      pseudosig prepare dft.extxyz -o dft.h5 --label homo=epsHOMO:hartree
      pseudosig prepare mols.sdf -o mols.h5 --labels-from gaps.xlsx --label gap:eV
    """
    with render_progress():
        summary = api.prepare(
            sources,
            output,
            labels=label or (),
            labels_from=labels_from,
            charge=charge,
            multiplicity=multiplicity,
            embed=embed,
            embedding_protocol=embedding_protocol,
            skip_invalid=skip_invalid,
            overwrite=overwrite,
        )
    _print_summary(summary)


def _format_label_row(name: str, label: "StoredLabel", row_count: int) -> tuple[str, ...]:
    from pseudosig_cli.data.io.unit_parsing import convert_unit

    mean = convert_unit(label.mean, label.unit, label.source_unit)
    counts = f"{label.count:,}", f"{row_count - label.count:,}"
    return name, f"{mean:.6g}", label.source_unit or label.unit, label.unit, *counts, label.level


def _print_summary(summary: "PrepareSummary") -> None:
    for skipped in summary.skipped:
        print_message(f"Skipped {skipped}")
    if summary.ignored:
        print_message(format_ignored_files(summary.ignored))
    if summary.unused_ids:
        print_message(
            f"{len(summary.unused_ids):,} table row(s) match no molecule: {format_list(summary.unused_ids, 5)}"
        )
    embedded = f" ({summary.embedded:,} with embedded geometries)" if summary.embedded else ""
    print_message(
        f"Read {summary.records:,}, skipped {len(summary.skipped):,}, "
        f"wrote {summary.molecules:,}{embedded} to {summary.output}."
    )
    print_message(f"Charge {format_counts(summary.charge_counts)}.")
    print_message(f"Multiplicity {format_counts(summary.multiplicity_counts)}.")
    rows = [_format_label_row(name, label, summary.molecules) for name, label in summary.labels.items()]
    rows += [
        _format_label_row(f"{name} (per atom)", label, summary.atoms) for name, label in summary.atom_labels.items()
    ]
    if rows:
        print_table(rows, ["label", "mean", "unit", "stored in", "values", "missing", "level"])
    else:
        print_message("No labels were stored.")
    if summary.unstored:
        print_message(
            f"Fields found but not stored: {format_list(summary.unstored)}. "
            f"To store one, name it, as in {next(iter(summary.unstored.values()))}"
        )
