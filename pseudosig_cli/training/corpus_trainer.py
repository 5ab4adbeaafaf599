"""Training and validating an encoder on one labeled corpus."""

from collections import deque
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import nn

from pseudosig_cli.array_types import BoolArray, FloatArray, IndexArray
from pseudosig_cli.backbone import ELEMENT_EMBEDDING_SIZE
from pseudosig_cli.backbone.batches import MoleculeStore
from pseudosig_cli.config.schema import RunConfig
from pseudosig_cli.data.chemistry import SYMBOLS
from pseudosig_cli.data.molecules import MoleculeSet
from pseudosig_cli.errors import PseudosigError
from pseudosig_cli.inference.ensemble import run_model
from pseudosig_cli.nn.model import PropertyModel
from pseudosig_cli.nn.proxy_scaler import XTB_CHANNELS, ProxyScaler
from pseudosig_cli.nn.readout import FIRST_SUM_CHANNEL
from pseudosig_cli.proxy.corpus import targets
from pseudosig_cli.proxy.corpus.shards import LabeledCorpus
from pseudosig_cli.proxy.labels import ATOM_COLUMNS
from pseudosig_cli.training.job import TrainingStep
from pseudosig_cli.training.pretraining import build_proxy_loss

CHANNELS = [*XTB_CHANNELS, 8, 9, 10, 11, *range(FIRST_SUM_CHANNEL + 1, FIRST_SUM_CHANNEL + 4)]  # by molecule column
VALIDATION_MODULUS = 50  # a molecule is held out if its parent graph hash is a multiple, so new shards move none
MAX_QUEUED_STEPS = 3
NOBLE_GASES = np.array([2, 10, 18, 36, 54, 86, 118])


class CorpusTrainer:
    def __init__(
        self, model: PropertyModel, corpus: LabeledCorpus, scaler: ProxyScaler | None, config: RunConfig
    ) -> None:
        """Without `scaler`, one is fitted to `corpus`."""
        is_held_out = corpus.parent_graph_hashes % VALIDATION_MODULUS == 0
        if is_held_out.all():
            raise PseudosigError(f"All {len(is_held_out)} labeled molecules are held out for validation. Add more.")
        self.model = model
        self.corpus = corpus
        self.seed = config.seed
        self.train_indices = np.flatnonzero(~is_held_out)
        self.validation_indices = np.flatnonzero(is_held_out)
        self.scaler = scaler or _fit_scaler(corpus, self.train_indices)
        device = next(model.parameters()).device
        self.store = MoleculeStore(corpus.molecules, model.encoder.backbone.cutoff, device)
        self.loss = build_proxy_loss(
            corpus.molecules, corpus.labels, self.train_indices, self.scaler, config.batch_size, device,
            targets.EXTRA_TARGETS, auxiliary_factor=1,
        )  # fmt: skip
        self.step = TrainingStep(model, self.store, self.loss, config)

    def load_optimizer_state(self, source: "CorpusTrainer") -> None:
        state = source.step.optimizer.get_state()
        for name, tensor in self.step.optimizer.get_state().items():
            tensor.copy_(state[name])

    def run_steps(self, first_step: int, learning_rates: FloatArray) -> float:
        """Take one step at each of `learning_rates`, and return the mean loss."""
        device = self.store.device
        batches = self.loss.sampler.sample_batches(self.seed, first_step, len(learning_rates))
        device_rates = torch.tensor(learning_rates, dtype=torch.float32, device=device)
        events: deque[torch.cuda.Event] = deque()
        losses = []
        self.model.train()
        for batch, indices, rate in zip(batches, torch.tensor(batches, device=device), device_rates, strict=True):
            losses.append(self.step.run(indices, self.store.get_batch_shape(batch), rate))
            if device.type == "cuda":  # a blocking event sleeps; a full launch queue would spin on a labeling core
                events.append(torch.cuda.Event(blocking=True))
                events[-1].record()
                if len(events) > MAX_QUEUED_STEPS:
                    events.popleft().synchronize()
        return torch.stack(losses).mean().item()

    def compute_validation_errors(self) -> dict[str, dict[str, float]]:
        """Return the count and the mean absolute error of each molecule column, in its unit, by group of molecules."""
        indices = self.validation_indices
        if not len(indices):
            return {}
        molecules = self.corpus.molecules.take(indices)
        channels = run_model(self.model, self.store, indices, with_features=True).channels[:, CHANNELS]
        expected = self.scaler.standardize(molecules, self.corpus.labels.take(self.corpus.molecules, indices))
        errors = np.abs(channels - expected) * [scaler.scale for scaler in self.scaler.molecule_scalers]
        is_neutral = _is_neutral_singlet(molecules)
        groups = {
            "structures": is_neutral & ~molecules.embedded,
            "smiles": is_neutral & molecules.embedded,
            "ions and radicals": ~is_neutral,
        }
        return {
            group: {"count": int(mask.sum())}
            | {
                " ".join(column): round(float(np.nanmean(values)), 4)
                for column, values in zip(targets.MOLECULE_COLUMNS, errors[mask].T, strict=True)
                if np.isfinite(values).any()
            }
            for group, mask in groups.items()
            if mask.any()
        }

    def describe_training_set(self) -> dict[str, Any]:
        molecules = self.corpus.molecules.take(self.train_indices)
        element_counts = np.count_nonzero(molecules.composition, axis=0).tolist()
        label_counts = np.isfinite(self.corpus.labels.molecules[self.train_indices]).sum(0).tolist()
        return {
            "molecules": len(molecules),
            "molecules_by_element": {SYMBOLS[number]: count for number, count in enumerate(element_counts) if count},
            "ion_count": int((molecules.charge != 0).sum()),
            "radical_count": int((molecules.multiplicity > 1).sum()),
            "max_atom_count": int(molecules.sizes.max()),
            "molecule_columns": [
                {"method": method, "name": name, "channel": channel, "label_count": count}
                for (method, name), channel, count in zip(targets.MOLECULE_COLUMNS, CHANNELS, label_counts, strict=True)
            ],
            "atom_columns": ATOM_COLUMNS,
        }


