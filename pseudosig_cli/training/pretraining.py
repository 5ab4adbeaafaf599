"""The pretraining stage: learning the proxy labels of molecules and atoms."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pseudosig_cli.array_types import IndexArray
from pseudosig_cli.config.schedule import StageKind
from pseudosig_cli.data.graph_hash import compute_graph_hashes
from pseudosig_cli.data.molecules import MoleculeSet
from pseudosig_cli.data.rows import Scope
from pseudosig_cli.data.targets import TargetSpec
from pseudosig_cli.nn.model import ModelOutput, PropertyModel
from pseudosig_cli.nn.proxy_scaler import POPULATION_COUNT, ProxyScaler
from pseudosig_cli.proxy import xtb
from pseudosig_cli.proxy.labels import ATOM_COLUMNS, MOLECULE_COLUMNS, POPULATION_COLUMNS, PRIMARY_METHOD, ProxyLabels
from pseudosig_cli.storage.encoder_store import EncoderArtifact, EncoderCache
from pseudosig_cli.storage.serialization import load_module_state
from pseudosig_cli.training.dataset import TrainingDataset
from pseudosig_cli.training.finetuning import fit_output_layer
from pseudosig_cli.training.job import TrainingJob
from pseudosig_cli.training.losses import BatchSampler, LossTerm, MaskedLoss
from pseudosig_cli.training.trainer import Trainer

LOSS_WEIGHTS = dict.fromkeys(xtb.ATOM_COLUMNS, 2 / len(xtb.BAND_CENTERS)) | {  # the density of states, and:
    **dict.fromkeys(("homo", "lumo", "charge", "occupied edge", "virtual edge"), 1.0),
    **dict.fromkeys(("homo-1", "lumo+1", "homo share", "lumo share"), 0.3),
    **dict.fromkeys(("valence", "bond multiplicity"), 0.5),
    **dict.fromkeys(("dipole", "energy"), 0.2),
}
AUXILIARY_WEIGHT_FACTOR = 3.0  # few molecules have these labels


def pretrain_encoder(
    trainer: Trainer, dataset: TrainingDataset, initial_model: PropertyModel | None, cache: EncoderCache
) -> PropertyModel:
    """Train the pretrained model on the proxy labels, or load its weights from `cache`."""
    checkpoint = trainer.checkpoint
    model = checkpoint.models["pretrained"]
    [stage_index] = checkpoint.schedule.get_stage_indices(StageKind.PRETRAINING)
    proxy_size = checkpoint.schedule.proxy_size
    if not checkpoint.get_remaining_rounds(stage_index):
        return model

    def validate_linear_probe(model: PropertyModel) -> float:
        """Pretraining never uses the head, which is therefore free to measure the encoder on the target."""
        leave_one_out_mae = fit_output_layer(model, dataset, dataset.student_indices)
        return dataset.compute_validation_mae(model) or leave_one_out_mae

    if cached := cache.load_matching(checkpoint.schedule.stages[stage_index], proxy_size):
        load_module_state(model.encoder, cached.weights)
        fit_output_layer(model, dataset, dataset.student_indices)
        checkpoint.skip_stage(stage_index)
        return model
    if initial_model and not checkpoint.is_stage_started(stage_index):
        model.encoder.load_weights(initial_model.encoder)
    assert dataset.proxy.labels and dataset.proxy_scaler
    loss = build_proxy_loss(
        dataset.split.molecules,
        dataset.proxy.labels,
        dataset.proxy.pretraining_indices,
        dataset.proxy_scaler,
        trainer.config.batch_size,
        dataset.store.device,
    )
    trainer.run(
        [TrainingJob(stage_index, model, loss, trainer.config.pretraining_learning_rate, validate_linear_probe)]
    )
    hashes = compute_graph_hashes(dataset.split.molecules.take(dataset.proxy.pretraining_indices))
    description = {"stage": checkpoint.get_actual_schedule().stages[stage_index].model_dump(), "proxy_size": proxy_size}
    cache.save(EncoderArtifact.create(model.encoder, dataset.proxy_scaler, hashes, trainer.config, description))
    return model


def build_proxy_loss(
    molecules: MoleculeSet,
    labels: ProxyLabels,
    indices: IndexArray,
    scaler: ProxyScaler,
    batch_size: int,
    device: torch.device,
    extra_targets: Sequence[TargetSpec] = (),
    auxiliary_factor: float = AUXILIARY_WEIGHT_FACTOR,
) -> MaskedLoss:
    """Absolute errors of molecule and atom values, and the cross entropy of attention with orbital populations.

    `extra_targets` describe the molecule columns after MOLECULE_COLUMNS. `auxiliary_factor` multiplies the loss
    weights of the auxiliary methods.
    """
    channels = torch.from_numpy(scaler.channels).to(device)
    molecule_labels, atom_shifts, atom_scales = (
        torch.tensor(array, dtype=torch.float32, device=device)
        for array in (scaler.standardize(molecules, labels), scaler.atom_shifts, scaler.atom_scales)
    )

    def compute_molecule_errors(output: ModelOutput, values: Tensor) -> Tensor:
        return (output.readout.channels[:-1, channels] - values).abs()

    def compute_atom_errors(output: ModelOutput, values: Tensor) -> Tensor:
        assert output.readout.atom_outputs is not None
        return (output.readout.atom_outputs - (values - atom_shifts) / atom_scales).abs()

    def compute_cross_entropy(output: ModelOutput, populations: Tensor) -> Tensor:
        assert output.readout.attention_weights is not None
        return populations * -(output.readout.attention_weights[:, :POPULATION_COUNT] + 1e-8).log()

    molecule_targets = [
        *_build_targets(MOLECULE_COLUMNS[: len(channels)], "molecule", auxiliary_factor),
        *extra_targets,
    ]
    terms = [LossTerm.create(molecule_targets, molecule_labels, compute_molecule_errors)]
    if labels.atoms.size:
        atom_labels = torch.from_numpy(labels.atoms).to(device)
        atom_targets = _build_targets(
            ATOM_COLUMNS[POPULATION_COUNT:], "atom", auxiliary_factor, molecules.sizes[indices].mean()
        )
        population_targets = _build_targets(POPULATION_COLUMNS, "atom", auxiliary_factor)
        terms.append(LossTerm.create(atom_targets, atom_labels[:, POPULATION_COUNT:], compute_atom_errors))
        terms.append(LossTerm.create(population_targets, atom_labels[:, :POPULATION_COUNT], compute_cross_entropy))
    sampler = BatchSampler([indices], batch_size)
    return MaskedLoss(sampler, terms, sampler.draw_counts[0])


def _build_targets(
    columns: list[tuple[str, str]], scope: Scope, auxiliary_factor: float, weight_divisor: float = 1.0
) -> list[TargetSpec]:
    weights = [LOSS_WEIGHTS[name] * (1 if method == PRIMARY_METHOD else auxiliary_factor) for method, name in columns]
    scaled = (np.array(weights, np.float32) / np.float32(weight_divisor)).tolist()
    return [
        TargetSpec(name, level=method, scope=scope, loss_weight=weight)
        for (method, name), weight in zip(columns, scaled, strict=True)
    ]
