"""Fitting the kernel model, stacking it with the teachers, and calibrating predictors on held-out errors."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from pseudosig_cli.array_types import FloatArray
from pseudosig_cli.config.schedule import MAX_NESTED_SIZE, MAX_OMISSION_SIZE
from pseudosig_cli.config.schema import RunConfig
from pseudosig_cli.data import splits
from pseudosig_cli.data.graph_hash import compute_atom_graph_hashes
from pseudosig_cli.events import MessageEvent, emit_event
from pseudosig_cli.inference.atom_features import AtomFeaturizer
from pseudosig_cli.inference.baselines import compute_baseline_errors
from pseudosig_cli.inference.ensemble import run_models
from pseudosig_cli.inference.features import AUXILIARY_BLOCK, SOLVATION_BLOCK, Featurizer, select_target_blocks
from pseudosig_cli.inference.gaussian_process import (
    FeatureBlocks,
    ProcessFit,
    fit_exact_gaussian_process,
    fit_gaussian_process,
    predict_nested,
    split_by_group,
)
from pseudosig_cli.inference.intervals import IntervalCalibrator
from pseudosig_cli.inference.kernel_model import NETWORK_BLOCK, FeaturePipeline, KernelModel
from pseudosig_cli.inference.predictor import EnsemblePrediction, Predictor
from pseudosig_cli.nn.model import PropertyModel
from pseudosig_cli.proxy.labels import ProxyLabels
from pseudosig_cli.training.cross_validation import Teachers
from pseudosig_cli.training.dataset import TrainingDataset

# Of molecules and of atoms. They need neither xTB nor a network.
STRUCTURE_BLOCKS = ("charge_and_spin", "graph", "graph_groups", "element", "types_1", "types_2", "rings", "partner")
NETWORK_WEIGHTS = np.linspace(0, 1, 11)
BASELINE_FOLD_COUNT = 5
MAX_OMISSION_LOSS = 0.01  # relative, in held-out MAE; without both optional calculations, xTB is five times as fast
MIN_BLEND_ERROR_COUNT = 50  # fewer errors cannot both choose a blend and calibrate it


@dataclass(frozen=True)
class Stack:
    """The teacher of the episodes."""

    predictor: Predictor
    pool_predictor: Predictor  # reads only the blocks that the pool has
    held_out: EnsemblePrediction  # at `TrainingDataset.kernel_rows`
    validation_errors: FloatArray  # at `TrainingDataset.valid_rows`, also held out; NaN without proxy labels


@dataclass(frozen=True)
class KernelFit:
    """A Gaussian process on `dataset.kernel_rows`, with its leave-one-graph-out predictions."""

    dataset: TrainingDataset
    pipeline: FeaturePipeline
    blocks: FeatureBlocks
    process: ProcessFit
    held_out_mean: FloatArray
    held_out_variance: FloatArray
    optimism: FloatArray | float = 0.0  # the process's own held-out mean, minus `held_out_mean`

    @property
    def uses_auxiliary_methods(self) -> bool:
        return AUXILIARY_BLOCK in self.blocks

    @property
    def mae(self) -> float:
        return self.dataset.compute_held_out_mae(self.held_out_mean)

    @classmethod
    def fit(
        cls, dataset: TrainingDataset, pipeline: FeaturePipeline, blocks: FeatureBlocks, is_exact: bool = False
    ) -> Self:
        fit_process = fit_exact_gaussian_process if is_exact else fit_gaussian_process
        process = fit_process(blocks, dataset.labels[dataset.kernel_rows])
        return cls(dataset, pipeline, blocks, process, *process.predict_held_out(split_by_group(dataset.kernel_groups)))

    def remove_optimism(self) -> Self:
        """With few labels, predict each again under kernel weights that were fitted without it."""
        groups = split_by_group(self.dataset.kernel_groups)
        if len(self.held_out_mean) > MAX_NESTED_SIZE or len(groups) < 2:
            return self
        mean = predict_nested(self.blocks, self.process.targets, groups)
        return replace(self, held_out_mean=mean, optimism=self.held_out_mean - mean)

    def add_networks(self, out_of_fold_mean: FloatArray) -> "KernelFit":
        blocks = {**self.blocks, NETWORK_BLOCK: out_of_fold_mean[:, None]}
        return self.fit(self.dataset, self.pipeline, blocks).remove_optimism()

    def blend_mean(self, network_mean: FloatArray, network_weight: float) -> FloatArray:
        unconditional_mean = self.held_out_mean
        if self.pipeline.conditions:  # as in KernelModel.predict, but from held-out values
            rows = self.dataset.kernel_subset
            hashes = self.dataset.kernel_groups
            if rows.scope == "atom":
                hashes = hashes + compute_atom_graph_hashes(rows.molecules)[rows.indices]
            groups = np.unique(hashes, return_inverse=True)[1]
            unconditional_mean = (np.bincount(groups, self.held_out_mean) / np.bincount(groups))[groups]
        return self.held_out_mean + (network_weight and network_weight * (network_mean - unconditional_mean))

    def calibrate(self, network_mean: FloatArray, network_weight: float) -> tuple[KernelModel, EnsemblePrediction]:
        """Return the model and its held-out predictions. `network_mean` is held out too, and NaN where unknown."""
        dataset = self.dataset
        rows = dataset.kernel_subset
        molecules = rows.molecules
        mean = self.blend_mean(network_mean, network_weight)
        optimistic_mean = mean + (1 - network_weight) * self.optimism  # the calibrator has its own correction
        errors = dataset.compute_held_out_errors(optimistic_mean)
        covariates = self.pipeline.compute_covariates(self.process.model, molecules, self.blocks, optimistic_mean)
        sizes = molecules.heavy_atom_counts[rows.molecule_indices]
        graph_block = self.pipeline.featurizer.compute_blocks(molecules, None, ["graph"])["graph"]
        graphs = {"graph": graph_block[rows.molecule_indices]}  # shifted folds are clusters of whole molecules
        calibrator = IntervalCalibrator.fit(self.process, graphs, sizes, dataset.kernel_groups, errors, covariates)
        interval = calibrator.predict(self.held_out_variance, sizes, covariates)
        model = KernelModel(self.pipeline, self.process.model, network_weight, calibrator)
        return model, EnsemblePrediction(self.process.targets - dataset.compute_held_out_errors(mean), interval)


def fit_kernel(dataset: TrainingDataset, pretrained: PropertyModel | None, uses_auxiliary_methods: bool) -> KernelFit:
    """Fit the kernel model on the blocks that the molecules, their proxy labels and `pretrained` give.

    A block that needs an xTB calculation of its own is kept only if it lowers the held-out error.
    """
    has_optional_blocks = dataset.split.target.scope == "molecule"
    sample = dataset.limit_kernel_size(MAX_OMISSION_SIZE) if has_optional_blocks else dataset
    fit_without = _prepare_kernel_fit(sample, pretrained)
    omitted = set() if uses_auxiliary_methods else {AUXILIARY_BLOCK}
    fit = fit_without(omitted)
    max_mae = (1 + MAX_OMISSION_LOSS) * fit.mae
    for name in (AUXILIARY_BLOCK, SOLVATION_BLOCK):
        if name in fit.process.model.blocks and (candidate := fit_without(omitted | {name})).mae <= max_mae:
            omitted.add(name)
            fit = candidate
    return (fit if sample is dataset else _prepare_kernel_fit(dataset, pretrained)(omitted)).remove_optimism()


def _prepare_kernel_fit(dataset: TrainingDataset, pretrained: PropertyModel | None) -> Callable[[set[str]], KernelFit]:
    """Run `pretrained` once, and return a function that fits the kernel model without the named blocks."""
    indices = dataset.kernel_indices
    labels = dataset.proxy.labels and dataset.proxy.labels.take(dataset.split.molecules, indices)
    if len(dataset.memorized_indices):  # the encoder's features of these are unlike those of new molecules
        pretrained = None
    scaler = dataset.proxy_scaler if pretrained else None
    pipeline = replace(
        _fit_pipeline(dataset, labels), proxy_scaler=scaler, pretraining_hashes=dataset.pretraining_hashes
    )
    output = run_models([pretrained], dataset.store, indices, (), [pretrained])[pretrained] if pretrained else None

    def fit_without(omitted: set[str]) -> KernelFit:
        blocks = pipeline.compute_blocks(dataset.kernel_subset, labels, output, AUXILIARY_BLOCK not in omitted)
        blocks = {name: values for name, values in blocks.items() if name not in omitted}
        target_blocks = select_target_blocks(blocks, dataset.scaler.is_extensive)
        return KernelFit.fit(dataset, pipeline, target_blocks, is_exact=bool(pipeline.atom_featurizer))

    return fit_without


def fit_structure_kernel(dataset: TrainingDataset) -> KernelFit:
    """Fit the process whose variance tells a network how far a row is from the labeled ones."""
    pipeline = _fit_pipeline(dataset, None)
    blocks = pipeline.compute_blocks(dataset.kernel_subset, None, None, False, STRUCTURE_BLOCKS)
    return KernelFit.fit(dataset, pipeline, blocks)


def _fit_pipeline(dataset: TrainingDataset, labels: ProxyLabels | None) -> FeaturePipeline:
    split = dataset.split
    atom_featurizer = None
    if (scales := dataset.scaler.element_scales) is not None:
        elements = np.unique(split.molecules.numbers[dataset.get_rows(split.train)])
        atom_featurizer = AtomFeaturizer(elements, elements[np.isfinite(scales[elements])])
    featurizer = Featurizer.fit(dataset.kernel_subset.molecules, labels)
    return FeaturePipeline(featurizer, None, np.empty(0, np.uint32), split.conditions, atom_featurizer)


def select_stack(kernel: KernelFit, out_of_fold_mean: FloatArray) -> tuple[KernelFit, float]:
    """Return the process and the network weight with the lowest held-out MAE. Each part alone is a candidate.

    If `out_of_fold_mean` has NaN, a blend is calibrated on fewer errors, so it must win by two standard errors.
    """
    is_known = np.isfinite(out_of_fold_mean)
    if not is_known.all() and is_known.sum() < MIN_BLEND_ERROR_COUNT:
        return kernel, 0.0
    can_refit = is_known.all() and not kernel.pipeline.atom_featurizer  # an exact fit is too slow to repeat
    fits = [kernel, kernel.add_networks(out_of_fold_mean)] if can_refit else [kernel]
    candidates = [(fit, float(weight)) for fit in fits for weight in NETWORK_WEIGHTS]
    means = (fit.blend_mean(out_of_fold_mean, weight) for fit, weight in candidates)
    errors = np.abs([kernel.dataset.compute_held_out_errors(mean)[is_known] for mean in means])
    best_index = int(errors.mean(1).argmin())
    gains = errors[0] - errors[best_index]
    is_significant = is_known.all() or gains.mean() > 2 * gains.std() / np.sqrt(len(gains))
    return candidates[best_index if is_significant else 0]


def report_kernel(kernel: KernelFit) -> None:
    mae = kernel.mae
    text = f"The kernel model alone has a cross-validated MAE of {kernel.dataset.split.target.format_error(mae)}."
    emit_event(MessageEvent(f"{text} From here on, the run can predict with it."))


def score_kernel(kernel: KernelFit) -> dict[str, float]:
    """Return the cross-validated MAE of `kernel` and of the baselines."""
    dataset = kernel.dataset
    rows = np.arange(len(dataset.kernel_rows))
    folds = splits.split_folds(rows, dataset.kernel_groups, BASELINE_FOLD_COUNT, 0)
    maes = compute_baseline_errors(kernel.blocks, kernel.process.targets, folds, dataset.scales[dataset.kernel_rows])
    return maes | {"kernel": kernel.mae}


def build_stack(
    config: RunConfig,
    dataset: TrainingDataset,
    kernel: KernelFit | None,
    teachers: Teachers | None,
    pretrained: PropertyModel | None,
) -> Stack:
    network_mean = teachers.out_of_fold_mean if teachers else np.zeros(len(dataset.kernel_rows))
    if kernel and teachers:
        fit, network_weight = select_stack(kernel, network_mean)
    else:
        fit, network_weight = (kernel, 0.0) if kernel else (fit_structure_kernel(dataset), 1.0)
    model, held_out = fit.calibrate(network_mean, network_weight)
    members = teachers.members if teachers and (network_weight or fit is not kernel) else []
    predictor = Predictor(members, pretrained, fit.uses_auxiliary_methods, model)
    pool_predictor = predictor
    if config.episodes and (missing_blocks := _find_blocks_missing_in_pool(dataset) & fit.process.model.blocks.keys()):
        blocks = {name: values for name, values in fit.blocks.items() if name not in missing_blocks}
        pool_model, _ = KernelFit.fit(dataset, fit.pipeline, blocks).calibrate(network_mean, network_weight)
        pool_predictor = replace(predictor, kernel=pool_model)
    means = np.full(len(dataset.labels), np.nan)
    means[dataset.kernel_rows] = held_out.mean
    if len(unseen := np.setdiff1d(dataset.valid_indices, dataset.kernel_indices)):
        means[dataset.get_rows(unseen)] = dataset.predict(predictor, unseen).mean
    if predictor.uses_proxy_labels and dataset.proxy.labels:  # the stack never predicts a molecule without them
        means[~dataset.proxy.labels.valid_mask[dataset.all_rows.molecule_indices]] = np.nan
    validation_errors = (dataset.labels - means)[dataset.valid_rows]
    return Stack(predictor, pool_predictor, held_out, validation_errors)


def _find_blocks_missing_in_pool(dataset: TrainingDataset) -> set[str]:
    """The costlier calculations cover little of the pool, and a missing block biases the process toward the mean."""
    labels = dataset.proxy.labels
    if not labels or not len(indices := dataset.split.pool[labels.valid_mask[dataset.split.pool]]):
        return set()
    has_solvation = labels.solvation_energy is not None and np.isfinite(labels.solvation_energy[indices]).any()
    return {AUXILIARY_BLOCK} if has_solvation else {AUXILIARY_BLOCK, SOLVATION_BLOCK}
