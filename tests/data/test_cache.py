import gzip
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest

from pseudosig_cli.data import cache
from pseudosig_cli.data.io import sources
from pseudosig_cli.data.molecules import Label, concatenate_molecules
from pseudosig_cli.errors import PseudosigError

FORMAT_1_CACHE = Path(__file__).with_name("stored") / "cache-v1.h5"


@pytest.fixture
def cache_path(tmp_path):
    return Path(shutil.copy(FORMAT_1_CACHE, tmp_path / "c.h5"))


def test_format_1_cache_is_readable():
    assert cache.describe(FORMAT_1_CACHE) == {
        "format_version": 1,
        "molecules": 2,
        "atoms": 5,
        "elements": ["H", "O"],
        "charge_counts": {"-1": 1, "0": 1},
        "multiplicity_counts": {"1": 2},
        "labels": {"homo": {"unit": "eV", "count": 2, "mean": -5}, "mu": {"unit": "debye", "count": 1, "mean": 1.85}},
        "atom_labels": {},
        "columns": [],
        "head": [
            {"id": "000123", "formula": "H2O", "atoms": 3, "labels": {"homo": -7.5, "mu": 1.85}},
            {"id": "hydroxide", "formula": "HO", "atoms": 2, "labels": {"homo": -2.5, "mu": None}},
        ],
    }
    molecules = sources.load_molecules(FORMAT_1_CACHE)
    assert (list(molecules.charge), list(molecules.embedded)) == ([0, -1], [False, True])
    assert molecules.positions[-1, 2] == 0.97


@pytest.mark.parametrize("size", [1, 7, 100])
def test_chunks_with_different_labels_round_trip(size, sample_molecules, tmp_path, assert_molecules_equal):
    parts = [
        sample_molecules.select_labels("mu"),
        replace(
            sample_molecules.select_labels("homo"),
            embedded=~sample_molecules.embedded,
            atom_labels={"x": Label(sample_molecules.positions[:, 0], "eV", source_unit="kJ/mol")},
            columns={"a/b (µM)": sample_molecules.ids, ".": sample_molecules.ids[::-1]},
            notes=sample_molecules.ids + " note",
        ),
        sample_molecules.select_labels(),
    ]
    assert cache.write(tmp_path / "c.h5", parts) == 60
    assert_molecules_equal(
        concatenate_molecules(list(sources.stream_molecules(tmp_path / "c.h5", size))), concatenate_molecules(parts)
    )
    assert cache.describe(tmp_path / "c.h5")["labels"]["homo"]["count"] == 20
    stored = cache.read(tmp_path / "c.h5").take(np.arange(20, 40))
    assert_molecules_equal(stored.select_labels("homo", "x"), parts[1])
    assert {title: list(cells) for title, cells in stored.columns.items()} == {
        title: list(cells) for title, cells in parts[1].columns.items()
    }
    assert list(stored.notes) == list(parts[1].notes)
    assert stored.atom_labels["x"].source_unit == "kJ/mol"


def test_newer_format_is_rejected(cache_path):
    with h5py.File(cache_path, "r+") as file:
        file.attrs["format_version"] = 3
    with pytest.raises(PseudosigError, match=r"format 3.*Upgrade"):
        sources.load_molecules(cache_path)


def add_external_link(file):
    file["charge"] = h5py.ExternalLink(str(FORMAT_1_CACHE), "charge")


def add_soft_link(file):
    file["charge"] = h5py.SoftLink("multiplicity")


def add_external_storage(file):
    file.create_dataset("charge", (2,), "i2", external=[(str(FORMAT_1_CACHE), 0, 4)])


def add_virtual_dataset(file):
    layout = h5py.VirtualLayout((2,), "i2")
    layout[:] = h5py.VirtualSource(str(FORMAT_1_CACHE), "charge", (2,))
    file.create_virtual_dataset("charge", layout)


def add_oversized_dataset(file):
    file.create_dataset("charge", (2**40,), "i2", chunks=(64,))


@pytest.mark.parametrize(
    "add_dataset", [add_external_link, add_soft_link, add_external_storage, add_virtual_dataset, add_oversized_dataset]
)
@pytest.mark.parametrize("reader", [cache.read, cache.describe])
def test_cache_must_be_self_contained(reader, add_dataset, cache_path):
    with h5py.File(cache_path, "r+") as file:
        del file["charge"]
        add_dataset(file)
    with pytest.raises(PseudosigError, match="self-contained"):
        reader(cache_path)


def test_truncated_corrupt_and_foreign_files_are_rejected(cache_path):
    original = cache_path.read_bytes()
    for content in (original[:-100], original.replace(np.float64(0.97).tobytes(), np.float64(0.98).tobytes())):
        cache_path.write_bytes(content)
        with pytest.raises(PseudosigError, match="corrupt"):
            sources.load_molecules(cache_path)
    h5py.File(cache_path, "w").close()
    with pytest.raises(PseudosigError, match="not a pseudosig cache"):
        sources.load_molecules(cache_path)


def test_error_in_compressed_cache_names_source(write_file, get_prepare_error):
    path = write_file("c.h5.gz", gzip.compress(FORMAT_1_CACHE.read_bytes()[:-100]))
    assert f"{path} is corrupt" in get_prepare_error(path)


def test_overwrite_requires_option_and_success(cli, cache_path, write_file):
    assert "--overwrite" in cli("prepare", "qm9-sample", "-o", cache_path, code=1).stderr
    cli("prepare", "qm9-sample", write_file("bad.xyz", "3\n"), "-o", cache_path, "--overwrite", code=1)
    assert cache_path.read_bytes() == FORMAT_1_CACHE.read_bytes()


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file size")
@pytest.mark.parametrize("max_file_size", [5000, 2_500_000])
def test_full_disk_error_names_output_and_leaves_no_file(max_file_size, tmp_path):
    limit = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({max_file_size}, {max_file_size}))"
    script = f"{limit}; from pseudosig_cli.cli import main; main()"
    command = [sys.executable, "-B", "-c", script, "prepare", "qm9-sample", "-o", tmp_path / "c.h5"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1, result.stderr
    assert result.stderr.startswith("error: ") and len(result.stderr.splitlines()) == 1, result.stderr
    assert str(tmp_path / "c.h5") in result.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("statement", ["load_molecules(sys.argv[1])", "convert_molecules(ase.Atoms('He'))"])
def test_loading_imports_no_slow_libraries(statement, format_water, write_file):
    script = f"import ase, sys; from pseudosig_cli.data.io.sources import *; {statement}; print(*sys.modules)"
    loaded = subprocess.check_output(
        [sys.executable, "-c", script, write_file("w.xyz", format_water())], text=True
    ).split()
    assert not {"ase.io", "rdkit", "cclib", "torch", "h5py"} & set(loaded)
