"""A finished run in memory, and its predictions in the label's unit."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from pseudosig_cli.array_types import BoolArray, FloatArray, IndexArray
from pseudosig_cli.backbone.batches import MoleculeStore
from pseudosig_cli.config.schema import RunConfig
from pseudosig_cli.data.chemistry import SYMBOLS
from pseudosig_cli.data.embedding.protocols import FORCE_FIELD_PROTOCOL
from pseudosig_cli.data.graph_hash import HashArray
from pseudosig_cli.data.io.label_checks import check_comparable
from pseudosig_cli.data.io.unit_parsing import Quantity, convert_unit
from pseudosig_cli.data.molecules import Label, MoleculeSet
from pseudosig_cli.data.rows import Rows
from pseudosig_cli.data.targets import LabelScaler, TargetSpec
from pseudosig_cli.inference.applicability import UNLABELED_ELEMENT_WIDENING, ApplicabilityDomain
from pseudosig_cli.inference.atom_features import MAX_ATOM_COUNT
from pseudosig_cli.inference.features import SOLVATION_BLOCK
from pseudosig_cli.inference.predictor import (
    EnsemblePrediction,
    Predictor,
    build_predictor_inputs,
    compute_teacher_weights,
)
from pseudosig_cli.nn.distributions import WEIGHTINGS, PointEstimate
from pseudosig_cli.proxy.distributed import compute_proxy_labels
from pseudosig_cli.proxy.labels import ProxyLabels

OUTPUT_COLUMNS = ("std", "lower", "upper", "epistemic", "aleatoric", "weight", "unfamiliar", "note")
UNLABELED_ELEMENT_NOTE = "training had no label for element "


@dataclass(frozen=True)
class Prediction:
    """One entry per molecule or atom, in the label's unit. The field names are those of the Python API."""

    value: FloatArray  # NaN where `note` gives the reason
    std: FloatArray
    lower: FloatArray  # the 90% interval
    upper: FloatArray
    epistemic: FloatArray  # Eq. 3 and Eq. 2: the student's uncalibrated variances
    aleatoric: FloatArray
    weight: FloatArray  # of this pseudo-label in training, before normalization
    unfamiliar: BoolArray  # out of distribution
    note: NDArray[np.object_]

    @classmethod
    def create_missing(cls, count: int) -> Self:
        numbers = {field.name: np.full(count, np.nan) for field in fields(cls)}
        return cls(**numbers | {"unfamiliar": np.ones(count, bool), "note": np.full(count, "", object)})

    def take(self, indices: NDArray[np.integer]) -> Self:
        return type(self)(*(column[indices] for column in vars(self).values()))

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        return cls(*(np.concatenate([vars(part)[name] for part in parts]) for name in vars(parts[0])))

    def convert_unit(self, unit: str, new_unit: str, weight_exponent: int = 0) -> Self:
        """`weight` is proportional to an error to the power of `weight_exponent`."""
        quantities: dict[str, Quantity] = {"value": "value", "lower": "value", "upper": "value", "std": "difference"}
        quantities |= {"epistemic": "variance", "aleatoric": "variance"}
        columns: dict[str, Any] = {
            name: convert_unit(vars(self)[name], unit, new_unit, each) for name, each in quantities.items()
        }
        columns["weight"] = self.weight * convert_unit(1.0, unit, new_unit, "difference") ** weight_exponent
        return replace(self, **columns)

    def to_columns(self, target: str, is_prefixed: bool = False) -> dict[str, NDArray[Any]]:
        """Return the columns of `pseudolabel`. One whose name equals `target` gets a trailing underscore."""
        if is_prefixed:
            return {target: self.value} | {f"{target}_{name}": vars(self)[name] for name in OUTPUT_COLUMNS}
        return {target: self.value} | {name + "_" * (name == target): vars(self)[name] for name in OUTPUT_COLUMNS}


