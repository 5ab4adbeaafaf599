"""Help, option parsing, start-up, signals and output of the command line."""

import os
import signal
import subprocess
import sys
from importlib.metadata import version

import pytest
import typer

from pseudosig_cli.cli import app
from pseudosig_cli.data import cache

COMMANDS = ["prepare", "train", "pseudolabel", "evaluate", "ablate", "backbones", "info"]


def run_python(*arguments, **environment):
    process = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, env=os.environ | environment
    )
    assert process.returncode == 0, process.stderr
    return process


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_example_and_fits_80_columns(command, cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    help_text = cli(command, "--help").stdout
    assert f"  pseudosig {command} " in help_text.partition("Example")[2]
    assert max(map(len, help_text.splitlines())) <= 80


def test_version_is_that_of_the_installed_package(cli):
    assert cli("--version").stdout == f"pseudosig {version('pseudosig')}\n"


def test_help_and_info_import_no_torch(get_trained_run):
    for arguments in (["--help"], ["train", "--help"], ["info", "qm9-sample"], ["info", get_trained_run("paper")]):
        imported = run_python("-X", "importtime", "-m", "pseudosig_cli", *arguments).stderr.split()
        assert "typer" in imported
        assert not {"torch", "numba", "scipy", "ase.io"} & set(imported)


def test_piped_output_has_no_escape_codes(get_trained_run):
    process = run_python(
        "-m", "pseudosig_cli", "evaluate", get_trained_run("paper"), TERM="xterm-256color", FORCE_COLOR=""
    )
    assert "MAE" in process.stdout
    assert "\x1b" not in process.stdout + process.stderr


def test_shell_completion_lists_options():
    request = {"_PSEUDOSIG_COMPLETE": "complete_bash", "COMP_WORDS": "pseudosig train --lab", "COMP_CWORD": "2"}
    assert run_python("-m", "pseudosig_cli", **request).stdout.split() == ["--labeled", "--label-fraction"]


@pytest.mark.parametrize("command", [name for name in COMMANDS if name != "info"])
def test_repeated_single_valued_option_is_rejected(command, cli):
    parameters = typer.main.get_command(app).commands[command].params
    options = [each for each in parameters if each.opts[0].startswith("--") and not (each.multiple or each.is_flag)]
    assert options
    for option in options:
        message = cli(command, f"{option.opts[0]}=1", option.opts[-1], "2", code=1).stderr
        assert f"{option.opts[0]} takes one value" in message


def test_sigterm_removes_temporary_files(cli, monkeypatch, tmp_path):
    def terminate(writer):
        assert list(tmp_path.glob(".*.part"))
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(cache.CacheWriter, "finish", terminate)
    cli("prepare", "qm9-sample", "-o", "out.h5", code=128 + signal.SIGTERM)
    assert not list(tmp_path.iterdir())


def test_exit_is_silent_with_triton_loaded():
    pytest.importorskip("triton")
    code = "import triton; from pseudosig_cli.cli import main; main()"
    assert subprocess.run([sys.executable, "-c", code, "--help"], capture_output=True, check=True).stderr == b""
