"""Directories, archives and compressed files."""

import bz2
import gzip
import io
import lzma
import random
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest

from pseudosig_cli.data.io import limits, sources
from pseudosig_cli.data.io.archives import compression


def write_tar(path, members, mode="w", format=tarfile.GNU_FORMAT):
    with tarfile.open(path, mode, format=format) as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            info.mtime = 1.5
            archive.addfile(info, io.BytesIO(content))
    return path


@pytest.mark.parametrize("archive_format", ["zip", "tar", "gztar", "bztar", "xztar"])
def test_archive_matches_directory(
    archive_format, sample_molecules, format_raw_qm9, write_file, run_prepare, assert_molecules_equal
):
    for index in range(len(sample_molecules)):
        write_file(f"set/part {index // 10}/{index:02}.xyz", format_raw_qm9(sample_molecules, index))
    write_file("set/README.md", "about")
    write_file("set/._00.xyz", b"\0\5\26\7")
    expected = run_prepare("set")
    assert list(expected.ids) == list(sample_molecules.ids)
    assert_molecules_equal(run_prepare(shutil.make_archive("packed", archive_format, base_dir="set")), expected)
    assert "README.md" in run_prepare.output


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT, tarfile.USTAR_FORMAT])
def test_tar_preserves_member_names_and_order(format, format_water, tmp_path, run_prepare):
    rng = random.Random(0)
    names = [rng.choice(["", "deep/" * 25]) + rng.choice("aé") + str(n) for n in range(300)]
    members = {f"{name}.xyz": (format_water() + " " * rng.choice([0, 400, 30_000])).encode() for name in names}
    members |= {
        "large.log": (format_water() + " " * 3 * 2**20).encode(),
        "last.xyz.gz": gzip.compress(format_water().encode()),
    }
    molecules = run_prepare(write_tar(tmp_path / "a.tgz", members, "w:gz", format))
    assert list(molecules.ids) == [name.rpartition("/")[2] for name in names] + ["large", "last"]


