"""The weights from which a run starts: an encoder file or an earlier run."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pseudosig_cli.config.choices import BUILTIN_ENCODER, BUILTIN_ENCODER_PATH
from pseudosig_cli.config.schema import ModelConfig, RunConfig, validate_settings
from pseudosig_cli.data import cache
from pseudosig_cli.data.chemistry import SYMBOLS
from pseudosig_cli.data.graph_hash import HashArray, compute_graph_hashes
from pseudosig_cli.nn.model import PropertyModel, build_model
from pseudosig_cli.nn.proxy_scaler import ProxyScaler
from pseudosig_cli.storage.encoder_store import EncoderArtifact
from pseudosig_cli.storage.model_file import load_model
from pseudosig_cli.storage.run_directory import SPLIT_FILES, RunDirectory
from pseudosig_cli.storage.serialization import load_module_state

NO_HASHES = np.empty(0, np.uint64)
MIN_MOLECULES_PER_ELEMENT = 50


@dataclass(frozen=True)
class InitialWeights:
    model: PropertyModel
    backbone_settings: dict[str, Any]  # `backbone` and `backbone_options`
    label_hashes: HashArray  # bond graphs of the molecules whose true labels it has learned
    target: str | None = None  # of those labels
    proxy: str = "none"  # the proxy labels that it has learned
    proxy_scaler: ProxyScaler | None = None
    pretraining_hashes: NDArray[np.uint32] | None = None
    checksum: str | None = None  # of an encoder file
    elements: NDArray[np.uint8] | None = None  # atomic numbers that are common in the encoder's corpus

    def get_proxy_scaler(self, proxy: str) -> ProxyScaler | None:
        """Return the scaler if the model predicts the proxy labels that the setting `proxy` names."""
        return self.proxy_scaler if proxy == self.proxy else None


def load_initial_weights(
    config: RunConfig, device: torch.device, builtin_path: Path = BUILTIN_ENCODER_PATH
) -> InitialWeights | None:
    if not config.init:
        return None
    path = builtin_path if config.init == BUILTIN_ENCODER else Path(config.init)
    return _load_encoder(path, device) if path.is_file() else _load_run(RunDirectory(path), config, device)


def _load_encoder(path: Path, device: torch.device) -> InitialWeights:
    artifact = EncoderArtifact.load(path)
    settings = {key: artifact.metadata[key] for key in ("backbone", "backbone_options")}
    model = build_model(validate_settings(ModelConfig, settings | {"pooling": "mean", "head": "point"}), 0)
    load_module_state(model.encoder, artifact.weights)
    counts = artifact.metadata.get("molecules_by_element", {})
    common_elements = [SYMBOLS.index(symbol) for symbol, count in counts.items() if count >= MIN_MOLECULES_PER_ELEMENT]
    return InitialWeights(
        model.to(device),
        settings,
        NO_HASHES,
        proxy=artifact.metadata["proxy"],
        proxy_scaler=artifact.proxy_scaler.drop_extra_columns(),
        pretraining_hashes=artifact.training_hashes,
        checksum=hashlib.sha256(path.read_bytes()).hexdigest(),
        elements=np.array(common_elements, np.uint8),
    )


def _load_run(run: RunDirectory, config: RunConfig, device: torch.device) -> InitialWeights:
    """Recipe auto takes the run's pretrained model, which has learned no label and can be cross-validated."""
    source = load_model(run, device)
    settings = source.config.model_dump(include={"backbone", "backbone_options"})
    stack = source.artifacts.stack
    if stack and stack.pretrained and config.recipe == "auto":
        features = stack.kernel.features if stack.kernel else None
        return InitialWeights(
            stack.pretrained,
            settings,
            NO_HASHES,
            proxy=source.config.proxy,
            proxy_scaler=features.proxy_scaler if features else None,
            pretraining_hashes=features.pretraining_hashes if features else None,
            elements=source.artifacts.domain.unlabeled_elements,
        )
    valid_path = run / SPLIT_FILES["validation"]
    valid_hashes = compute_graph_hashes(cache.read(valid_path)) if valid_path.exists() else NO_HASHES
    label_hashes = np.setdiff1d(source.artifacts.training_hashes, valid_hashes)
    proxy = source.config.proxy if source.config.has_pretraining else "none"
    return InitialWeights(source.artifacts.student.members[0], settings, label_hashes, source.config.target, proxy)
