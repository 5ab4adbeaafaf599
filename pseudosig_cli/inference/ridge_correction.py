"""The correction of run formats 1 to 3: a linear function of the encoder's residuals on the proxy labels."""

from dataclasses import dataclass

import numpy as np

from pseudosig_cli.array_types import FloatArray
from pseudosig_cli.data.molecules import MoleculeSet
from pseudosig_cli.linalg import RidgeRegression
from pseudosig_cli.nn.proxy_scaler import ProxyScaler
from pseudosig_cli.proxy.labels import ProxyLabels

ORBITAL_COLUMN_COUNT = 4  # HOMO, LUMO, HOMO−1 and LUMO+1 of the primary method


@dataclass(frozen=True)
class RidgeCorrection:
    proxy_scaler: ProxyScaler
    regression: RidgeRegression

    def apply(
        self,
        mean: FloatArray,
        channels: FloatArray | None,
        molecules: MoleculeSet,
        labels: ProxyLabels,
        uses_auxiliary_methods: bool,
    ) -> tuple[FloatArray, FloatArray]:
        """Return the corrected `mean` and the calibration's covariates. `channels` are the pretrained encoder's."""
        scaler = self.proxy_scaler
        columns = scaler.get_columns(uses_auxiliary_methods)
        if uses_auxiliary_methods and channels is not None:
            labels = scaler.impute_auxiliary_methods(molecules, labels, channels)
        values = scaler.standardize(molecules, labels)[:, columns]
        predicted = np.zeros_like(values) if channels is None else channels[:, scaler.channels[columns]]
        values = np.where(np.isfinite(values), values, predicted)
        residuals = values[:, :0] if channels is None else values - predicted
        inputs = residuals if residuals.shape[1] > 1 else np.column_stack([residuals, values, mean])
        shift = self.regression.predict(inputs) * labels.valid_mask
        log_magnitudes = np.log(np.abs(np.column_stack([residuals, shift])) + 0.02)
        return mean + shift, np.column_stack([log_magnitudes, values[:, :ORBITAL_COLUMN_COUNT]])
