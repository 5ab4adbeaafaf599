"""Choosing the molecules whose labels would reduce the error on a pool most, from a posterior covariance."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import torch
from scipy.linalg.blas import sger
from torch import Tensor, nn

from pseudosig_cli.array_types import BoolArray, IndexArray
from pseudosig_cli.backbone.batches import Batch, MoleculeStore
from pseudosig_cli.data.molecules import MoleculeSet
from pseudosig_cli.data.rows import Rows
from pseudosig_cli.events import ProgressEvent, emit_event
from pseudosig_cli.inference.conditions import compute_condition_blocks
from pseudosig_cli.inference.ensemble import run_models
from pseudosig_cli.inference.features import AUXILIARY_BLOCK, SOLVATION_BLOCK
from pseudosig_cli.inference.gaussian_process import BlockKernel, FeatureBlocks, GaussianProcess, Posterior
from pseudosig_cli.inference.predictor import Predictor
from pseudosig_cli.inference.trained_model import TrainedModel
from pseudosig_cli.nn.model import PropertyModel
from pseudosig_cli.nn.readout import sum_over_atoms

# The kernel over gradients has no fitted weights. These are the kernel model's prior, summed over its blocks.
GRADIENT_LINEAR_WEIGHT = 0.06
GRADIENT_DISTANCE_WEIGHT = 0.1
GRADIENT_AMPLITUDE = 2.7
GRADIENT_NOISE = 0.02
MIN_RELATIVE_NOISE = 1e-5  # to a row's variance; exceeds the rounding errors of the float32 updates
MAX_DUPLICATE_VARIANCE = 1e-4  # of the difference between two rows, relative to the noise
SKETCH_WIDTH = 512
BATCH_EDGE_COUNT = 16_000


def select_batch(posteriors: Sequence[Posterior], count: int) -> IndexArray:
    """Return `count` rows, each the one whose label most reduces the expected MAE over all rows, given those before.

    The expected absolute error of a row is proportional to its deviation, so to first order a reduction of its
    variance counts in inverse proportion to that. There is one posterior per target, and relative reductions add.
    """
    covariances = [np.array(each.covariance, order="F") for each in posteriors]
    noises = [each.noise + MIN_RELATIVE_NOISE * each.covariance.diagonal() for each in posteriors]
    selected: list[int] = []
    is_duplicate = np.zeros(len(noises[0]), bool)
    for _ in range(count):
        variances = [each.diagonal().clip(0) + noise for each, noise in zip(covariances, noises, strict=True)]
        scores = np.zeros(len(noises[0]))
        for covariance, variance in zip(covariances, variances, strict=True):
            weights = (variance**-0.5 / np.sqrt(variance).sum()).astype(np.float32)
            scores += np.einsum("ij,ij,i->j", covariance, covariance, weights) / variance
        scores[is_duplicate] = 0  # a second label of one molecule would repeat its noise, not average it out
        scores[selected] = -np.inf
        index = int(scores.argmax())
        for covariance, variance in zip(covariances, variances, strict=True):
            column = covariance[:, index].copy()
            sger(-1 / variance[index], column, column, a=covariance, overwrite_a=True)
        selected.append(index)
        is_duplicate |= np.all([_find_duplicates(each, index) for each in posteriors], 0)
        emit_event(ProgressEvent("selecting", len(selected), count))
    return np.array(selected, np.int64)


def _find_duplicates(posterior: Posterior, index: int) -> BoolArray:
    variance = posterior.covariance.diagonal()
    difference_variance = variance + variance[index] - 2 * posterior.covariance[index]
    return difference_variance < MAX_DUPLICATE_VARIANCE * posterior.noise.min()


def compute_posterior(
    model: TrainedModel, candidates: MoleculeSet, labeled: MoleculeSet, network_only: bool
) -> Posterior:
    """Use the kernel model if its rows are molecules, and else a kernel over the gradients of the student."""
    stack = model.artifacts.stack
    if stack and stack.kernel and not stack.atom_featurizer:
        uses_proxy_labels = stack.uses_proxy_labels and bool(model.get_stack(network_only))
        features = _compute_kernel_blocks(model, stack, candidates, uses_proxy_labels)
        if features.keys() & stack.kernel.process.blocks:  # conformers may differ in none of these blocks
            return stack.kernel.process.compute_posterior(features)
    features, references = (_compute_gradient_blocks(model, molecules) for molecules in (candidates, labeled))
    indices = np.arange(len(labeled))
    blocks = {
        name: replace(block, linear_weight=GRADIENT_LINEAR_WEIGHT, distance_weight=GRADIENT_DISTANCE_WEIGHT)
        for name in features
        if (block := BlockKernel.fit(np.vstack([references[name], features[name]]), indices))
    }
    process = GaussianProcess(blocks, GRADIENT_AMPLITUDE, GRADIENT_NOISE, np.zeros(len(labeled)), np.empty((0, 0)))
    return process.compute_posterior(features)


def _compute_kernel_blocks(
    model: TrainedModel, stack: Predictor, molecules: MoleculeSet, uses_proxy_labels: bool
) -> FeatureBlocks:
    """Return the blocks that need neither the teachers nor an xTB calculation other than GFN2."""
    assert stack.kernel
    indices = np.arange(len(molecules))
    labels = encoder_output = None
    if uses_proxy_labels:
        labels = model.compute_proxy_labels(stack, molecules, indices, gfn2_only=True)
        labels = labels if labels.valid_mask.any() else None
    if encoder := stack.pretrained:
        encoder_output = run_models([encoder], model.build_store(molecules), indices, (), [encoder])[encoder]
    names = stack.kernel.process.blocks.keys() - {AUXILIARY_BLOCK, SOLVATION_BLOCK}
    rows = Rows.select_all(molecules, "molecule")
    return stack.kernel.features.compute_blocks(rows, labels, encoder_output, stack.uses_auxiliary_methods, names)


def _compute_gradient_blocks(model: TrainedModel, molecules: MoleculeSet) -> FeatureBlocks:
    student = model.artifacts.student
    featurizer = student.atom_featurizer
    atom_mask = np.isin(molecules.numbers, featurizer.labeled_elements) if featurizer else None
    sketches = compute_gradient_sketches(student.members[0], model.build_store(molecules), atom_mask)
    conditions = student.kernel.features.conditions if student.kernel else []
    return {"gradients": sketches.numpy()} | compute_condition_blocks(conditions, molecules)


def compute_gradient_sketches(model: PropertyModel, store: MoleculeStore, atom_mask: BoolArray | None = None) -> Tensor:
    """Return [molecules, SKETCH_WIDTH], whose dot products estimate those of the gradients of the predictions.

    For an atom head, a molecule's prediction is the sum over its atoms in `atom_mask` [atoms of `store`].
    """
    device_mask = None if atom_mask is None else torch.from_numpy(atom_mask).to(store.device)
    generator = torch.Generator().manual_seed(0)
    projections = {
        layer: [torch.randn(width, SKETCH_WIDTH, generator=generator).to(store.device) for width in layer.weight.shape]
        for layer in model.modules()
        if isinstance(layer, nn.Linear)
    }
    parts: list[Tensor] = []
    for batch in store.iterate_batches(np.arange(len(store)), BATCH_EDGE_COUNT):
        parts.append(_sketch_batch(model.eval(), batch, projections, device_mask).cpu())
        emit_event(ProgressEvent("comparing", sum(map(len, parts)), len(store)))
    return torch.cat(parts) / SKETCH_WIDTH**0.5


@torch.enable_grad()
def _sketch_batch(
    model: PropertyModel, batch: Batch, projections: dict[nn.Linear, list[Tensor]], atom_mask: Tensor | None
) -> Tensor:
    """Only the head and the layers that act on atoms contribute."""
    calls = []

    def record_call(layer: nn.Linear, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if layer is model.heads[0] or (output.shape[:-1] == batch.graph.numbers.shape and output.requires_grad):
            calls.append((layer, inputs[0].detach(), output))

    with ExitStack() as hooks:
        for layer in projections:
            hooks.enter_context(layer.register_forward_hook(record_call))
        means = model(batch.graph).head_outputs[0][:, 0]
    prediction = means.sum() if atom_mask is None else (means * atom_mask[batch.atom_indices]).sum()
    gradients = torch.autograd.grad(prediction, [output for *_, output in calls], materialize_grads=True)
    # A weight's gradient is a sum of outer products, and projecting each factor projects their product.
    *per_atom, head = (
        (gradient @ projections[layer][0]) * (inputs @ projections[layer][1])
        for (layer, inputs, _), gradient in zip(calls, gradients, strict=True)
    )
    if model.heads[0].scope == "atom":
        head = sum_over_atoms(batch.graph, head)[:-1]
    return head + sum_over_atoms(batch.graph, sum(per_atom[1:], per_atom[0]))[:-1] if per_atom else head
