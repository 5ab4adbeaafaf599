"""Predicting whole data sets in chunks: the `pseudolabel` command, and `predict` in Python."""

import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import or_
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pseudosig_cli import runtime
from pseudosig_cli.array_types import IndexArray
from pseudosig_cli.data.chemistry import SYMBOLS
from pseudosig_cli.data.io import export, sources
from pseudosig_cli.data.io.unit_parsing import describe_unit
from pseudosig_cli.data.molecules import MoleculeSet
from pseudosig_cli.data.rows import Rows, Scope
from pseudosig_cli.data.targets import resolve_output_units
from pseudosig_cli.errors import PseudosigError
from pseudosig_cli.events import MessageEvent, ProgressEvent, emit_event
from pseudosig_cli.inference.trained_model import UNLABELED_ELEMENT_NOTE, Prediction, SelectionInputs, TrainedModel
from pseudosig_cli.workflows.prediction_request import PredictionRequest

CHUNK_SIZE = 4096
MAX_REPORTED_NOTES = 5


@dataclass(frozen=True)
class AtomPrediction(Prediction):
    """For a per-atom target. The further fields identify each atom, which a SMILES alone does not."""

    molecule_index: IndexArray
    atom_index: IndexArray
    element: NDArray[np.str_]


@dataclass(frozen=True, repr=False)
class AtomsPredictor:
    """What `api.load` returns."""

    models: Sequence[TrainedModel]  # one for each target

    @property
    def model(self) -> TrainedModel:
        if len(self.models) > 1:
            raise PseudosigError(f"This run has several targets: {', '.join(self.units)}. Read `units` for them.")
        return self.models[0]

    @property
    def target(self) -> str:
        return self.model.target.name

    @property
    def unit(self) -> str:
        return self.model.target.unit

    @property
    def units(self) -> dict[str, str]:
        """The unit of each target, by its name."""
        return {model.target.name: model.target.unit for model in self.models}

    def predict(
        self,
        atoms: Any,
        *,
        conditions: Mapping[str, Any] | None = None,
        unit: str | None = None,
        network_only: bool = False,
    ) -> Prediction | dict[str, Prediction]:
        """Return an entry per molecule or atom, as `pseudolabel` writes them; by name for several targets.

        `atoms` is a SMILES, an RDKit molecule, an `ase.Atoms`, or a list of them. Each of the `conditions` is
        one value, or one per molecule.
        """
        resolve_output_units([model.target for model in self.models], unit)  # an invalid unit fails first
        molecules = sources.convert_molecules(atoms, conditions, self.models[0].embedding_protocol)
        predictions = predict_molecules(self.models, molecules, network_only)
        predictions = _convert_predictions(self.models, predictions, unit, network_only)
        for index, model in enumerate(self.models):
            if model.target.scope == "atom":
                rows = Rows.select_all(molecules, "atom")
                predictions[index] = AtomPrediction(
                    **vars(predictions[index]),
                    molecule_index=rows.molecule_indices,
                    atom_index=rows.atom_indices,
                    element=np.array(SYMBOLS)[rows.atom_numbers],
                )
        return predictions[0] if len(predictions) == 1 else dict(zip(self.units, predictions, strict=True))

    def __repr__(self) -> str:
        return f"Predictor({_format_targets(self.models)}, {self.models[0].config.backbone})"


def label_source(models: Sequence[TrainedModel], source: str | Path, request: PredictionRequest) -> int:
    """Write one row for each molecule, in order and in bounded memory, and return the row count."""
    # The output keeps measured values of atoms as labels, since the input's text columns do not hold them.
    atom_targets = [model.target.name for model in models if model.target.scope == "atom"]
    chunks = sources.stream_molecules(
        source,
        CHUNK_SIZE,
        (*models[0].input_names, *atom_targets),
        keep_failures=True,
        protocol=models[0].embedding_protocol,
    )

    def generate_output() -> export.Chunks:
        has_molecules = False
        first_note = ""
        for chunk, predictions, _ in predict_chunks(models, chunks, request.network_only, None):
            has_molecules = has_molecules or bool(len(chunk.numbers))
            first_note = first_note or chunk.get_notes()[0]
            yield build_output_chunk(models, chunk, predictions, request)
        if not has_molecules:
            raise PseudosigError(f"{source}: no row gives a molecule. The first: {first_note}.")

    return write_rows(models, generate_output(), request)


def build_output_chunk(
    models: Sequence[TrainedModel],
    molecules: MoleculeSet,
    predictions: Sequence[Prediction],
    request: PredictionRequest,
) -> export.OutputChunk:
    predictions = _convert_predictions(models, predictions, request.unit, request.network_only)
    columns: dict[Scope, dict[str, NDArray[Any]]] = {"molecule": {}, "atom": {}}
    for model, prediction in zip(models, predictions, strict=True):
        columns[model.target.scope] |= prediction.to_columns(model.target.name, is_prefixed=len(models) > 1)
    if columns["atom"]:  # a row that failed has no atom to carry its reason
        columns["molecule"]["molecule_note"] = molecules.get_notes()
    return export.OutputChunk(molecules, columns["molecule"], columns["atom"])


def _convert_predictions(
    models: Sequence[TrainedModel], predictions: Sequence[Prediction], unit: str | None, network_only: bool
) -> list[Prediction]:
    units = resolve_output_units([model.target for model in models], unit)
    return [
        prediction.convert_unit(model.target.unit, new_unit, model.get_weight_exponent(network_only))
        for model, prediction, new_unit in zip(models, predictions, units, strict=True)
    ]


