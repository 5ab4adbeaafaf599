"""The public API for backbone plug-ins. See docs/backbones.md."""

from pseudosig_cli.backbone import ops
from pseudosig_cli.backbone.graph import Graph
from pseudosig_cli.backbone.spec import (
    API_VERSION,
    ELEMENT_EMBEDDING_SIZE,
    Backbone,
    BackboneConfig,
    BackboneSpec,
    hookimpl,
)
from pseudosig_cli.errors import PseudosigError

ELEMENTS = ELEMENT_EMBEDDING_SIZE  # documented alias

__all__ = [
    "API_VERSION",
    "ELEMENTS",
    "ELEMENT_EMBEDDING_SIZE",
    "Backbone",
    "BackboneConfig",
    "BackboneSpec",
    "Graph",
    "PseudosigError",
    "hookimpl",
    "ops",
]
