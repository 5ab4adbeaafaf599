"""Conformance checks of a backbone, for its author's tests and for `pseudosig backbones --check`."""

from dataclasses import dataclass
from typing import Any

import torch
from pydantic import ValidationError

from pseudosig_cli import events
from pseudosig_cli.backbone import registry
from pseudosig_cli.backbone.check.conformance import CHECKS, BackboneUnderTest, ContractViolation
from pseudosig_cli.backbone.check.molecules import build_graph
from pseudosig_cli.backbone.spec import BackboneConfig, BackboneSpec
from pseudosig_cli.errors import PseudosigError

__all__ = ["CheckResult", "build_graph", "check_backbone", "graph_of", "run_checks"]

graph_of = build_graph  # documented alias


@dataclass(frozen=True)
class CheckResult:
    name: str
    error_message: str | None  # None if it passed
    error: Exception | None = None


def check_backbone(backbone: str | BackboneSpec, /, **options: Any) -> None:
    """Raise a `PseudosigError` that names every check the backbone fails with these options."""
    failures = [result for result in run_checks(backbone, **options) if result.error_message]
    if failures:
        name = backbone if isinstance(backbone, str) else backbone.name
        details = "".join(f"\n  {result.name}: {result.error_message}" for result in failures)
        raise PseudosigError(f"Backbone {name!r} violates the contract:{details}") from failures[0].error


def run_checks(backbone: str | BackboneSpec, /, **options: Any) -> list[CheckResult]:
    """Run every check on the CPU. `backbone` is a spec, or the name of an installed one."""
    spec = registry.find_backbone(backbone)[1] if isinstance(backbone, str) else backbone
    subject = BackboneUnderTest(spec, _validate_options(spec, options))
    results = []
    for index, (name, check) in enumerate(CHECKS.items()):
        events.emit_event(events.ProgressEvent(f"Checking {spec.name}", index, len(CHECKS), name))
        try:
            with torch.random.fork_rng(devices=[]):
                check(subject)
            results.append(CheckResult(name, None))
        except Exception as error:
            cause = str(error) if isinstance(error, ContractViolation) else f"{type(error).__name__}: {error}"
            results.append(CheckResult(name, cause, error))
    return results


def _validate_options(spec: BackboneSpec, options: dict[str, Any]) -> BackboneConfig:
    try:
        return spec.config(**options)
    except ValidationError as validation_error:
        error = validation_error.errors()[0]
        cause = ": ".join([*map(str, error["loc"]), error["msg"]])
        raise PseudosigError(
            f"Backbone {spec.name!r} rejects its options ({cause}). "
            "Pass valid options to pseudosig_cli.backbone.check.check_backbone."
        ) from None
