"""PyTorch Geometric's models and weights in pseudosig.

Every command loads this package, so nothing imports torch_geometric until a model is built.
"""

from pseudosig_cli.backbone import BackboneSpec, hookimpl
from pseudosig_pyg import visnet
from pseudosig_pyg.adapter import PyGBackbone
from pseudosig_pyg.weights import ImportedModel, import_dimenetpp, import_schnet

__all__ = ["ImportedModel", "PyGBackbone", "import_dimenetpp", "import_schnet"]


@hookimpl
def pseudosig_backbones() -> list[BackboneSpec]:
    return [BackboneSpec("visnet", visnet.ViSNetConfig, visnet.build_visnet, api_version=1)]