@torch.no_grad()
def fill_untrained_embeddings(encoder: nn.Module, trained_elements: Collection[str]) -> None:
    """Give each other element the row of the nearest trained one in its p-block group, or else the trained mean."""
    numbers = np.arange(ELEMENT_EMBEDDING_SIZE)
    is_trained = np.isin(SYMBOLS, list(trained_elements))
    groups = 18 - (NOBLE_GASES[np.searchsorted(NOBLE_GASES, numbers)] - numbers)
    is_p_block = (groups >= 13) & (numbers > 1)
    for table in encoder.modules():
        if isinstance(table, nn.Embedding) and table.num_embeddings == ELEMENT_EMBEDDING_SIZE:
            mean = table.weight[numbers[is_trained].tolist()].mean(0)
            for number in numbers[~is_trained].tolist():
                donors = numbers[is_trained & is_p_block & is_p_block[number] & (groups == groups[number])]
                table.weight[number] = table.weight[donors[np.abs(donors - number).argmin()]] if len(donors) else mean


def _fit_scaler(corpus: LabeledCorpus, indices: IndexArray) -> ProxyScaler:
    """Fit on neutral singlets, as ions would inflate the scales. Absent elements get free-atom energy offsets."""
    neutral_indices = indices[_is_neutral_singlet(corpus.molecules)[indices]]
    with threadpool_limits(1):
        atom_energies = targets.compute_free_atom_energies()
    column = CHANNELS.index(FIRST_SUM_CHANNEL)
    values = corpus.labels.molecules.copy()
    values[:, column] -= corpus.molecules.composition @ atom_energies
    labels = replace(corpus.labels, molecules=values)
    scaler = ProxyScaler.fit(corpus.molecules, labels, neutral_indices if len(neutral_indices) else indices, CHANNELS)
    scaler.molecule_scalers[column].element_offsets[:] += atom_energies
    return scaler


def _is_neutral_singlet(molecules: MoleculeSet) -> BoolArray:
    return (molecules.charge == 0) & (molecules.multiplicity == 1)
