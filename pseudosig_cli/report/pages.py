"""The two pages: the evaluation of one run, and an ablation, which includes the evaluation of its first full run."""

import base64
import math
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from pseudosig_cli import filesystem
from pseudosig_cli.array_types import FloatArray
from pseudosig_cli.config.choices import ABLATION_VARIANTS, get_predictor_titles
from pseudosig_cli.data.chemistry import format_formula
from pseudosig_cli.data.io.unit_parsing import convert_unit
from pseudosig_cli.events import MessageEvent, emit_event
from pseudosig_cli.formatting import escape_control_characters
from pseudosig_cli.report import plots
from pseudosig_cli.report.plot_style import format_axis_title, has_variation, render_svg
from pseudosig_cli.report.structures import draw_structure
from pseudosig_cli.report.weights import summarize_weights
from pseudosig_cli.storage.run_directory import RunDirectory
from pseudosig_cli.workflows.evaluate import Evaluation, compute_spearman

ABLATION_REPORT_FILE = "report.html"
CARD_COUNT = 8


def write_evaluation(path: Path, evaluations: Sequence[Evaluation], *, overwrite: bool) -> None:
    """Write one section for each target."""
    template = _create_environment().get_template("run.html")
    sections = {each.scores["target"]: template.make_module(_build_run_context(each)) for each in evaluations}
    _write_page(path, "evaluation.html", {"sections": sections}, overwrite)


def write_ablation(result: Mapping[str, Any], runs: Mapping[str, list[RunDirectory]], evaluation: Evaluation) -> None:
    """`result` has the fields of `ablate --json`. `evaluation` is that of the first full run."""
    variants = result["arms"]
    unit = result["unit"]
    histories = {
        name: [_get_validated_entries(run.read_history()) for run in seed_runs] for name, seed_runs in runs.items()
    }
    context = _build_run_context(evaluation) | {
        "variants": variants,
        "titles": {name: plots.format_variant_title(name) for name in variants},
        "descriptions": {name: ABLATION_VARIANTS[name].description for name in variants},
        "error_plot": render_svg(plots.plot_variant_errors, variants, unit),
        "paper_plot": variants["full"]["paper_mae"] and render_svg(plots.plot_paper_errors, variants, unit),
        "curve_plot": any(histories["full"]) and render_svg(plots.plot_variant_curves, histories, unit),
    }
    _write_page(Path(result["folder"]) / ABLATION_REPORT_FILE, "ablation.html", context, overwrite=True)


def format_number(value: float | None, resolution: float | None = None) -> str:
    """Round to the third digit of `resolution`, so that a total energy keeps the digits in which its error lies."""
    if value is None or not math.isfinite(value):
        return "–"
    last_exponent = _get_exponent(resolution or value) - 2
    if last_exponent < -7 or abs(value) >= 1e9:
        text = f"{value:.{min(max(_get_exponent(value) - last_exponent, 0), 15)}e}"
    else:
        text = f"{value:,.{max(-last_exponent, 0)}f}"
    return text.replace("-", "−")


def _get_exponent(value: float) -> int:
    return math.floor(math.log10(abs(value))) if value else 0


def _create_environment() -> jinja2.Environment:
    """Every value is escaped and SVGs are embedded as images, so no template marks anything as safe."""
    loader = jinja2.PackageLoader("pseudosig_cli.report")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {
        "format_number": format_number,
        "format_count": lambda count, noun: f"{count:,} {noun}{'s' * (count != 1)}",
        "escape_controls": escape_control_characters,
        "to_data_uri": lambda svg: "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode(),
    }
    return environment


def _write_page(path: Path, template: str, context: Mapping[str, Any], overwrite: bool) -> None:
    page = _create_environment().get_template(template).render(context, version=version("pseudosig"))
    filesystem.write_text(path, page, overwrite=overwrite)
    emit_event(MessageEvent(f"Wrote the report to {path}. Open it in a browser."))