def write_rows(models: Sequence[TrainedModel], chunks: export.Chunks, request: PredictionRequest) -> int:
    if not runtime.is_rank_zero():
        return sum(len(chunk.molecules) for chunk in chunks)  # consuming them computes this rank's slice
    targets = [model.target for model in models]
    units = resolve_output_units(targets, request.unit)
    targets = [replace(target, unit=unit) for target, unit in zip(targets, units, strict=True)]
    row_count = export.write_predictions(request.output, chunks, targets=targets, overwrite=request.overwrite)
    text = ", ".join(f"{target.name} {describe_unit(target.unit)}" for target in targets)
    if not request.unit and (source_unit := next((each.source_unit for each in targets if each.source_unit), "")):
        text += f". For the unit of the labels, pass --unit {shlex.quote(source_unit)}"
    emit_event(MessageEvent(f"Wrote {row_count:,} molecule(s) to {request.output}; {text}."))
    return row_count


def _format_targets(models: Sequence[TrainedModel]) -> str:
    return ", ".join(f"{model.target.name} in {model.target.unit or 'no unit'}" for model in models)


def predict_molecules(models: Sequence[TrainedModel], molecules: MoleculeSet, network_only: bool) -> list[Prediction]:
    results = predict_chunks(models, split_chunks(molecules), network_only, len(molecules))
    return list(map(Prediction.concatenate, zip(*(predictions for _, predictions, _ in results), strict=True)))


def split_chunks(molecules: MoleculeSet) -> Iterator[MoleculeSet]:
    indices = np.arange(len(molecules))
    return (molecules.take(indices[start : start + CHUNK_SIZE]) for start in indices[::CHUNK_SIZE])


def _predict_rows(model: TrainedModel, chunk: MoleculeSet, network_only: bool) -> tuple[Prediction, SelectionInputs]:
    """Like `model.predict`, with the notes of the input. A row that failed, which has no atoms, gets no number."""
    if chunk.notes is None:
        return model.predict(chunk, network_only)
    molecule_indices = Rows.select_all(chunk, model.target.scope).molecule_indices
    prediction = Prediction.create_missing(len(molecule_indices))
    selection_inputs = SelectionInputs(np.empty((0, 0), np.float32), None)
    if len(chunk.numbers):
        result, selection_inputs = model.predict(chunk.drop_empty(), network_only)
        for name, column in vars(result).items():
            vars(prediction)[name][chunk.sizes[molecule_indices] > 0] = column
    pairs = zip(prediction.note, chunk.notes[molecule_indices], strict=True)
    prediction.note[:] = ["; ".join(filter(None, notes)) for notes in pairs]
    return prediction, selection_inputs


def predict_chunks(
    models: Sequence[TrainedModel], chunks: Iterable[MoleculeSet], network_only: bool, total_count: int | None
) -> Iterator[tuple[MoleculeSet, Sequence[Prediction], Sequence[SelectionInputs]]]:
    """Yield each chunk with each model's results. At the end, report the notes and out-of-distribution molecules."""
    molecule_count = 0
    row_counts = Counter[Scope]()
    unfamiliar_counts = Counter[Scope]()
    notes = Counter[str]()
    for chunk in chunks:
        predictions, selection_inputs = zip(
            *(_predict_rows(model, chunk, network_only) for model in models), strict=True
        )
        molecule_count += len(chunk)
        scopes = [model.target.scope for model in models]
        for scope in set(scopes):
            scoped = [each for each, other in zip(predictions, scopes, strict=True) if other == scope]
            is_unfamiliar = np.any([each.unfamiliar & np.isfinite(each.value) for each in scoped], 0)
            unfamiliar_counts[scope] += int(is_unfamiliar.sum())
            row_counts[scope] += len(is_unfamiliar)
        notes += reduce(or_, map(partial(_count_notes, chunk), scopes, predictions))
        emit_event(ProgressEvent("predicting", molecule_count, total_count))
        yield chunk, predictions, selection_inputs
    messages = [f"{count:,} molecule(s): {note}." for note, count in notes.most_common(MAX_REPORTED_NOTES)]
    if len(notes) > MAX_REPORTED_NOTES:
        messages.append(f"{notes.total():,} molecules have a note in all.")
    if any("built by --embed" in note for note in notes):
        messages.append(
            "To accept both kinds of geometry, at a cost in accuracy, train with --set mix_geometries=true."
        )
    for scope, count in sorted((+unfamiliar_counts).items()):
        counts = f"{count:,} of {row_counts[scope]:,}"
        messages.append(f"{counts} {scope}s are unlike the labelled ones, and have wider intervals.")
    for text in messages:
        emit_event(MessageEvent(text))


def _count_notes(molecules: MoleculeSet, scope: Scope, prediction: Prediction) -> Counter[str]:
    """Count the molecules that have each note. An element without labels is ordinary, and is not counted."""
    pairs = set(zip(Rows.select_all(molecules, scope).molecule_indices.tolist(), prediction.note, strict=True))
    pairs |= {(index, note) for index, note in enumerate(molecules.get_notes()) if not molecules.sizes[index]}
    return Counter(note for _, note in sorted(pairs) if note and not note.startswith(UNLABELED_ELEMENT_NOTE))