@pytest.mark.parametrize(("suffix", "codec"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_compressed_file_is_read_unless_truncated(
    suffix, codec, format_water, write_file, run_prepare, get_prepare_error
):
    compressed = codec.compress(format_water().encode() * 3)
    assert (
        len(run_prepare(write_file(f"w.xyz.{suffix}", compressed)))
        == len(run_prepare(write_file(f"w.log.{suffix}", compressed)))
        == 3
    )
    assert "truncated" in get_prepare_error(write_file(f"w.xyz.{suffix}", compressed[:-6]), "--skip-invalid")


@pytest.mark.parametrize("corrupt", [lambda t: t[:2048], lambda t: t[:2600], lambda t: t[:2048] + b"?" + t[2049:]])
def test_corrupt_tar_is_refused(corrupt, format_water, write_file, tmp_path, get_prepare_error):
    archive = write_tar(tmp_path / "a.tar", {f"{n}.xyz": format_water().encode() for n in range(4)}).read_bytes()
    assert "truncated" in get_prepare_error(write_file("a.tar", corrupt(archive)))


def test_duplicate_stems_are_qualified_by_directory(format_water, write_file, run_prepare):
    write_file("jobs/a/opt.xyz", format_water())
    write_file("jobs/b/opt.xyz", format_water())
    assert list(run_prepare("jobs").ids) == ["a/opt", "b/opt"]


def test_archive_members_are_not_extracted(format_water, tmp_path, run_prepare):
    names = ["../escaped.xyz", str(tmp_path / "absolute.xyz")]
    (tmp_path / "in").mkdir()
    with zipfile.ZipFile(tmp_path / "in/a.zip", "w") as archive:
        for name in names:
            archive.writestr(name, format_water())
    write_tar(tmp_path / "in/a.tar", dict.fromkeys(names, format_water().encode()))
    assert len(run_prepare("in/a.zip", "in/a.tar")) == 4
    assert not [*tmp_path.rglob("*.xyz"), *tmp_path.parent.glob("*.xyz")]


def test_tar_symlink_is_refused(format_water, write_file, tmp_path, get_prepare_error):
    link = tarfile.TarInfo("link.xyz")
    link.type = tarfile.SYMTYPE
    link.linkname = str(write_file("outside.xyz", format_water()))
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.addfile(link)
    assert "is a link" in get_prepare_error("a.tar")


@pytest.mark.parametrize("suffix", ["gz", "bz2"])
def test_prefetch_exits_cleanly_and_reports_truncation(suffix, format_water, write_file, tmp_path, get_prepare_error):
    archive = write_tar(
        tmp_path / f"a.tar.{suffix}", {f"{n}.xyz": format_water().encode() for n in range(4000)}, f"w:{suffix}"
    )
    script = (
        "import sys; from pseudosig_cli.data.io.sources import stream_molecules as s; next(chunks := s(sys.argv[1], 1))"
    )
    process = subprocess.run([sys.executable, "-c", script, archive], capture_output=True, text=True, timeout=60)
    assert (process.returncode, process.stderr) == (0, "")
    assert "truncated" in get_prepare_error(
        write_file(f"truncated.tar.{suffix}", archive.read_bytes()[:-2000]), "--skip-invalid"
    )


def test_decompressed_size_limit(write_file, tmp_path, get_prepare_error, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNPACKED_BYTES", 2**20)
    blank_lines = (b" " * 999 + b"\n") * 4000
    for name in ("a.zip", "a.npz"):
        with zipfile.ZipFile(tmp_path / name, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("a.xyz", blank_lines)
    write_tar(tmp_path / "a.tbz2", {"a.xyz": blank_lines}, "w:bz2")
    for path in ("a.zip", "a.npz", "a.tbz2", write_file("a.xyz.gz", gzip.compress(blank_lines))):
        assert "unpacks to more than the limit" in get_prepare_error(path, "--skip-invalid")


def test_line_length_limit(write_file, get_prepare_error):
    assert "line is over the limit" in get_prepare_error(write_file("a.xyz", b"1" * (limits.MAX_LINE_LENGTH + 2**22)))


@pytest.mark.parametrize("name", ["a.xyz", "a.sdf"])
def test_blank_line_count_limit(name, write_file, get_prepare_error):
    assert "limit of 500,000 lines" in get_prepare_error(write_file(name, b"\n" * 2**20))


def test_stream_yields_chunks_lazily(format_water, write_file):
    chunks = sources.stream_molecules(write_file("w.xyz", format_water() * 7 + "3\n"), size=3)
    assert [list(next(chunks).ids) for _ in range(2)] == [["w:1", "w:2", "w:3"], ["w:4", "w:5", "w:6"]]


def test_line_endings_and_characters_span_blocks(format_water, write_file, monkeypatch):
    monkeypatch.setattr("pseudosig_cli.data.io.archives.entry.BLOCK_SIZE", 1)
    assert list(sources.load_molecules(write_file("w.xyz", 2 * format_water("id=é").replace("\n", "\r\n"))).ids) == [
        "é",
        "é",
    ]


@pytest.mark.parametrize("prefetch", [False, True])
def test_decompressed_stream_seeks_to_start(prefetch):
    content = random.Random(0).randbytes(5 * 2**20)
    compressed = io.BytesIO(gzip.compress(content, 1))
    with compression.open_decompressed("a.gz", compressed, len(content), ".gz", prefetch=prefetch) as stream:
        assert stream.read(4 * 2**20) == content[: 4 * 2**20]
        stream.seek(0)
        assert stream.read() == content


def test_modified_file_is_reloaded(format_water, write_file):
    assert [sources.load_molecules(write_file("w.xyz", format_water(f"id={name}"))).ids[0] for name in "ab"] == [
        "a",
        "b",
    ]


@pytest.mark.parametrize("archive_format", ["zip", "gztar"])
def test_hidden_directories_and_nested_archives_are_ignored(
    archive_format, format_water, write_file, tmp_path, run_prepare
):
    write_file("set/w.xyz", format_water())
    write_file("set/.ipynb_checkpoints/w-checkpoint.xyz", format_water())
    write_file("old/job.log", " Entering Gaussian System\n")
    shutil.make_archive(tmp_path / "set/old", "gztar", tmp_path / "old")
    for source in (tmp_path / "set", shutil.make_archive(tmp_path / "packed", archive_format, tmp_path / "set")):
        assert list(run_prepare(source).ids) == ["w"]
        assert "old.tar.gz" in run_prepare.output
