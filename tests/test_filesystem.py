import shutil
from pathlib import Path

import numpy as np
import pytest

from pseudosig_cli import filesystem
from pseudosig_cli.data import cache
from pseudosig_cli.data.io import export
from pseudosig_cli.data.targets import TargetSpec
from pseudosig_cli.errors import PseudosigError


@pytest.fixture
def input_path(tmp_path, monkeypatch, sample):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    Path("links").mkdir()
    path = Path(shutil.copy(sample.other, "data/dft.h5"))
    Path("links/soft.h5").symlink_to(path.resolve())
    Path("hard.h5").hardlink_to(path)
    return path


@pytest.mark.parametrize("source", ["data/dft.h5", "data", "links", "links/soft.h5"])
@pytest.mark.parametrize("output", ["links/../data/dft.h5", "links/soft.h5", "hard.h5", "data"])
def test_output_aliasing_input_is_rejected(source, output, input_path):
    with pytest.raises(PseudosigError, match="would overwrite the input"):
        filesystem.check_inputs_preserved(Path(output), [None, "qm9", source])


@pytest.mark.parametrize(
    "command",
    [
        "pseudolabel run data/dft.h5 -o hard.h5",
        "pseudolabel data qm9-sample -o data/dft.h5",
        "evaluate run data/dft.h5 --report report.html",
        "prepare qm9-sample --labels-from data/dft.h5 -o hard.h5",
    ],
)
def test_commands_preserve_inputs(command, input_path, cli):
    Path("report.html").symlink_to(input_path)
    assert "would overwrite the input" in cli(*command.split(), "--overwrite", code=1).stderr


def test_prepare_extends_cache_without_loss(input_path, cli):
    original = cache.read(input_path)
    Path("new.xyz").write_text("1\neps=-1\nHe 0 0 0\n")
    cli("prepare", input_path, "new.xyz", "--label", "homo=eps:meV", "-o", input_path, "--overwrite")
    extended = cache.read(input_path)
    assert list(extended.labels["homo"].values) == [*original.labels["homo"].values, -0.001]
    assert extended.labels.keys() == original.labels.keys()
    assert (
        "and lose"
        in cli(
            "prepare", input_path, "new.xyz", "--charge=1", "--skip-invalid", "-o", input_path, "--overwrite", code=1
        ).stderr
    )
    export.write_predictions(
        input_path,
        [export.OutputChunk(original, {"y": np.zeros(len(original))})],
        targets=[TargetSpec("y", "eV")],
        overwrite=True,
    )
    assert "lose its predictions" in cli("prepare", input_path, "-o", input_path, "--overwrite", code=1).stderr


def test_write_error_names_output(tmp_path):
    with pytest.raises(IsADirectoryError) as raised:
        filesystem.write_text(tmp_path, "text")
    assert raised.value.filename == str(tmp_path)
    assert ".part" not in str(raised.value)
