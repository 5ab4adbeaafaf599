"""The one predictor: the mean of its member networks, combined with a kernel model, with calibrated intervals."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pseudosig_cli.array_types import BoolArray, FloatArray, IndexArray
from pseudosig_cli.backbone.batches import MoleculeStore
from pseudosig_cli.data.molecules import MoleculeSet
from pseudosig_cli.data.rows import count_rows
from pseudosig_cli.inference.atom_features import AtomFeaturizer
from pseudosig_cli.inference.calibration import CalibrationInputs, NeighborCalibrator
from pseudosig_cli.inference.ensemble import InferenceOutput, run_models
from pseudosig_cli.inference.error_model import PredictionInterval
from pseudosig_cli.inference.kernel_model import KernelModel
from pseudosig_cli.inference.ridge_correction import RidgeCorrection
from pseudosig_cli.nn.model import PropertyModel
from pseudosig_cli.proxy.labels import ProxyLabels


@dataclass(frozen=True)
class PredictorInputs:
    """Everything that predictors read about `molecules`. Predictors that share models share one instance."""

    molecules: MoleculeSet
    outputs: Mapping[PropertyModel, InferenceOutput]
    proxy_labels: ProxyLabels | None


@dataclass(frozen=True)
class EnsemblePrediction:
    """On the standardized scale."""

    mean: FloatArray
    interval: PredictionInterval
    ensemble_std: FloatArray | None = None  # over the members, if there are several

    def replace_rows(self, mask: BoolArray, other: "EnsemblePrediction") -> "EnsemblePrediction":
        """Return this prediction with the rows of `other` where `mask` is true."""
        pairs = zip(vars(other.interval).values(), vars(self.interval).values(), strict=True)
        interval = PredictionInterval(*(np.where(mask, new, old) for new, old in pairs))
        return EnsemblePrediction(np.where(mask, other.mean, self.mean), interval, self.ensemble_std)


@dataclass(frozen=True)
class Predictor:
    """The student is a predictor with one member. The stack has a teacher for each fold, or none if they do not help.

    Intervals come from `kernel`, or else from `calibrator`.
    """

    members: list[PropertyModel]
    pretrained: PropertyModel | None = None  # has learned no label, so its features are out of sample
    uses_auxiliary_methods: bool = False
    kernel: KernelModel | None = None
    calibrator: NeighborCalibrator | None = None
    correction: RidgeCorrection | None = None

    @property
    def atom_featurizer(self) -> AtomFeaturizer | None:
        return self.kernel.features.atom_featurizer if self.kernel else None

    @property
    def uses_proxy_labels(self) -> bool:
        return bool(self.correction or (self.kernel and self.kernel.uses_proxy_labels))

    def predict(self, inputs: PredictorInputs) -> EnsemblePrediction:
        molecules = inputs.molecules
        row_count = count_rows(molecules.sizes, "atom" if self.atom_featurizer else "molecule").sum()
        member_means = np.array([inputs.outputs[member].mean for member in self.members] or [np.zeros(row_count)])
        mean = member_means.mean(0)
        encoder_output = inputs.outputs[self.pretrained] if self.pretrained else None
        if self.kernel:
            labels = inputs.proxy_labels if self.uses_proxy_labels else None
            variance = inputs.outputs[self.members[0]].distribution.variance.numpy() if self.members else None
            mean, interval = self.kernel.predict(
                molecules, labels, encoder_output, mean, variance, self.uses_auxiliary_methods
            )
        else:
            assert self.calibrator
            output = encoder_output or inputs.outputs[self.members[0]]
            covariates = output.distribution.variance.log().numpy()
            if self.correction and inputs.proxy_labels:
                channels = encoder_output.channels if encoder_output else None
                arguments = molecules, inputs.proxy_labels, self.uses_auxiliary_methods
                mean, covariates = self.correction.apply(mean, channels, *arguments)
            interval = self.calibrator.predict(CalibrationInputs(molecules, mean, output.features, covariates))
        return EnsemblePrediction(mean, interval, member_means.std(0) if len(self.members) > 1 else None)


def build_predictor_inputs(
    predictors: Sequence[Predictor],
    molecules: MoleculeSet,
    store: MoleculeStore,
    indices: IndexArray,
    proxy_labels: ProxyLabels | None,
) -> PredictorInputs:
    """Run every model of `predictors` once over `molecules[indices]`, which `store` holds."""
    encoders = [predictor.pretrained for predictor in predictors if predictor.pretrained]
    members = [member for predictor in predictors for member in predictor.members]
    feature_models = [member for each in predictors if not each.atom_featurizer for member in each.members[:1]]
    models = [*encoders, *members]
    outputs = run_models(models, store, indices, feature_models, encoders) if models else {}
    return PredictorInputs(molecules.take(indices), outputs, proxy_labels and proxy_labels.take(molecules, indices))


def compute_teacher_weights(weighting: str, std: FloatArray) -> FloatArray:
    """Return pseudo-label weights from a calibrated `std`, which the stack has in place of a distribution."""
    return np.ones(len(std)) if weighting == "uniform" else std**-2.0
