"""Proxy labels as an encoder predicts them: the readout channel and the scale of each column."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from pseudosig_cli.array_types import FloatArray, IndexArray
from pseudosig_cli.data.molecules import MoleculeSet
from pseudosig_cli.data.targets import LabelScaler, is_extensive
from pseudosig_cli.nn.readout import DIPOLE_CHANNEL, FIRST_SUM_CHANNEL
from pseudosig_cli.proxy.labels import MOLECULE_COLUMNS, POPULATION_COLUMNS, PRIMARY_METHOD, ProxyLabels

XTB_CHANNELS = [*range(8), DIPOLE_CHANNEL, FIRST_SUM_CHANNEL]  # in the order of MOLECULE_COLUMNS
POPULATION_COUNT = len(POPULATION_COLUMNS)  # the leading atom columns supervise attention weights, and are not scaled

MAX_MOLECULE_SAMPLE_SIZE = 20_000
MAX_ATOM_SAMPLE_SIZE = 10_000  # molecules
MIN_ATOM_SCALE = 0.01


@dataclass(frozen=True)
class ProxyScaler:
    channels: IndexArray  # [molecule columns]
    molecule_scalers: list[LabelScaler]
    atom_shifts: FloatArray  # [atom columns after the populations]
    atom_scales: FloatArray

    @classmethod
    def fit(
        cls, molecules: MoleculeSet, labels: ProxyLabels, indices: IndexArray, channels: list[int] = XTB_CHANNELS
    ) -> Self:
        composition = molecules.composition[indices[:MAX_MOLECULE_SAMPLE_SIZE]]
        values = labels.molecules[indices[:MAX_MOLECULE_SAMPLE_SIZE]]
        if values.shape[1] == 1:  # a label of the user's
            channels = [FIRST_SUM_CHANNEL if is_extensive(composition, values[:, 0]) else 0]
        scalers = []
        for column, channel in zip(values.T, channels, strict=True):
            mask = np.isfinite(column) if np.isfinite(column).any() else slice(None)
            scalers.append(
                LabelScaler.fit(composition[mask], np.nan_to_num(column[mask]), channel == FIRST_SUM_CHANNEL)
            )
        atom_indices = molecules.get_atom_indices(indices[:MAX_ATOM_SAMPLE_SIZE])
        atom_values = np.ma.masked_invalid(labels.atoms[atom_indices, POPULATION_COUNT:].astype(float))
        atom_scales = atom_values.std(0).filled(1).clip(MIN_ATOM_SCALE)
        return cls(np.array(channels), scalers, atom_values.mean(0).filled(0), atom_scales)

    def drop_extra_columns(self) -> Self:
        """Return the scaler of the columns of ProxyLabels. `pretrain` appends others."""
        count = len(MOLECULE_COLUMNS)
        return replace(self, channels=self.channels[:count], molecule_scalers=self.molecule_scalers[:count])

    def get_columns(self, with_auxiliary_methods: bool) -> list[int]:
        """Return the primary method's column indices, and then optionally the others."""
        is_primary = np.array([method == PRIMARY_METHOD for method, _ in MOLECULE_COLUMNS[: len(self.channels)]])
        return [*np.flatnonzero(is_primary), *np.flatnonzero(~is_primary & with_auxiliary_methods)]

    def compute_residuals(self, molecules: MoleculeSet, labels: ProxyLabels, channels: FloatArray) -> FloatArray:
        """Return the standardized `labels` minus an encoder's prediction of them in `channels`."""
        return self.standardize(molecules, labels) - channels[:, self.channels]

    def impute_auxiliary_methods(
        self, molecules: MoleculeSet, labels: ProxyLabels, channels: FloatArray
    ) -> ProxyLabels:
        """Fill each missing auxiliary level with the encoder's prediction plus its residual on the primary method."""
        residuals = self.compute_residuals(molecules, labels, channels)
        values = labels.molecules.copy()
        for column, (method, name) in enumerate(MOLECULE_COLUMNS):
            if method != PRIMARY_METHOD:
                estimate = (
                    channels[:, self.channels[column]] + residuals[:, MOLECULE_COLUMNS.index((PRIMARY_METHOD, name))]
                )
                estimate = self.molecule_scalers[column].destandardize(molecules.composition, estimate)
                values[:, column] = np.where(np.isfinite(values[:, column]), values[:, column], estimate)
        return replace(labels, molecules=values)

    def standardize(self, molecules: MoleculeSet, labels: ProxyLabels) -> FloatArray:
        """Return the molecule columns of `labels` on the scale of their channels."""
        pairs = zip(self.molecule_scalers, labels.molecules.T, strict=True)
        return np.column_stack([scaler.standardize(molecules.composition, column) for scaler, column in pairs])
