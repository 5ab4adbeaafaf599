"""The third-party package in examples/, and its tutorial in the manual."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from pseudosig_cli.backbone import BackboneSpec, registry
from pseudosig_cli.backbone.check import check_backbone

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "pseudosig-tiny"
MANUAL = (ROOT / "docs" / "backbones.md").read_text(encoding="utf-8")
TRAIN_OPTIONS = "--labeled qm9-sample --label-fraction 0.05 --recipe supervised --set first_epochs=2"


@pytest.fixture(autouse=True)
def clear_plugin_cache():
    registry.discover_plugins.cache_clear()
    yield
    registry.discover_plugins.cache_clear()


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("site")
    offline = ["--no-deps", "--no-build-isolation", "--no-index", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *offline, "--target", directory, EXAMPLE], check=True)
    return directory


@pytest.fixture(scope="module")
def run_directory(site_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs") / "tiny"
    command = [
        sys.executable,
        "-m",
        "pseudosig_cli",
        "train",
        "--backbone",
        "tiny",
        *TRAIN_OPTIONS.split(),
        "-o",
        directory,
    ]
    subprocess.run(
        command, env=os.environ | {"PYTHONPATH": os.pathsep.join([str(site_directory), *sys.path])}, check=True
    )
    return directory


def test_example_plugin_passes_its_test(site_directory, monkeypatch):
    monkeypatch.syspath_prepend(site_directory)
    runpy.run_path(EXAMPLE / "test_tiny.py")["test_tiny_passes_conformance_checks"]()


def test_example_plugin_trains_and_predicts(run_directory, site_directory, monkeypatch, cli):
    monkeypatch.syspath_prepend(site_directory)
    assert json.loads(cli("info", run_directory, "--json").stdout)["backbone"] == "tiny"
    assert 0 < json.loads(cli("evaluate", run_directory, "--json").stdout)["mae"] < 1


def test_missing_plugin_error_names_package(run_directory, cli):
    assert "Install its package, pseudosig-tiny==0.1.0" in cli("evaluate", run_directory, code=1).stderr


def test_state_version_mismatch_names_release(run_directory, site_directory, monkeypatch, cli):
    monkeypatch.syspath_prepend(site_directory)
    import pseudosig_tiny as tiny

    monkeypatch.setattr(tiny, "BackboneSpec", lambda *args, **kwargs: BackboneSpec(*args, **kwargs, state_version=2))
    assert "Install pseudosig-tiny==0.1.0" in cli("evaluate", run_directory, code=1).stderr


def test_tutorial_matches_example_module():
    assert f"\n{(EXAMPLE / 'pseudosig_tiny.py').read_text(encoding='utf-8')}```" in MANUAL


def test_manual_lists_built_in_options_and_defaults():
    for plugin in registry.discover_plugins():
        if plugin.package == registry.BUILT_IN_PACKAGE:
            options = ", ".join(f"`{name}={value}`" for name, value in plugin.spec.config())
            assert re.search(rf"^\| `{plugin.name}` \|.*\| {re.escape(options)} \|$", MANUAL, re.MULTILINE)


def run_manual_example(heading):
    names = {}
    exec(re.search(rf"# {heading}\n.*?```python\n(.*?)```", MANUAL, re.DOTALL)[1], names)
    return names


def test_manual_adapter_passes_checks():
    names = run_manual_example("Adapting a model")
    check_backbone(BackboneSpec("gin", names["GINEConfig"], names["build_backbone"], api_version=1), features=16)


def test_manual_weight_import_matches_pyg(pyg_models):
    names = run_manual_example("Importing weights")
    water = names["water"]
    expected = names["model"](torch.tensor(water.numbers), torch.tensor(water.positions).float())
    assert names["prediction"].item() == pytest.approx(expected.item(), abs=1e-4)