@dataclass(frozen=True)
class SelectionInputs:
    features: NDArray[np.float32]  # the student's
    ensemble_std: FloatArray | None  # over the teachers, standardized

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        stds = [part.ensemble_std for part in parts if part.ensemble_std is not None]
        return cls(np.concatenate([part.features for part in parts]), np.concatenate(stds) if stds else None)


@dataclass(frozen=True)
class ModelArtifacts:
    """The contents of model.safetensors."""

    student: Predictor
    stack: Predictor | None
    scaler: LabelScaler
    domain: ApplicabilityDomain
    selection_statistics: dict[str, NDArray[Any]]
    training_hashes: HashArray  # bond graphs of the molecules whose labels it learned
    prefers_student: bool  # validation found it more accurate than the stack
    held_out_predictions: dict[str, EnsemblePrediction]  # of "stack" and "student", if there is no validation split


@dataclass(frozen=True)
class TrainedModel:
    config: RunConfig
    metadata: dict[str, Any]  # the `record` of config.json
    artifacts: ModelArtifacts
    device: torch.device

    @property
    def target(self) -> TargetSpec:
        return TargetSpec(
            str(self.config.target),
            self.metadata["unit"],
            self.metadata["level"],
            self.config.scope,
            source_unit=self.metadata.get("source_unit", ""),
        )

    def get_stack(self, network_only: bool = False) -> Predictor | None:
        """Return the stack, unless the student predicts."""
        return None if network_only or self.artifacts.prefers_student else self.artifacts.stack

    def get_weight_exponent(self, network_only: bool) -> int:
        """Return the power of the label's unit in which `Prediction.weight` is."""
        if self.config.weighting == "uniform":
            return 0
        return -2 if self.get_stack(network_only) or self.config.weighting == "epistemic" else -1

    def build_store(self, molecules: MoleculeSet) -> MoleculeStore:
        return MoleculeStore(molecules, self.artifacts.student.members[0].encoder.backbone.cutoff, self.device)

    @property
    def input_names(self) -> tuple[str, ...]:
        """The labels and columns that prediction reads."""
        return self.config.proxy, *self.config.conditions

    @property
    def embedding_protocol(self) -> str:
        """The protocol that embedded the training set, by which new SMILES are embedded."""
        return self.metadata.get("embedding_protocol") or FORCE_FIELD_PROTOCOL

    def get_rejection_reasons(self, molecules: MoleculeSet) -> NDArray[np.object_]:
        """Return for each molecule why it gets no prediction, or an empty string."""
        reasons = self.artifacts.domain.get_rejection_reasons(molecules)
        if not self.config.mix_geometries:
            reasons[(reasons == "") & molecules.find_other_protocols(self.embedding_protocol)] = (
                f"embedded by another protocol than the training set: pass the SMILES directly, or prepare it with "
                f"--embedding-protocol {self.embedding_protocol}"
            )
        if self.config.scope == "atom":
            reasons[molecules.sizes > MAX_ATOM_COUNT] = f"per-atom targets allow at most {MAX_ATOM_COUNT:,} atoms"
        kernel = self.artifacts.student.kernel
        for condition in kernel.features.conditions if kernel else ():
            reasons = np.where(reasons == "", condition.get_rejection_reasons(molecules), reasons)
        return reasons

    def predict(self, molecules: MoleculeSet, network_only: bool = False) -> tuple[Prediction, SelectionInputs]:
        student = self.artifacts.student
        stack = self.get_stack(network_only)
        indices = np.arange(len(molecules))
        rows = Rows.select_all(molecules, self.config.scope)
        note = self.get_rejection_reasons(molecules)[rows.molecule_indices]
        if featurizer := student.atom_featurizer:
            for number in np.setdiff1d(featurizer.elements, featurizer.labeled_elements):
                note[(note == "") & (molecules.numbers == number)] = UNLABELED_ELEMENT_NOTE + SYMBOLS[number]
        is_valid = note == ""
        proxy_labels = None
        if stack and stack.uses_proxy_labels:
            proxy_labels = self.compute_proxy_labels(stack, molecules, np.unique(rows.molecule_indices[is_valid]))
        predictors = [student, stack] if stack else [student]
        inputs = build_predictor_inputs(predictors, molecules, self.build_store(molecules), indices, proxy_labels)
        result = predictors[-1].predict(inputs)
        if proxy_labels and (lacks_proxy := is_valid & ~proxy_labels.valid_mask[rows.molecule_indices]).any():
            note[lacks_proxy] = f"no {self.config.proxy} values: predicted by the network alone"
            result = result.replace_rows(lacks_proxy, student.predict(inputs))
        element_notes = self.artifacts.domain.get_unlabeled_element_notes(molecules)[rows.molecule_indices]
        note = np.where(note == "", element_notes, note)
        result = replace(result, interval=result.interval.widen(element_notes != "", UNLABELED_ELEMENT_WIDENING))
        output = inputs.outputs[student.members[0]]
        prediction = self._build_prediction(rows, result, output.distribution, note, is_valid, bool(stack))
        return prediction, SelectionInputs(output.features.astype(np.float32), result.ensemble_std)

    def get_held_out_prediction(self, rows: Rows, network_only: bool) -> Prediction:
        """Return the stored cross-validated predictions of `rows`, the labeled ones of the cross-validation split."""
        result = self.artifacts.held_out_predictions["stack" if self.get_stack(network_only) else "student"]
        distribution = PointEstimate(torch.from_numpy(result.mean))
        note = np.full(len(rows), "", dtype=object)
        return self._build_prediction(rows, result, distribution, note, np.isfinite(result.mean), True)

    def _build_prediction(
        self,
        rows: Rows,
        result: EnsemblePrediction,
        distribution: PointEstimate,
        note: NDArray[np.object_],
        is_valid: BoolArray,
        weight_by_std: bool,
    ) -> Prediction:
        """Convert `result` and the student's `distribution` to the label's unit, with NaN outside `is_valid`."""
        baseline, scale = self.artifacts.scaler.get_row_scaling(rows)
        std = result.interval.std * scale
        half_width = result.interval.half_width * scale
        distribution = distribution.rescale(torch.from_numpy(scale))
        if weight_by_std:
            weight = compute_teacher_weights(self.config.weighting, std)
        else:
            weight = WEIGHTINGS[self.config.weighting](distribution).numpy()
        value = baseline + scale * result.mean
        note[is_valid & ~np.isfinite(value + std)] = "the network's output is not finite"
        is_valid = is_valid & np.isfinite(value + std)
        numbers = {
            "value": value,
            "std": std,
            "lower": value - half_width,
            "upper": value + half_width,
            "epistemic": distribution.epistemic.numpy(),
            "aleatoric": distribution.aleatoric.numpy(),
            "weight": weight,
        }
        masked = {name: np.where(is_valid, column, np.nan).astype(float) for name, column in numbers.items()}
        return Prediction(**masked, unfamiliar=result.interval.is_out_of_distribution | ~is_valid, note=note)

    def compute_proxy_labels(
        self, stack: Predictor, molecules: MoleculeSet, indices: IndexArray, gfn2_only: bool = False
    ) -> ProxyLabels:
        name = self.config.proxy
        if self.metadata.get("proxy") and name in molecules.labels:
            trained = Label(np.empty(0), **self.metadata["proxy"])
            check_comparable(name, trained, "the run", molecules.labels[name], "the data")
        uses_solvation = bool(stack.kernel and SOLVATION_BLOCK in stack.kernel.process.blocks)
        masks = (
            np.full(len(molecules), is_used and not gfn2_only)
            for is_used in (stack.uses_auxiliary_methods, uses_solvation)
        )
        auxiliary_mask, solvation_mask = masks
        return compute_proxy_labels(name, molecules, indices, auxiliary_mask, solvation_mask)[0]
