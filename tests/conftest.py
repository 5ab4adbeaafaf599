import functools
import json
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from pseudosig_cli import api
from pseudosig_cli.cli import main
from pseudosig_cli.data import cache
from pseudosig_cli.data.io import sources
from pseudosig_cli.filesystem import get_cache_directory
from pseudosig_cli.tblite_loader import link_tblite_to_openblas

link_tblite_to_openblas()  # before a test module imports tblite, so that this process rounds as its workers do


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PSEUDOSIG_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def clear_encoder_cache():
    """Remove the cached warm starts, now and at each call. Cached xTB results stay, since they are slow to compute."""
    remove_encoders = functools.partial(shutil.rmtree, get_cache_directory() / "warm", ignore_errors=True)
    remove_encoders()
    return remove_encoders


@pytest.fixture
def set_thread_count():
    import torch

    original_count = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(original_count)


@pytest.fixture(scope="session")
def shared():
    """Real files that cannot be redistributed, kept beside the checkout."""
    directory = Path(__file__).parents[2] / "shared"
    if not directory.is_dir():
        pytest.skip("no ../shared directory")
    return directory


@dataclass
class CommandResult:
    code: int
    stdout: str
    stderr: str


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Run `pseudosig ARGS` in this process, in an empty directory, and check its exit code."""
    monkeypatch.chdir(tmp_path)

    def run_command(*args, code=0):
        monkeypatch.setattr(sys, "argv", ["pseudosig", *map(str, args)])
        with pytest.raises(SystemExit) as exit:
            main()
        result = CommandResult(exit.value.code or 0, *capsys.readouterr())
        assert result.code == code, result.stderr
        return result

    return run_command


@pytest.fixture(scope="session")
def sample(tmp_path_factory, private_cache):
    """Small caches of real molecules: `labeled` (120), `pool` (200) and `other` (60), all with their labels."""
    directory = tmp_path_factory.mktemp("sample")
    molecules = sources.load_molecules("qm9-sample")
    order = np.random.default_rng(0).permutation(len(molecules))
    for name, indices in {"labeled": order[:120], "pool": order[120:320], "other": order[320:380]}.items():
        cache.write(directory / f"{name}.h5", molecules.take(indices))
    return SimpleNamespace(**{path.stem: path for path in directory.iterdir()})


@pytest.fixture(scope="session")
def make_settings(sample):
    """Settings that take every stage of a recipe through a small network in about a second."""
    from pseudosig_cli.training import budget, timing  # here, so that tests without training do not import torch

    def build_settings(recipe, **overrides):
        common = {"recipe": recipe, "labeled": str(sample.labeled), "unlabeled": str(sample.pool), "batch_size": 16}
        common |= {"backbone_options": {"features": 32, "layers": 1}, "first_epochs": 4, "device": "cpu"}
        episodes = {"episodes": 2, "episode_epochs": 1.5} if recipe != "supervised" else {}
        return common | episodes | ({"warm_epochs": 3, "teachers": 2} if recipe == "auto" else {}) | overrides

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timing, "MEASUREMENT_SECONDS", 0)  # one timed step is enough for these schedules
        patch.setattr(budget, "XTB_PROBE_SECONDS", 0.03)
        yield build_settings


@pytest.fixture(scope="session")
def make_options(make_settings):
    """`make_settings` as command-line options."""
    return lambda *args, **overrides: [
        f"--set={key}={json.dumps(value, default=str)}" for key, value in make_settings(*args, **overrides).items()
    ]


@pytest.fixture(scope="session")
def get_trained_run(make_settings, tmp_path_factory):
    """Return the directory of a short run of a recipe, trained once per session. Tests must not modify it."""
    return functools.cache(lambda recipe: api.train(tmp_path_factory.mktemp(recipe), **make_settings(recipe, test=0.2)))
