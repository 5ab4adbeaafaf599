"""An interruption loses nothing, and a resumed run equals an uninterrupted one."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from pseudosig_cli import api
from pseudosig_cli.data import cache
from pseudosig_cli.data.io import sources
from pseudosig_cli.storage.checkpoint import Checkpoint
from pseudosig_cli.storage.run_directory import RunDirectory, lock_directory

from .test_overwrite import interrupt_after_checkpoint

# Imports once, then forks a child for each command: a start-up takes several seconds.
KILL_SCRIPT = """
import json, os, signal, sys, numpy as np
from pseudosig_cli import api
import scipy.cluster.vq, scipy.linalg, scipy.optimize, scipy.stats, torch._dynamo
from pseudosig_cli.inference import descriptors
from pseudosig_cli.training import budget, timing
from pseudosig_cli.workflows import train

settings = json.loads(sys.argv[1])
directory = sys.argv[2]
PACKAGES = [os.path.join("pseudosig_cli", name) for name in ("proxy", "storage", "training", "workflows")]
timing.MEASUREMENT_SECONDS = 0
budget.XTB_PROBE_SECONDS = 0.03
descriptors.compute_probe_descriptors()

def train_until_killed(output, fatal_call):
    read_end, write_end = os.pipe()
    if os.fork() == 0:
        os.environ["PSEUDOSIG_CACHE"] = output + "-cache"
        call_count = 0
        def count_call(frame, event, argument):
            nonlocal call_count
            if event == "call" and any(package in frame.f_code.co_filename for package in PACKAGES):
                call_count += 1
                if call_count == fatal_call:
                    os.kill(os.getpid(), signal.SIGKILL)
        sys.setprofile(count_call)
        api.train(output, resume=True, **settings)
        os.write(write_end, str(call_count).encode())
        os._exit(0)
    os.close(write_end)
    status = os.wait()[1]
    assert status in (0, signal.SIGKILL), status
    return int(os.read(read_end, 99) or 0)

total = train_until_killed(directory + "/uninterrupted", -1)
for trial, fatal_call in enumerate(((np.arange(12) + np.random.default_rng(0).random(12)) * total / 12).astype(int)):
    if not train_until_killed(f"{directory}/killed-{trial}", fatal_call):
        print(trial)
"""


def read_result(directory):
    history = [entry | {"seconds": 0} for entry in RunDirectory(directory).read_history()]
    return (directory / "model.safetensors").read_bytes(), history


def assert_files_readable(directory):
    readers = {
        ".json": lambda path: json.loads(path.read_text()),
        ".jsonl": lambda _: RunDirectory(directory).read_history(),
    }
    readers |= {".safetensors": safetensors.numpy.load_file, ".h5": cache.read}
    for path in directory.glob("[!.]*"):
        readers[path.suffix](path)


@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [
        ("auto", {"select": "multi-data", "unlabeled": None, "label_fraction": 0.3}),
        ("paper", {"fresh_student": True}),
        ("paper", {"head": "point", "relabel": "epoch"}),
    ],
)
def test_resume_after_every_checkpoint_matches_uninterrupted_run(
    recipe, overrides, make_settings, tmp_path, monkeypatch, clear_encoder_cache
):
    settings = make_settings(recipe, **overrides)
    uninterrupted = api.train(tmp_path / "uninterrupted", **settings)
    clear_encoder_cache()

    monkeypatch.setattr(Checkpoint, "save", interrupt_after_checkpoint)
    for attempt in range(len(RunDirectory(uninterrupted).read_history())):
        with pytest.raises(KeyboardInterrupt):
            api.train(tmp_path / "interrupted", resume=attempt > 0, **({} if attempt else settings))
    assert read_result(api.train(tmp_path / "interrupted", resume=True)) == read_result(uninterrupted)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.slow
def test_resume_after_sigkill_matches_uninterrupted_run(make_settings, sample, tmp_path, monkeypatch):
    molecules = sources.load_molecules(sample.labeled)
    cache.write(tmp_path / "small.h5", molecules.take(np.argsort(molecules.sizes)[:20]))  # each trial runs xTB
    settings = make_settings("auto", labeled=str(tmp_path / "small.h5"), unlabeled=None, label_fraction=0.6)
    settings |= {"batch_size": 4, "first_epochs": 3, "full_correction": False, "solvation": False}
    process = subprocess.run(
        [sys.executable, "-c", KILL_SCRIPT, json.dumps(settings), tmp_path], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert len(process.stdout.split()) >= 11
    stages = set()
    (expected_model, _) = read_result(tmp_path / "uninterrupted")
    for trial in process.stdout.split():
        directory = tmp_path / f"killed-{trial}"
        assert_files_readable(directory)
        stages |= {entry["stage"] for entry in RunDirectory(directory).read_history()[-1:]} or {"setup"}
        monkeypatch.setenv("PSEUDOSIG_CACHE", f"{directory}-cache")
        assert read_result(api.train(directory, resume=True, **settings))[0] == expected_model
        assert not list(directory.glob(".*.part"))
    assert stages >= {"setup", "warm start", "teacher", "episode"}


def restore_sigint_handler():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background job inherits it ignored


def test_sigint_prints_no_traceback_and_run_resumes(make_options, tmp_path):
    command = [sys.executable, "-m", "pseudosig_cli", "train", "-o", tmp_path / "run"]
    process = subprocess.Popen(
        [*command, *make_options("supervised", first_epochs=100)],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=restore_sigint_handler,
    )
    while not (tmp_path / "run" / "history.jsonl").exists() and process.poll() is None:
        time.sleep(0.01)
    process.send_signal(signal.SIGINT)
    output = process.communicate()[1]
    assert "Traceback" not in output
    assert output.strip().endswith("--resume")
    assert process.returncode == 130
    with pytest.raises(api.PseudosigError, match="--resume"):
        api.load(tmp_path / "run")
    assert api.info(api.train(tmp_path / "run", resume=True))["finished"]


def test_resume_after_full_disk_matches_uninterrupted_run(cli, make_options, get_trained_run, monkeypatch):
    writes = []

    def write_until_full(path, data, write=Path.write_bytes):
        writes.append(path)
        write(path, data[: len(data) // (1 if len(writes) < 3 else 2)])
        if len(writes) >= 3:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_until_full)
        assert "No space left" in cli("train", *make_options("paper", test=0.2), "-o", "run", code=1).stderr
    assert_files_readable(Path("run"))
    cli("train", "-o", "run", "--resume")
    assert read_result(Path("run")) == read_result(get_trained_run("paper"))


def test_locked_directory_is_refused(cli, make_options):
    with lock_directory(Path("run")):
        assert (
            "Another command is writing"
            in cli("train", *make_options("paper"), "-o", "run", "--overwrite", code=1).stderr
        )


def test_resume_refuses_changed_data_or_settings(cli, make_options, sample):
    shutil.copy(sample.pool, "pool.h5")
    cli("train", *make_options("paper", unlabeled="pool.h5"), "-o", "run")
    Path("run/model.safetensors").unlink()
    assert "seed=0, not 1" in cli("train", "-o", "run", "--resume", "--seed", 1, code=1).stderr
    cache.write(Path("pool.h5"), sources.load_molecules(sample.pool).take(np.arange(199)))
    assert "data have changed" in cli("train", "-o", "run", "--resume", code=1).stderr
