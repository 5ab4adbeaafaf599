"""The conformance checks, one function each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import safetensors.numpy
import torch
from ase import Atoms
from torch import Tensor, nn

from pseudosig_cli.backbone.check import molecules
from pseudosig_cli.backbone.check.molecules import build_graph
from pseudosig_cli.backbone.graph import Graph
from pseudosig_cli.backbone.spec import Backbone, BackboneConfig, BackboneSpec

RELATIVE_TOLERANCE = 1e-4  # relative to the largest absolute feature
MAX_FIT_STEPS = 1000
MAX_FIT_ERROR = 0.1  # relative to the label variance; a composition-only model reaches 0.7


class ContractViolation(Exception):
    """A backbone failed a conformance check."""


@dataclass(frozen=True)
class BackboneUnderTest:
    spec: BackboneSpec
    config: BackboneConfig

    def build_backbone(self, seed: int = 0) -> Backbone:
        torch.manual_seed(seed)
        return self.spec.build(self.config)

    def build_with_nonzero_parameters(self) -> Backbone:
        """Build in eval mode, with all-zero parameters randomized: they would mask defects in earlier layers."""
        backbone = self.build_backbone()
        for parameter in backbone.parameters():
            if not parameter.any():
                nn.init.normal_(parameter, std=0.05)
        return backbone.eval()


def check_shapes(subject: BackboneUnderTest) -> None:
    backbone = subject.build_with_nonzero_parameters()
    _require(isinstance(backbone, Backbone), f"build returned a {type(backbone).__name__}, not a Backbone")
    for name in ("out_dim", "cutoff"):
        _require(getattr(backbone, name, 0) > 0, f"the backbone must set a positive {name}")
    graph = build_graph(molecules.build_asymmetric_molecules(), backbone.cutoff)
    features = backbone(graph)
    expected = [len(graph.numbers), backbone.out_dim]
    _require(isinstance(features, Tensor), f"forward returned a {type(features).__name__}, not a tensor")
    _require(
        list(features.shape) == expected, f"features are {list(features.shape)}, not [atoms, out_dim] = {expected}"
    )
    _require(features.dtype == torch.float32, f"features are {features.dtype}, not float32")


def check_rotation_invariance(subject: BackboneUnderTest) -> None:
    backbone = subject.build_with_nonzero_parameters()
    rotated = molecules.build_asymmetric_molecules()
    for atoms in rotated:
        atoms.euler_rotate(40, 70, 110)
    graphs = [build_graph(batch, backbone.cutoff) for batch in (rotated, molecules.build_asymmetric_molecules())]
    for compute_features in (backbone, backbone.compute_layer_features):
        features, expected = (_remove_padding(graph, compute_features(graph)).detach() for graph in graphs)
        _require_close(features, expected, "under rotation")


def check_translation_invariance(subject: BackboneUnderTest) -> None:
    backbone = subject.build_with_nonzero_parameters()
    graph = build_graph(molecules.build_asymmetric_molecules(), backbone.cutoff)
    translated = replace(graph, positions=graph.positions + torch.tensor([1.3, -2.1, 0.7]))
    _require_close(
        _remove_padding(graph, backbone(translated)), _remove_padding(graph, backbone(graph)), "under translation"
    )


def check_permutation_equivariance(subject: BackboneUnderTest) -> None:
    backbone = subject.build_with_nonzero_parameters()
    rng = np.random.default_rng(0)
    for atoms in molecules.build_asymmetric_molecules():
        order = rng.permutation(len(atoms))
        expected = _compute_features(backbone, [atoms])[order]
        _require_close(_compute_features(backbone, [atoms[order]]), expected, "under atom permutation")


def check_batch_independence(subject: BackboneUnderTest) -> None:
    backbone = subject.build_with_nonzero_parameters()
    batch = molecules.build_asymmetric_molecules()
    for is_training in (False, True):  # batch normalization couples molecules only in training mode
        batched_features = _compute_features(backbone.train(is_training), batch)
        if is_training and not torch.allclose(batched_features, _compute_features(backbone, batch)):
            return  # nondeterministic, as with dropout
        mode = " in training" if is_training else ""
        _require_close(
            _compute_features(backbone, batch, padding=48), batched_features, f"with the amount of padding{mode}"
        )
        single_features = torch.cat([_compute_features(backbone, [atoms]) for atoms in batch])
        _require_close(single_features, batched_features, f"with the other molecules of the batch{mode}")


def check_finite_gradients(subject: BackboneUnderTest) -> None:
    gradients = _require_finite_gradients(
        subject.build_with_nonzero_parameters(), molecules.build_asymmetric_molecules()
    )
    _require(any(gradient.any() for gradient in gradients), "no parameter receives a gradient")


def check_isolated_atoms(subject: BackboneUnderTest) -> None:
    _require_finite_gradients(subject.build_with_nonzero_parameters(), molecules.build_isolated_atoms())


def check_linear_molecules(subject: BackboneUnderTest) -> None:
    _require_finite_gradients(subject.build_with_nonzero_parameters(), molecules.build_linear_molecules())


def check_distant_fragments(subject: BackboneUnderTest) -> None:
    backbone = subject.build_with_nonzero_parameters()
    _require_finite_gradients(backbone, molecules.build_distant_fragments(backbone.cutoff))


def check_serialization(subject: BackboneUnderTest) -> None:
    """Serialize as a run does: the options as JSON, and `state_dict()` as safetensors."""
    saved = subject.build_with_nonzero_parameters()
    content = safetensors.numpy.save(
        {name: np.array(value.numpy(), order="C") for name, value in saved.state_dict().items()}
    )
    config = subject.spec.config.model_validate(subject.config.model_dump(mode="json"))
    loaded = replace(subject, config=config).build_backbone(seed=1).eval()
    loaded.load_state_dict({name: torch.tensor(array) for name, array in safetensors.numpy.load(content).items()})
    batch = molecules.build_asymmetric_molecules()
    _require_close(
        _compute_features(loaded, batch),
        _compute_features(saved, batch),
        "on reloading: keep all state in state_dict()",
    )


def check_overfitting(subject: BackboneUnderTest) -> None:
    backbone = subject.build_backbone().train()
    (batch, values) = molecules.build_labeled_molecules()
    graph = build_graph(batch, backbone.cutoff)
    labels = torch.tensor(values)
    output_layer = nn.Linear(backbone.out_dim, 1)
    optimizer = torch.optim.Adam([*backbone.parameters(), *output_layer.parameters()], lr=2e-3)
    for _ in range(MAX_FIT_STEPS):
        sums = torch.zeros(len(graph.charge)).index_add(0, graph.molecule, output_layer(backbone(graph))[:, 0])
        error = (sums[:-1] - labels).square().mean() / labels.var(correction=0)
        if error < MAX_FIT_ERROR:
            return
        _require(bool(error.isfinite()), "the loss is not finite")
        optimizer.zero_grad()
        error.backward()
        optimizer.step()
    raise ContractViolation(
        f"{MAX_FIT_STEPS} steps on {len(batch)} molecules leave {error:.0%} of the labels' variance unexplained"
    )


# The keys are the documented names.
CHECKS: dict[str, Callable[[BackboneUnderTest], None]] = {
    "shapes": check_shapes,
    "rotation": check_rotation_invariance,
    "translation": check_translation_invariance,
    "atom order": check_permutation_equivariance,
    "batch company": check_batch_independence,
    "finite gradients": check_finite_gradients,
    "lone atoms": check_isolated_atoms,
    "linear molecules": check_linear_molecules,
    "distant fragments": check_distant_fragments,
    "save and load": check_serialization,
    "overfit": check_overfitting,
}


@torch.no_grad()
def _compute_features(backbone: Backbone, batch: Sequence[Atoms], padding: int = 0) -> Tensor:
    graph = build_graph(batch, backbone.cutoff, padding)
    return _remove_padding(graph, backbone(graph))


def _remove_padding(graph: Graph, features: Tensor) -> Tensor:
    return features[: graph.offsets[-2]]


def _require_finite_gradients(backbone: Backbone, batch: Sequence[Atoms]) -> list[Tensor]:
    graph = build_graph(batch, backbone.cutoff)
    features = backbone.train()(graph)
    _require(bool(_remove_padding(graph, features).isfinite().all()), "features are not finite")
    # The core removes padding only after pooling, and a gradient of 0 times NaN is NaN.
    _require(bool(features.isfinite().all()), "features of the padding atoms, which have no neighbors, are not finite")
    if features.requires_grad:
        unpadded = _remove_padding(graph, features)
        unpadded.backward(torch.randn_like(unpadded))
    gradients = {name: p.grad for name, p in backbone.named_parameters() if p.grad is not None}
    for name, gradient in gradients.items():
        _require(bool(gradient.isfinite().all()), f"the gradient of {name} is not finite")
    return list(gradients.values())


def _require_close(features: Tensor, expected: Tensor, condition: str) -> None:
    max_difference = (features - expected).abs().max().item()
    max_magnitude = expected.abs().max().item()
    _require(np.isfinite(max_difference), "features are not finite")
    _require(
        max_difference <= RELATIVE_TOLERANCE * max_magnitude,
        f"features of magnitude {max_magnitude:.2g} differ by {max_difference:.2g} {condition}",
    )


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ContractViolation(message)
