"""Calibrated intervals from a prediction's covariates and its neighbors among the held-out molecules."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pseudosig_cli.array_types import FloatArray
from pseudosig_cli.data.graph_hash import compute_graph_hashes
from pseudosig_cli.data.molecules import MoleculeSet
from pseudosig_cli.inference.applicability import AtomEnvironmentCounts
from pseudosig_cli.inference.error_model import ErrorModel, PredictionInterval
from pseudosig_cli.inference.nearest_neighbors import (
    NEIGHBOR_COUNT,
    GroupIds,
    NearestNeighborIndex,
    compute_local_means,
)

# Every prediction is compared with each stored molecule.
MAX_LABELED_COUNT = 2048
MAX_HELD_OUT_COUNT = 1024
# One unseen atom environment raises the error about as much as several do.
MAX_UNSEEN_ENVIRONMENT_RATIO = 3.0


@dataclass(frozen=True)
class CalibrationInputs:
    """What is known about predictions without their labels."""

    molecules: MoleculeSet
    mean: FloatArray  # [molecules], standardized
    features: FloatArray  # [molecules, width]
    covariates: FloatArray  # [molecules, columns] that may correlate with the log of the error


@dataclass(frozen=True)
class CalibrationReferenceSet:
    labeled: NearestNeighborIndex
    environments: AtomEnvironmentCounts
    held_out_points: FloatArray  # [molecules, components]
    held_out_values: FloatArray  # [molecules, 2]: the absolute error and the label

    def compute_covariates(
        self, inputs: CalibrationInputs, held_out_groups: GroupIds = None
    ) -> tuple[FloatArray, FloatArray]:
        """Return the error model's covariates and novelty measures."""
        hydrogen_counts = inputs.molecules.composition[:, 1]
        heavy_atom_counts = inputs.molecules.heavy_atom_counts
        hydrogen_ratios = np.log(hydrogen_counts / heavy_atom_counts + 0.2)
        points = self.labeled.project_features(inputs.features)
        novelty = np.column_stack([self.labeled.compute_distances(points), heavy_atom_counts])
        local_means = compute_local_means(points, self.held_out_points, self.held_out_values, held_out_groups)
        local_errors, local_labels = local_means.transpose(2, 0, 1)
        disagreement = np.abs(local_labels[:, 0] - inputs.mean) + 0.05
        logarithms = np.log(np.column_stack([novelty, local_errors + 1e-9, disagreement]))
        # Not a covariate: too few held-out molecules have an unseen environment to fit its effect.
        unseen_counts = self.environments.count_unseen(inputs.molecules)
        covariates = np.column_stack([inputs.covariates, inputs.mean, hydrogen_ratios, logarithms])
        return covariates, np.column_stack([novelty, 1 + unseen_counts])


@dataclass(frozen=True)
class NeighborCalibrator:
    reference: CalibrationReferenceSet
    error_model: ErrorModel

    @classmethod
    def fit(
        cls,
        inputs: CalibrationInputs,
        errors: FloatArray,
        environments: AtomEnvironmentCounts,
        training_features: FloatArray,
    ) -> Self:
        """Fit to held-out `errors`."""
        labeled = NearestNeighborIndex.fit(training_features[:MAX_LABELED_COUNT])
        points = labeled.project_features(inputs.features)
        values = np.column_stack([np.abs(errors), inputs.mean + errors])
        reference = CalibrationReferenceSet(
            labeled, environments, points[:MAX_HELD_OUT_COUNT], values[:MAX_HELD_OUT_COUNT]
        )
        # Conformers share their errors, so they must not be each other's neighbors.
        groups = compute_graph_hashes(inputs.molecules)
        if len(np.unique(groups[:MAX_HELD_OUT_COUNT])) <= NEIGHBOR_COUNT:
            groups = np.arange(len(groups), dtype=np.uint64)
        covariates, novelty = reference.compute_covariates(inputs, groups)
        return cls(
            reference,
            ErrorModel.fit(covariates, novelty, errors, np.array([np.inf, np.inf, MAX_UNSEEN_ENVIRONMENT_RATIO])),
        )

    def predict(self, inputs: CalibrationInputs) -> PredictionInterval:
        return self.error_model.predict(*self.reference.compute_covariates(inputs))
