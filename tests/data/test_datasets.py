"""Named data sets, downloaded from a loopback server."""

import functools
import hashlib
import json
import shutil
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import ase.build
import numpy as np
import pytest

from pseudosig_cli.data.datasets import pc9, qm9
from pseudosig_cli.data.datasets.download import Download
from pseudosig_cli.data.io import geometry_validation, sources
from pseudosig_cli.filesystem import get_cache_directory

needs_qm9pack = pytest.mark.skipif(not qm9.find_packaged_tables(), reason="needs the qm9 extra")


class RequestHandler(SimpleHTTPRequestHandler):
    def do_GET(self):
        if self.path != "/accepted.zip":
            return super().do_GET()
        self.send_response(202)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def make_download(tmp_path, tmp_path_factory, monkeypatch):
    """Return a Download of a file in `tmp_path`, from a loopback server into an empty cache."""
    monkeypatch.setenv("PSEUDOSIG_CACHE", str(tmp_path_factory.mktemp("empty")))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), functools.partial(RequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield lambda name, sha256=None: Download(name, f"http://127.0.0.1:{server.server_port}/{name}", sha256)
        server.shutdown()


@needs_qm9pack
def test_qm9_matches_reference_arrays(shared):
    actual = sources.load_molecules("qm9")
    expected = np.load(shared / "data/qm9.npz")
    assert list(actual.ids) == [f"gdb_{index}" for index in expected["id"]]
    assert np.array_equal(actual.sizes, expected["N"]) and np.array_equal(actual.numbers, expected["Z"])
    assert np.array_equal(actual.positions.astype(np.float32), expected["R"])
    assert list(actual.labels) == ["homo", "lumo", "gap", "u0", "mu", "alpha"]
    for name, label in actual.labels.items():
        np.testing.assert_allclose(label.values, expected[name], rtol=1e-12)


@needs_qm9pack
def test_qm9_is_valid_and_contains_sample(assert_molecules_equal):
    molecules = sources.load_molecules("qm9")
    sample = sources.load_molecules("qm9-sample")
    assert not geometry_validation.find_geometry_errors(molecules, *np.zeros((2, len(molecules)), bool))
    indices = {name: index for index, name in enumerate(molecules.ids)}
    assert_molecules_equal(sample, molecules.take(np.array([indices[name] for name in sample.ids])), 1e-6)


def test_cache_is_rebuilt_when_source_changes(make_download, write_file, monkeypatch):
    header = ",".join(["Index", "Elements", "XYZ_Ang", *(column for column, _ in qm9.LABELS.values())])
    monkeypatch.setattr(qm9, "MOLECULE_COUNT", 1)
    for mu in (1, 22):
        table = write_file("part.csv", f"{header}\n1,\"['H','H']\",\"[[0,0,0],[0,0,0.7]]\",0,0,0,0,{mu},0\n")
        monkeypatch.setattr(qm9, "find_packaged_tables", lambda table=table: [table])
        assert sources.load_molecules("qm9").labels["mu"].values == [mu]


def test_downloaded_qm9_is_sorted_filtered_and_checksummed(
    make_download,
    sample_molecules,
    format_raw_qm9,
    write_file,
    run_prepare,
    get_prepare_error,
    monkeypatch,
    assert_molecules_equal,
):
    for index in range(len(sample_molecules)):
        write_file(f"raw/{99 - index}.xyz", format_raw_qm9(sample_molecules, index))
    with open(shutil.make_archive("raw", "bztar", "raw"), "rb") as archive:  # noqa: PTH123
        sha256 = hashlib.file_digest(archive, "sha256").hexdigest()
    write_file(
        "excluded.txt",
        f"List of 2 molecules\n=====\n  {sample_molecules.ids[0][4:]}   C  C\n{sample_molecules.ids[1][4:]}   N  N\n",
    )
    monkeypatch.setattr(qm9, "find_packaged_tables", list)
    monkeypatch.setattr(qm9, "MOLECULE_COUNT", 18)
    monkeypatch.setattr(qm9, "UNCHARACTERIZED", make_download("excluded.txt"))
    monkeypatch.setattr(qm9, "ARCHIVE", make_download("raw.tar.bz2", "0" * 64))
    assert "does not match" in get_prepare_error("qm9")
    monkeypatch.setattr(qm9, "ARCHIVE", make_download("raw.tar.bz2", sha256))
    assert_molecules_equal(run_prepare("qm9"), sample_molecules.take(np.arange(2, 20)), 1e-9)


@pytest.fixture
def pc9_directory(format_xyz, write_file):
    for index, name in enumerate(["H2O", "CH3", "O2"], start=1):
        atoms = ase.build.molecule(name)
        comment = f"PubChemQS {index} 0.0 0.0 0.0 0.0 0.0 -0.25 0.0 0.3 0.0 0.0 -76.0 0.0 0.0 0.0 0.0"
        write_file(
            f"PC9_data/XYZ/{index:09}.xyz",
            format_xyz(atoms.numbers, atoms.positions, comment) + "5.0\nO\tO\nInChI=1S\n",
        )
    write_file("PC9_data/MODEL.xyz", "number of atoms\nproperties\n")


@pytest.mark.parametrize("listing", ["000000002.xyz\n000000003.xyz\n", "1 triplets\n3 [O][O]\nRadicals\n2\t2\n"])
def test_pc9_download_is_cached_with_multiplicities(
    listing, pc9_directory, make_download, write_file, run_prepare, monkeypatch, tmp_path
):
    write_file("PC9_data/List_Radicals_Triplets.txt", listing)
    shutil.make_archive("pc9", "zip", base_dir="PC9_data")
    monkeypatch.setattr(pc9, "ARCHIVE", make_download("pc9.zip"))
    molecules = run_prepare("pc9")
    assert list(molecules.multiplicity) == list(run_prepare("PC9_data/XYZ").multiplicity) == [1, 2, 3]
    assert np.isnan(molecules.labels["lumo"].values).all()
    (tmp_path / "pc9.zip").unlink()
    assert len(sources.load_molecules("pc9")) == 3


def test_pc9_without_spin_list_warns(pc9_directory, run_prepare):
    assert list(run_prepare("PC9_data").multiplicity) == [1, 2, 1]
    assert "triplets are stored as singlets" in run_prepare.output


def test_real_pc9_files_download(shared, make_download, run_prepare, monkeypatch):
    shutil.make_archive("pc9", "zip", shared / "samples/pc9_raw")
    monkeypatch.setattr(pc9, "ARCHIVE", make_download("pc9.zip"))
    assert len(run_prepare("pc9")) == 12


@pytest.mark.parametrize(
    ("name", "cause"), [("absent.zip", "404"), ("page.html", "not a zip"), ("accepted.zip", "response was empty")]
)
def test_failed_download_names_cause_and_leaves_no_file(
    name, cause, make_download, write_file, get_prepare_error, monkeypatch
):
    write_file("page.html", "<html>Please wait</html>")
    monkeypatch.setattr(pc9, "ARCHIVE", make_download(name))
    message = get_prepare_error("pc9")
    assert cause in message
    assert f"Fetch {pc9.ARCHIVE.url}" in message and f"pseudosig prepare {name} -o pc9.h5" in message
    assert [path.suffix for path in get_cache_directory().rglob("*") if path.is_file()] in ([], [".lock"])


def test_unknown_source_error_lists_named_sets(get_prepare_error):
    assert "qm9, pc9, qm9-sample" in get_prepare_error("qm8")


def test_named_set_takes_precedence_over_directory(cli):
    Path("qm9-sample").mkdir()
    assert json.loads(cli("info", "qm9-sample", "--json").stdout)["molecules"] == 4000
