"""The `backbones` command."""

import json
import subprocess
import sys
from importlib.metadata import version

import pytest

from pseudosig_cli.backbone import Backbone, BackboneConfig, BackboneSpec, registry


class WrongShapeBackbone(Backbone):
    out_dim = 4
    cutoff = 5.0

    def forward(self, graph):
        print("debugging")
        return graph.numbers.float()


@pytest.fixture
def faulty_plugins(monkeypatch):
    spec = BackboneSpec("flat", BackboneConfig, lambda config: WrongShapeBackbone(), api_version=1)
    plugins = [
        registry.Plugin("flat", "acme", "1.2", registry.STATUS_OK, spec),
        registry.Plugin("old", "zenith", "0.1", "incompatible: API 0, not 1"),
        *registry.discover_plugins(),
    ]
    monkeypatch.setattr(registry, "discover_plugins", lambda: plugins)


def run_and_list_modules(*args):
    """Return the output of `pseudosig ARGS` in a new process, and the modules that it imported."""
    code = (
        "import atexit, sys; atexit.register(lambda: print(*sys.modules)); from pseudosig_cli.cli import main; main()"
    )
    process = subprocess.run([sys.executable, "-c", code, *args], capture_output=True, text=True, check=True)
    output, _, modules = process.stdout.rstrip().rpartition("\n")
    return output, modules.split()


def test_help_has_example_and_imports_no_torch():
    output, modules = run_and_list_modules("backbones", "--help")
    assert "pseudosig backbones --check schnet" in output
    assert "typer" in modules and "torch" not in modules


def test_json_lists_bundled_backbones_without_importing_pyg():
    output, modules = run_and_list_modules("backbones", "--json")
    assert [row for row in json.loads(output) if row["package"] == "pseudosig"] == [
        {"name": name, "package": "pseudosig", "version": version("pseudosig"), "status": "ok"}
        for name in ("dimenetpp", "painn", "schnet", "visnet")
    ]
    assert "pseudosig_pyg" in modules and "torch_geometric" not in modules


def test_table_shows_package_status_and_options(cli, faulty_plugins):
    table = " ".join(cli("backbones").stdout.split())
    assert f"schnet pseudosig {version('pseudosig')} ok features=128 layers=6" in table
    assert "old zenith 0.1 incompatible" in table


def test_check_passes_for_conforming_backbone(cli):
    lines = cli("backbones", "--check", "painn").stdout.splitlines()
    assert len(lines) == 11 and all(line.split()[-1] == "ok" for line in lines)


def test_failed_check_reports_cause_and_exit_code(cli, faulty_plugins):
    result = cli("backbones", "--check", "flat", "--json", code=1)
    shapes = json.loads(result.stdout)[0]
    assert (shapes["check"], shapes["passed"]) == ("shapes", False) and "[atoms, out_dim]" in shapes["problem"]
    assert "error: Backbone 'flat' fails: shapes" in result.stderr


def test_check_of_unknown_backbone_lists_installed_names(cli):
    assert "schnet" in cli("backbones", "--check", "shnet", code=1).stderr