def _build_run_context(evaluation: Evaluation) -> dict[str, Any]:
    """Return the variables of run.html. A plot without data is None, and the page gives the reason."""
    model = evaluation.model
    run = evaluation.run
    prediction = evaluation.prediction
    scores = evaluation.scores
    unit = scores["unit"]

    def convert_error(error: float | None) -> float | None:
        return error and convert_unit(error, model.target.unit, unit, "difference")

    history = [entry | {"valid_mae": convert_error(entry["valid_mae"])} for entry in run.read_history()]
    labels = evaluation.labels
    errors = np.abs(prediction.value - labels)
    epistemic_std = np.sqrt(prediction.epistemic)
    weights = summarize_weights(run, prediction)
    svgs = dict.fromkeys(("epistemic", "weights", "validation", "loss")) | {
        "parity": render_svg(plots.plot_parity, labels, prediction.value, scores["target"], unit),
        "residuals": render_svg(plots.plot_residuals, labels, prediction.value, scores["target"], unit),
        "std": render_svg(plots.plot_error_by_uncertainty, prediction.std, errors, "std", unit, is_calibrated=True),
        "calibration": render_svg(plots.plot_calibration, prediction.std, errors, scores["coverage90"]),
    }
    if np.isfinite(epistemic_std).all():
        svgs["epistemic"] = render_svg(
            plots.plot_error_by_uncertainty, epistemic_std, errors, "√epistemic", unit, is_calibrated=False
        )
    if has_variation(weights.relative):
        svgs["weights"] = render_svg(plots.plot_weight_histogram, weights.relative)
    if validated := _get_validated_entries(history):
        title = format_axis_title("validation MAE", unit)
        svgs["validation"] = render_svg(plots.plot_history, validated, "valid_mae", title)
    if history:
        svgs["loss"] = render_svg(plots.plot_history, history, "loss", "training loss")
    held_out_maes = {
        "Cross-validated MAE": model.metadata.get("cross_validation_mae"),
        "Validation MAE": model.metadata.get("validation_mae"),
    }
    return {
        "name": run.path.resolve().name,
        "config": model.config,
        "metadata": model.metadata,
        "stack": model.get_stack(scores["network_only"]),
        "has_stack": model.artifacts.stack is not None,
        "prefers_student": model.artifacts.prefers_student,
        "held_out_maes": {
            title: {key: convert_error(mae) for key, mae in maes.items()}
            for title, maes in held_out_maes.items()
            if maes
        },
        "predictor_titles": get_predictor_titles(bool(model.artifacts.scaler.element_offsets.any())),
        "stages": {entry["stage"] for entry in history},
        "scores": scores,
        "scope": model.target.scope,
        "epistemic_spearman": compute_spearman(epistemic_std, errors),
        "weights": weights,
        "plots": svgs,
        "largest_error_cards": _build_cards(evaluation, errors),
        "largest_std_cards": _build_cards(evaluation, prediction.std) if has_variation(prediction.std) else [],
    }


def _get_validated_entries(history: plots.History) -> plots.History:
    """A stage that trains on every label has no validation MAE."""
    return [entry for entry in history if entry["valid_mae"] is not None]


def _build_cards(evaluation: Evaluation, sort_keys: FloatArray) -> list[dict[str, Any]]:
    """Describe the row with the largest of `sort_keys` in each of the `CARD_COUNT` molecules that rank highest."""
    rows = evaluation.rows
    molecules = rows.molecules
    order = np.argsort(-sort_keys, kind="stable")
    selected = order[np.sort(np.unique(rows.molecule_indices[order], return_index=True)[1])[:CARD_COUNT]]
    return [
        {
            "id": rows.format_name(row),
            "formula": format_formula(molecules.numbers[molecules.get_atom_slice(index)]),
            "charge": molecules.charge[index],
            "multiplicity": molecules.multiplicity[index],
            "drawing": draw_structure(molecules, index, int(rows.atom_indices[row]) if rows.scope == "atom" else None),
            "label": evaluation.labels[row],
            **{name: column[row] for name, column in vars(evaluation.prediction).items()},
            "note": evaluation.prediction.note[row] or molecules.get_notes()[index],
        }
        for row, index in zip(selected.tolist(), rows.molecule_indices[selected].tolist(), strict=True)
    ]
