"""SchNet (Schütt et al. 2017) as a pseudosig backbone."""

from pseudosig_cli.backbone import BackboneSpec, hookimpl
from pseudosig_schnet.model import SchNet, SchNetConfig


@hookimpl
def pseudosig_backbones() -> list[BackboneSpec]:
    return [BackboneSpec("schnet", SchNetConfig, SchNet, api_version=1)]
