"""DimeNet++ (Gasteiger et al. 2020) as a pseudosig backbone."""

from pseudosig_cli.backbone import BackboneSpec, hookimpl
from pseudosig_dimenetpp.model import DimeNetPP, DimeNetPPConfig


@hookimpl
def pseudosig_backbones() -> list[BackboneSpec]:
    return [BackboneSpec("dimenetpp", DimeNetPPConfig, DimeNetPP, api_version=1)]
