"""PaiNN (Schütt et al. 2021) as a pseudosig backbone."""

from pseudosig_cli.backbone import BackboneSpec, hookimpl
from pseudosig_painn.model import PaiNN, PaiNNConfig


@hookimpl
def pseudosig_backbones() -> list[BackboneSpec]:
    return [BackboneSpec("painn", PaiNNConfig, PaiNN, api_version=1)]
