"""Pretrained encoders in one file format: those that `pretrain` writes, and the cache of those that runs train."""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from pseudosig_cli import runtime
from pseudosig_cli.backbone import registry
from pseudosig_cli.config.schedule import Stage
from pseudosig_cli.config.schema import RunConfig, Tag
from pseudosig_cli.data.graph_hash import HashArray
from pseudosig_cli.data.molecules import MoleculeSet
from pseudosig_cli.errors import PseudosigError
from pseudosig_cli.filesystem import get_cache_directory
from pseudosig_cli.nn.model import Encoder
from pseudosig_cli.nn.proxy_scaler import ProxyScaler
from pseudosig_cli.proxy import xtb
from pseudosig_cli.storage.serialization import (
    ArrayDict,
    decode_value,
    encode_value,
    filter_by_prefix,
    read_arrays,
    write_arrays,
)

FORMAT_VERSION = 1
CACHE_VERSION = 2  # raise it when the pretraining loss or the readout changes


@dataclass(frozen=True)
class EncoderArtifact:
    """An encoder that has learned proxy labels and no true label."""

    weights: ArrayDict  # the state of an Encoder
    proxy_scaler: ProxyScaler
    training_hashes: NDArray[np.uint32]  # the low 32 bits of its molecules' graph hashes, sorted
    metadata: dict[str, Any]  # `backbone`, `backbone_options`, `state_version` and `proxy`, and a free description

    @classmethod
    def create(
        cls, encoder: Encoder, scaler: ProxyScaler, hashes: HashArray, config: RunConfig, description: dict[str, Any]
    ) -> Self:
        metadata = config.model_dump(include={"backbone", "backbone_options", "proxy"})
        metadata["state_version"] = registry.find_backbone(config.backbone)[1].state_version
        return cls(encode_value(encoder), scaler, np.unique(hashes.astype(np.uint32)), description | metadata)

    @classmethod
    def load(cls, path: Path) -> Self:
        with read_arrays(path) as (arrays, metadata):
            if (version := (metadata or {}).get("encoder_format_version")) != FORMAT_VERSION:
                cause = f"has encoder format {version}, not {FORMAT_VERSION}" if version else "is not an encoder"
                raise PseudosigError(f"{path} {cause}. Give a run directory, or a file that `pretrain` wrote.")
            if registry.find_backbone(metadata["backbone"])[1].state_version != metadata["state_version"]:
                raise PseudosigError(f"The installed {metadata['backbone']!r} cannot read {path}. Pretrain it again.")
            scaler = decode_value(ProxyScaler, arrays, "proxy_scaler")
            return cls(filter_by_prefix(arrays, "encoder"), scaler, arrays["training_hashes"], metadata)

    def save(self, path: Path) -> None:
        content = {"encoder": self.weights, "proxy_scaler": self.proxy_scaler, "training_hashes": self.training_hashes}
        write_arrays(path, content, self.metadata | {"encoder_format_version": FORMAT_VERSION})


@dataclass(frozen=True)
class CachedEncoder:
    stage: Stage
    proxy_size: int
    weights: ArrayDict


@dataclass(frozen=True)
class EncoderCache:
    """The entry for one set of molecules and settings. It never depends on the true labels."""

    path: Path | None  # None: nothing is cached

    @classmethod
    def locate(cls, config: RunConfig, molecules: MoleculeSet, *other_keys: object) -> Self:
        if not config.has_pretraining or runtime.get_world_size() > 1:
            return cls(None)
        plugin, spec = registry.find_backbone(config.backbone)
        data = molecules.select_labels(config.proxy).compute_fingerprint(), *other_keys
        versions = CACHE_VERSION, xtb.VERSION, plugin.version, spec.state_version
        key = json.dumps([config.to_settings(Tag.PRETRAINING), data, versions], sort_keys=True)
        return cls(get_cache_directory() / "warm" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.safetensors")

    def load(self) -> CachedEncoder | None:
        """A damaged entry counts as missing, and is replaced."""
        if self.path and self.path.exists():
            with suppress(PseudosigError):
                artifact = EncoderArtifact.load(self.path)
                return CachedEncoder(
                    Stage(**artifact.metadata["stage"]), artifact.metadata["proxy_size"], artifact.weights
                )
        return None

    def load_matching(self, stage: Stage, proxy_size: int) -> CachedEncoder | None:
        """Return the entry if training `stage` would reproduce it."""
        cached = self.load()
        return cached if cached and (cached.stage, cached.proxy_size) == (stage, proxy_size) else None

    def save(self, artifact: EncoderArtifact) -> None:
        """Keep whichever of `artifact` and the existing entry has more steps."""
        cached = self.load()
        if self.path and not (cached and cached.stage.step_count > Stage(**artifact.metadata["stage"]).step_count):
            artifact.save(self.path)
