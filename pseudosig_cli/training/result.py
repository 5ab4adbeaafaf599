"""From the trained networks to a model: the student's calibration, the default predictor and the final scores."""

from dataclasses import dataclass, replace

import numpy as np

from pseudosig_cli.array_types import FloatArray
from pseudosig_cli.config.schema import RunConfig
from pseudosig_cli.inference.applicability import ApplicabilityDomain, AtomEnvironmentCounts
from pseudosig_cli.inference.calibration import CalibrationInputs, NeighborCalibrator
from pseudosig_cli.inference.ensemble import run_model
from pseudosig_cli.inference.intervals import VarianceCalibrator
from pseudosig_cli.inference.predictor import EnsemblePrediction, Predictor
from pseudosig_cli.inference.trained_model import ModelArtifacts
from pseudosig_cli.nn.model import PropertyModel, build_model
from pseudosig_cli.selection.selector import Selector
from pseudosig_cli.training import stacking
from pseudosig_cli.training.cross_validation import Teachers
from pseudosig_cli.training.dataset import TrainingDataset
from pseudosig_cli.training.initialization import InitialWeights
from pseudosig_cli.training.stacking import KernelFit, Stack
from pseudosig_cli.training.student import MIN_MODEL_SELECTION_SIZE
from pseudosig_cli.training.trainer import Trainer

MIN_VARIANCE_CALIBRATION_SIZE = 1000  # validation errors; with few labels, evidential variances say little


@dataclass(frozen=True)
class TrainingResult:
    artifacts: ModelArtifacts
    # MAE in the label's unit, by the names in docs/reference.md.
    cross_validation_mae: dict[str, float]
    validation_mae: dict[str, float]
    calibration_count: int  # errors behind the default predictor's intervals
    validation_count: int  # labels that every predictor in `validation_mae` predicts


def build_result(
    trainer: Trainer,
    dataset: TrainingDataset,
    initial: InitialWeights | None,
    teachers: Teachers | None,
    stack: Stack | None,
    structure_kernel: KernelFit | None,
    held_out_maes: dict[str, float],
) -> TrainingResult:
    config = trainer.config
    split = dataset.split
    model = trainer.checkpoint.models["best"]
    valid = None
    if len(dataset.valid_indices):
        valid = run_model(model, dataset.store, dataset.valid_indices, with_features=config.scope == "molecule")
    valid_rows = dataset.valid_rows
    valid_labels = dataset.labels[valid_rows]
    valid_mean = valid.mean[dataset.get_labeled_mask(dataset.valid_indices)] if valid else np.empty(0)
    selection_statistics = {}
    if config.scope == "molecule":
        train = run_model(model, dataset.store, dataset.reference_indices, with_features=True)
        selection_statistics = Selector.fit(
            (train.features, dataset.labels[dataset.reference_indices]),
            validation=(valid.features, valid_labels) if valid else None,
        ).to_arrays()

    held_out: dict[str, EnsemblePrediction] = {"stack": stack.held_out} if stack else {}
    if teachers or config.recipe == "auto" or config.conditions or config.scope == "atom":
        # The student has learned the training labels, so the teachers' out-of-fold errors stand in for its own.
        student, held_out["student"] = _calibrate_student(model, dataset, teachers, valid_mean, structure_kernel)
        if valid and student.kernel and len(valid_labels) >= MIN_VARIANCE_CALIBRATION_SIZE and not config.conditions:
            variance = valid.distribution.variance.numpy()[dataset.get_labeled_mask(dataset.valid_indices)]
            variance_calibrator = VarianceCalibrator.fit(valid_labels - valid_mean, variance)
            student = replace(student, kernel=replace(student.kernel, variance_calibrator=variance_calibrator))
    else:
        assert valid
        log_variance = valid.distribution.variance.log().numpy()
        inputs = CalibrationInputs(
            split.molecules.take(dataset.valid_indices), valid.mean, valid.features, log_variance
        )
        environments = AtomEnvironmentCounts.fit(split.molecules, split.graph_hashes[split.train])
        calibrator = NeighborCalibrator.fit(inputs, valid_labels - valid.mean, environments, train.features)
        student = Predictor([model], calibrator=calibrator)

    errors = {"student": valid_labels - valid_mean, "constant": valid_labels} if valid else {}
    if stack and (is_scored := np.isfinite(stack.validation_errors)).any():
        errors = {name: values[is_scored] for name, values in ({"stack": stack.validation_errors} | errors).items()}
        valid_rows = valid_rows[is_scored]
    validation_maes = {name: dataset.to_mae(values, valid_rows) for name, values in errors.items()}
    can_compare = len(errors.get("stack", ())) >= MIN_MODEL_SELECTION_SIZE
    artifacts = replace(
        _build_artifacts(config, dataset, initial, student, stack.predictor if stack else None),
        selection_statistics=selection_statistics,
        prefers_student=can_compare and validation_maes["student"] < validation_maes["stack"],
        held_out_predictions=held_out if config.cross_validate else {},
    )
    default = held_out.get("student" if artifacts.prefers_student or not stack else "stack")
    calibration_count = int(np.isfinite(default.mean).sum()) if default else len(valid_labels)
    return TrainingResult(artifacts, held_out_maes, validation_maes, calibration_count, len(errors.get("student", ())))


def build_interim_artifacts(
    config: RunConfig,
    initial: InitialWeights | None,
    kernel: KernelFit,
    structure_kernel: KernelFit,
    pretrained: PropertyModel | None,
) -> ModelArtifacts:
    """Return a model in which no network has weight. The student's network only fills the stored layout."""
    stack_kernel, _ = kernel.calibrate(kernel.held_out_mean, 0.0)
    stack = Predictor([], pretrained, kernel.uses_auxiliary_methods, stack_kernel)
    student_kernel, _ = structure_kernel.calibrate(structure_kernel.held_out_mean, 0.0)
    student = Predictor([build_model(config, 0, "point")], kernel=student_kernel)
    return _build_artifacts(config, kernel.dataset, initial, student, stack)


def _build_artifacts(
    config: RunConfig,
    dataset: TrainingDataset,
    initial: InitialWeights | None,
    student: Predictor,
    stack: Predictor | None,
) -> ModelArtifacts:
    split = dataset.split
    domain = ApplicabilityDomain.fit(split.molecules.take(split.train), config.mix_geometries)
    has_offsets = config.scope == "atom" or dataset.scaler.element_offsets.any()  # which need labels
    if initial and config.recipe == "auto" and not has_offsets:
        domain = replace(domain, unlabeled_elements=initial.elements)
    hashes = np.union1d(split.graph_hashes, initial.label_hashes if initial else split.graph_hashes[:0])
    return ModelArtifacts(student, stack, dataset.scaler, domain, {}, hashes, False, {})


def _calibrate_student(
    model: PropertyModel,
    dataset: TrainingDataset,
    teachers: Teachers | None,
    valid_mean: FloatArray,
    structure_kernel: KernelFit | None,
) -> tuple[Predictor, EnsemblePrediction]:
    if teachers:
        mean = teachers.out_of_fold_mean
    else:
        if len(dataset.split.valid):
            dataset = dataset.add_validation_to_kernel()
            structure_kernel = None
        means = np.full(len(dataset.labels), np.nan)
        means[dataset.valid_rows] = valid_mean
        mean = means[dataset.kernel_rows]
    kernel, held_out = (structure_kernel or stacking.fit_structure_kernel(dataset)).calibrate(mean, 1.0)
    return Predictor([model], kernel=kernel), held_out
