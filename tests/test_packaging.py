"""The installed package, outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE_FLAGS = ["--no-deps", "--no-build-isolation", "--no-index"]


def run_command(*command, **options):
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stderr
    return process.stdout


def build_wheel(directory):
    run_command(*PIP, "wheel", *OFFLINE_FLAGS, "--wheel-dir", directory / "dist", ROOT)
    return next((directory / "dist").glob("*.whl"))


def get_git_url():
    if not (shutil.which("git") and (ROOT / ".git").exists()):
        pytest.skip("not a git checkout")
    return f"git+{ROOT.as_uri()}"


def install_package(source, directory):
    """Install into `directory`/site, and return the environment variables that select that copy."""
    site = directory / "site"
    run_command(*PIP, "install", *OFFLINE_FLAGS, "--target", site, source)
    environment = os.environ | {"PYTHONPATH": str(site)}
    for package in ("pseudosig_cli", "pseudosig_schnet"):
        script = f"import importlib.util; print(importlib.util.find_spec('{package}').origin)"
        assert run_command(sys.executable, "-c", script, cwd=directory, env=environment).startswith(str(site))
    assert (site / "pseudosig_cli/py.typed").exists()
    return environment


def test_git_installation_has_data_and_templates(tmp_path):
    options = {"cwd": tmp_path, "env": install_package(get_git_url(), tmp_path)}
    description = json.loads(run_command(tmp_path / "site/bin/pseudosig", "info", "qm9-sample", "--json", **options))
    assert description["molecules"] == 4000
    assert (tmp_path / "site/pseudosig_cli/report/templates/evaluation.html").exists()


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
@pytest.mark.slow
def test_wheel_trains_with_read_only_installation_and_home(tmp_path, make_options):
    # Root ignores permissions unless it drops this capability.
    prefix = [] if os.geteuid() else ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
    if prefix and (not shutil.which("setpriv") or subprocess.run([*prefix, "true"]).returncode):
        pytest.skip("cannot drop root's write access")
    environment = install_package(build_wheel(tmp_path), tmp_path)
    for name in ("PSEUDOSIG_CACHE", "NUMBA_CACHE_DIR", "XDG_CACHE_HOME"):
        environment.pop(name, None)
    home = tmp_path / "home"
    home.mkdir()
    environment["HOME"] = str(home)
    run_command("chmod", "-R", "a-w", home, tmp_path / "site")
    command = tmp_path / "site/bin/pseudosig"
    options = {"features": 8, "layers": 1}  # too narrow for the fused ops, which leaves fewer kernels to compile
    run_command(
        *prefix,
        command,
        "train",
        *make_options("auto", unlabeled=None, label_fraction=0.2, backbone_options=options),
        "-o",
        "run",
        cwd=tmp_path,
        env=environment,
    )
    assert (tmp_path / "run/model.safetensors").exists()
    assert not [*home.iterdir(), *(tmp_path / "site").rglob("*.nbi")]
