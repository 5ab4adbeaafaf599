"""Choosing among molecules: the pseudo-labels to trust (--select), or the labels to compute next (--suggest)."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import cast

import numpy as np

from pseudosig_cli import runtime
from pseudosig_cli.config.choices import Criterion
from pseudosig_cli.data import cache
from pseudosig_cli.data.graph_hash import compute_graph_hashes
from pseudosig_cli.data.io import export, sources
from pseudosig_cli.data.molecules import MoleculeSet
from pseudosig_cli.errors import PseudosigError
from pseudosig_cli.events import MessageEvent, emit_event
from pseudosig_cli.inference.acquisition import compute_posterior, select_batch
from pseudosig_cli.inference.applicability import format_rejections
from pseudosig_cli.inference.trained_model import Prediction, SelectionInputs, TrainedModel
from pseudosig_cli.selection.selector import Selector
from pseudosig_cli.storage.run_directory import STRUCTURES_FILE, RunDirectory
from pseudosig_cli.workflows.predict import (
    build_output_chunk,
    predict_chunks,
    predict_molecules,
    split_chunks,
    write_rows,
)
from pseudosig_cli.workflows.prediction_request import PredictionRequest, create_selection_error

# For --suggest. Time and memory are quadratic in the candidate count, so a large batch comes from independent groups.
MAX_GROUP_SIZE = 4000
MAX_GROUP_SELECTION_COUNT = 1000


def select_pseudo_labels(
    models: Sequence[TrainedModel], run: RunDirectory, source: str | Path, request: PredictionRequest
) -> int:
    if len(models) > 1:
        path = run.get_target_runs()[0].path
        raise PseudosigError(f"--select ranks the pseudo-labels of one target. Give its run, such as {path}.")
    [model] = models
    if model.target.scope == "atom":
        raise create_selection_error(model.target.name)
    count = request.top or 0
    molecules = _load_candidates(models, source, count)
    results = list(predict_chunks(models, split_chunks(molecules), request.network_only, len(molecules)))
    prediction = Prediction.concatenate([predictions[0] for _, predictions, _ in results])
    inputs = SelectionInputs.concatenate([chunk_inputs[0] for _, _, chunk_inputs in results])
    indices = np.flatnonzero(np.isfinite(prediction.value))
    result = Selector.from_arrays(model.artifacts.selection_statistics).select_candidates(
        cast(Criterion, request.select),
        count,
        inputs.features[indices],
        model.artifacts.scaler.standardize(molecules.composition, prediction.value)[indices],
        ensemble_std=None if inputs.ensemble_std is None else inputs.ensemble_std[indices],
        seed=model.config.seed,
    )
    selected = indices[result.indices]
    chunk = build_output_chunk(models, molecules.take(selected), [prediction.take(selected)], request)
    columns = {**chunk.columns, "score": result.scores, "tier": result.tiers, "unguaranteed": result.is_fallback}
    return _write_ranked(models, replace(chunk, columns=columns), request)


def suggest_molecules(
    models: Sequence[TrainedModel], run: RunDirectory, source: str | Path, request: PredictionRequest
) -> int:
    """Molecules whose bond graph already has a label are skipped, unless too few others remain."""
    count = request.suggest or 0
    molecules = _load_candidates(models, source, count)
    labeled_hashes = reduce(np.intersect1d, (model.artifacts.training_hashes for model in models))
    new_indices = np.flatnonzero(~np.isin(compute_graph_hashes(molecules), labeled_hashes))
    indices = np.random.default_rng(0).permutation(new_indices if len(new_indices) >= count else len(molecules))
    labeled = [cache.read(target_run / STRUCTURES_FILE) for target_run in run.get_target_runs()]
    ranks = np.arange(min(count, len(indices)))
    group_count = math.ceil(len(ranks) / MAX_GROUP_SELECTION_COUNT)
    selected_indices = np.empty_like(ranks)
    for offset in range(group_count):
        group = indices[offset::group_count][:MAX_GROUP_SIZE]
        candidates = molecules.take(group)
        posteriors = [
            compute_posterior(model, candidates, structures, request.network_only)
            for model, structures in zip(models, labeled, strict=True)
        ]
        group_ranks = ranks[offset::group_count]
        selected_indices[group_ranks] = group[select_batch(posteriors, len(group_ranks))]
    selected = molecules.take(selected_indices)
    if not request.is_structures_only:
        predictions = predict_molecules(models, selected, request.network_only)
        return _write_ranked(models, build_output_chunk(models, selected, predictions, request), request)
    if runtime.is_rank_zero():
        export.write_xyz(request.output, selected, request.overwrite)
    emit_event(MessageEvent(f"Wrote {len(selected):,} molecule(s) to {request.output}."))
    return len(selected)


def _load_candidates(models: Sequence[TrainedModel], source: str | Path, requested_count: int) -> MoleculeSet:
    """Return the molecules that some model can predict."""
    molecules = sources.load_molecules(
        source, models[0].input_names, keep_failures=True, protocol=models[0].embedding_protocol
    )
    reasons = molecules.get_notes().copy()  # for the rows that failed
    if len(valid := molecules.drop_empty()):
        target_reasons = np.array([model.get_rejection_reasons(valid) for model in models])
        reasons[molecules.sizes > 0] = np.where((target_reasons == "").any(0), "", target_reasons[0])
    indices = np.flatnonzero(reasons == "")
    if not len(indices):
        raise PseudosigError(f"No molecule of {source} can be predicted: {reasons[0]}.")
    if skipped_count := len(molecules) - len(indices):
        emit_event(MessageEvent(f"Skipped {skipped_count:,} molecule(s): {format_rejections(reasons, molecules.ids)}."))
    if len(indices) < requested_count:
        emit_event(MessageEvent(f"Asked for {requested_count:,}, but {source} has only {len(indices):,} candidate(s)."))
    return molecules.take(indices)


def _write_ranked(models: Sequence[TrainedModel], chunk: export.OutputChunk, request: PredictionRequest) -> int:
    columns = {**chunk.columns, "rank": np.arange(1, len(chunk.molecules) + 1)}
    return write_rows(models, [replace(chunk, columns=columns)], request)
