"""`train --overwrite` keeps the old model until its replacement is complete."""

import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path

import pytest

from pseudosig_cli import api
from pseudosig_cli.storage.checkpoint import Checkpoint
from pseudosig_cli.storage.run_directory import RUN_FILES, RunDirectory

from .test_train import get_scores, read_model_bytes


class SimulatedKill(BaseException):
    """No handler in the package catches it."""


@pytest.fixture
def old_run(get_trained_run, tmp_path):
    return RunDirectory(shutil.copytree(get_trained_run("paper"), tmp_path / "run"))


def read_run_files(directory):
    return {name: (directory / name).read_bytes() for name in RUN_FILES if (directory / name).exists()}


def interrupt_after_checkpoint(checkpoint, path, save=Checkpoint.save):
    save(checkpoint, path)
    raise KeyboardInterrupt


def test_overwrite_requires_flag_and_valid_input(cli, make_options, get_trained_run):
    shutil.copytree(get_trained_run("paper"), "run")
    Path("run/notes.txt").write_text("user content")
    assert "--overwrite" in cli("train", *make_options("paper"), "-o", "run", code=1).stderr
    cli("train", *make_options("paper", target="absent"), "-o", "run", "--overwrite", code=1)
    assert read_model_bytes("run") == read_model_bytes(get_trained_run("paper"))
    cli("train", *make_options("supervised"), "-o", "run", "--overwrite")
    assert get_scores(cli, "run")["data"] == "validation"
    assert Path("run/notes.txt").read_text() == "user content"


def test_overwrite_refuses_user_files_and_inputs(cli, make_options, get_trained_run):
    shutil.copy(get_trained_run("paper") / "test.h5", "test.h5")
    assert (
        "other files" in cli("train", *make_options("paper", test="test.h5"), "-o", ".", "--overwrite", code=1).stderr
    )
    assert [path.name for path in Path().iterdir()] == ["test.h5"]
    shutil.copytree(get_trained_run("paper"), "run")
    output = cli("train", *make_options("paper", test="run/test.h5"), "-o", "run", "--overwrite", code=1).stderr
    assert "would overwrite the input" in output
    assert Path("test.h5").read_bytes() == Path("run/test.h5").read_bytes()


def test_interrupted_overwrite_keeps_old_model_and_resumes(old_run, make_settings, get_trained_run, monkeypatch):
    expected_files = read_run_files(old_run)
    expected_scores = api.evaluate(old_run.path)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoint, "save", interrupt_after_checkpoint)
        api.train(old_run.path, overwrite=True, **make_settings("supervised", test=0.2))
    assert read_run_files(old_run) == expected_files
    assert api.evaluate(old_run.path) == expected_scores

    api.train(old_run.path, resume=True)
    assert read_model_bytes(old_run.path) == read_model_bytes(get_trained_run("supervised"))
    assert not old_run.staging.path.exists()


def test_diverged_overwrite_keeps_old_model(old_run, cli, make_options, get_trained_run):
    expected_files = read_run_files(old_run)
    for options in ([*make_options("paper", learning_rate=1e12), "--overwrite"], ["--resume"]):
        assert "diverged" in cli("train", "-o", "run", *options, code=1).stderr
        assert read_run_files(old_run) == expected_files
    cli("train", *make_options("supervised", test=0.2), "-o", "run", "--overwrite")
    assert read_model_bytes("run") == read_model_bytes(get_trained_run("supervised"))
    assert not old_run.staging.path.exists()


def test_commit_staging_recovers_from_kill_at_every_file_operation(old_run, get_trained_run, tmp_path, monkeypatch):
    shutil.copytree(get_trained_run("supervised"), old_run.staging.path)
    (old_run.staging / "test.h5").unlink()  # the old run's must not survive
    old_files = read_run_files(old_run)
    new_files = read_run_files(old_run.staging)

    def commit_until_killed(run, fatal_call):
        calls = count()

        def wrap_operation(operation):
            def run_operation(*args, **kwargs):
                if next(calls) >= fatal_call:  # cleanup handlers fail too, as after SIGKILL
                    raise SimulatedKill
                return operation(*args, **kwargs)

            return run_operation

        with monkeypatch.context() as patch, suppress(SimulatedKill):
            for owner, name in [(Path, "unlink"), (Path, "replace"), (shutil, "copyfile"), (shutil, "rmtree")]:
                patch.setattr(owner, name, wrap_operation(getattr(owner, name)))
            run.commit_staging()
            return True
        return False

    for fatal_call in count():
        run = RunDirectory(shutil.copytree(old_run.path, tmp_path / f"killed-{fatal_call}"))
        if commit_until_killed(run, fatal_call):
            break
        if run.is_finished:  # never a mixture of both runs
            assert read_run_files(run) in (old_files, new_files)
        else:
            with pytest.raises(api.PseudosigError, match="--resume"):
                api.load(run.path)
        api.train(run.path, resume=True)
        assert read_run_files(run) == new_files
        assert not list(run.path.glob(".*.part"))
    assert fatal_call > len(RUN_FILES)
