"""The kernel model: a Gaussian process over molecule, xTB and network features, stacked with the networks."""

from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from pseudosig_cli.array_types import FloatArray
from pseudosig_cli.data.graph_hash import compute_graph_hashes
from pseudosig_cli.data.molecules import MoleculeSet
from pseudosig_cli.data.rows import Rows
from pseudosig_cli.inference.atom_features import ATOM_BLOCKS, AtomFeaturizer
from pseudosig_cli.inference.conditions import BLOCK_PREFIX, Condition, compute_condition_blocks
from pseudosig_cli.inference.ensemble import InferenceOutput
from pseudosig_cli.inference.error_model import PredictionInterval
from pseudosig_cli.inference.features import BLOCKS, Featurizer
from pseudosig_cli.inference.gaussian_process import FeatureBlocks, GaussianProcess
from pseudosig_cli.inference.intervals import IntervalCalibrator, VarianceCalibrator, build_covariates
from pseudosig_cli.nn.proxy_scaler import ProxyScaler
from pseudosig_cli.nn.readout import POOLED_FEATURE_NAMES
from pseudosig_cli.proxy.labels import MOLECULE_COLUMNS, PRIMARY_METHOD, ProxyLabels

ENERGY_COLUMN = MOLECULE_COLUMNS.index((PRIMARY_METHOD, "energy"))
NETWORK_BLOCK = "networks"  # the teachers' prediction: out of fold in training, their mean afterwards
RESIDUAL_BLOCK = "proxy_encoder_residuals"  # proxy labels minus the encoder's prediction of them


@dataclass(frozen=True)
class FeaturePipeline:
    """Computes every block but NETWORK_BLOCK."""

    featurizer: Featurizer
    proxy_scaler: ProxyScaler | None  # the encoder's; None if it has not learned this run's proxy labels
    pretraining_hashes: NDArray[np.uint32]  # as in EncoderArtifact
    conditions: list[Condition] = field(default_factory=list)
    atom_featurizer: AtomFeaturizer | None = None  # for an atom target

    def compute_blocks(
        self,
        rows: Rows,
        labels: ProxyLabels | None,
        encoder_output: InferenceOutput | None,
        uses_auxiliary_methods: bool,
        names: Collection[str] = (*BLOCKS, *ATOM_BLOCKS),
    ) -> dict[str, NDArray[np.floating]]:
        """`labels` and `encoder_output` cover all of `rows.molecules`. Molecule `rows` are all of them too."""
        molecules = rows.molecules
        if any(condition.kind == "solvent" for condition in self.conditions):
            self.featurizer.check_rdkit_version()
        blocks: dict[str, NDArray[np.floating]] = {
            name: values[rows.molecule_indices]
            for name, values in compute_condition_blocks(self.conditions, molecules).items()
        }
        if self.atom_featurizer:
            if encoder_output:
                blocks["encoder_atom"] = encoder_output.head_inputs[rows.indices]
            return blocks | self.atom_featurizer.compute_blocks(rows, labels, names)
        if encoder_output:
            blocks |= _split_pooled_features("encoder", encoder_output.pooled_features)
            blocks |= _split_pooled_features("encoder_layers", encoder_output.pooled_layer_features)
            blocks["encoder_channels"] = encoder_output.channels
        if encoder_output and labels and self.proxy_scaler:
            if uses_auxiliary_methods:  # most of the pool has none
                labels = self.proxy_scaler.impute_auxiliary_methods(molecules, labels, encoder_output.channels)
            residuals = self.proxy_scaler.compute_residuals(molecules, labels, encoder_output.channels)
            columns = self.proxy_scaler.get_columns(uses_auxiliary_methods)
            blocks[RESIDUAL_BLOCK] = residuals[:, [column for column in columns if column != ENERGY_COLUMN]]
            if ENERGY_COLUMN in columns:
                blocks["xtb_energy_encoder_residual"] = residuals[:, [ENERGY_COLUMN]]
        return blocks | self.featurizer.compute_blocks(molecules, labels, names)

    def compute_covariates(
        self, process: GaussianProcess, molecules: MoleculeSet, blocks: FeatureBlocks, mean: FloatArray
    ) -> FloatArray:
        """Return the columns from which the calibrator predicts the error of `mean`."""
        columns = [build_covariates(process, blocks, mean)]
        if RESIDUAL_BLOCK in process.blocks:
            # The encoder's residuals are smaller on the molecules that it has seen.
            is_seen = np.isin(compute_graph_hashes(molecules).astype(np.uint32), self.pretraining_hashes)
            columns += [np.log(np.abs(blocks[RESIDUAL_BLOCK][:, :2]) + 0.01), is_seen[:, None].astype(float)]
        return np.hstack(columns)


def _split_pooled_features(prefix: str, features: FloatArray) -> dict[str, FloatArray]:
    parts = np.split(features, len(POOLED_FEATURE_NAMES), axis=1)
    return {f"{prefix}_{name}": values for name, values in zip(POOLED_FEATURE_NAMES, parts, strict=True)}


@dataclass(frozen=True)
class KernelModel:
    features: FeaturePipeline
    process: GaussianProcess
    network_weight: float  # the networks' part of the mean; at 1, the process supplies only the variance
    calibrator: IntervalCalibrator
    variance_calibrator: VarianceCalibrator | None = None  # for one network with many held-out errors of its own

    @property
    def uses_proxy_labels(self) -> bool:
        return any(name.startswith(("xtb", "proxy")) for name in self.process.blocks)

    def predict(
        self,
        molecules: MoleculeSet,
        labels: ProxyLabels | None,
        encoder_output: InferenceOutput | None,
        network_mean: FloatArray,
        network_variance: FloatArray | None,
        uses_auxiliary_methods: bool,
    ) -> tuple[FloatArray, PredictionInterval]:
        """Return a value for each row of `molecules`; NaN for atoms of elements that had no label."""
        featurizer = self.features.atom_featurizer
        rows = featurizer.select_rows(molecules) if featurizer else Rows.select_all(molecules, "molecule")
        if not len(rows):
            mean = rows.scatter(np.empty(0))
            return mean, PredictionInterval(mean, mean, np.isnan(mean))
        network_mean = network_mean[rows.indices]
        blocks = self.features.compute_blocks(rows, labels, encoder_output, uses_auxiliary_methods, self.process.blocks)
        blocks[NETWORK_BLOCK] = network_mean[:, None]
        kernel_mean, variance = self.process.predict(blocks)
        unconditional_mean = kernel_mean
        if self.features.conditions and self.network_weight:  # networks see no condition, so its effect is added
            missing = {name: values * np.nan for name, values in blocks.items() if name.startswith(BLOCK_PREFIX)}
            unconditional_mean = self.process.predict(blocks | missing)[0]
        mean = kernel_mean + self.network_weight * (network_mean - unconditional_mean)
        covariates = self.features.compute_covariates(self.process, molecules, blocks, mean)
        sizes = molecules.heavy_atom_counts[rows.molecule_indices]
        interval = self.calibrator.predict(variance, sizes, covariates)
        if self.variance_calibrator and network_variance is not None:
            novelty = self.calibrator.compute_novelty(variance, sizes)
            interval = self.variance_calibrator.predict(network_variance[rows.indices], interval, novelty)
        return rows.scatter(mean), PredictionInterval(*map(rows.scatter, vars(interval).values()))
