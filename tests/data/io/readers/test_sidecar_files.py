import shutil
import tarfile

import pytest

from pseudosig_cli.data.io.readers.sidecar_files import LOOKAHEAD_RECORDS

EXPECTED_STATES = {"cation": (1, 2), "neutral": (0, 1), "quartet": (-1, 4), "triplet": (0, 3)}


@pytest.fixture
def benchmark_directory(format_water, write_file, tmp_path):
    for name, (charge, multiplicity) in EXPECTED_STATES.items():
        write_file(f"set/{name}/{name}.xyz", format_water())
        if charge:
            write_file(f"set/{name}/.CHRG", f" {charge:+}\r\n")
        if multiplicity > 2:
            write_file(f"set/{name}/.UHF", f"{multiplicity - 1}\n")
    return tmp_path / "set"


def get_states(molecules):
    return dict(zip(molecules.ids, zip(molecules.charge, molecules.multiplicity, strict=True), strict=True))


def write_reversed_tar(directory):
    with tarfile.open(directory.with_suffix(".tar"), "w") as archive:
        for path in sorted(directory.rglob("*"), reverse=True):
            archive.add(path, path.relative_to(directory), recursive=False)
    return directory.with_suffix(".tar")


@pytest.mark.parametrize(
    "get_sources",
    [
        lambda directory: [directory],
        lambda directory: directory.glob("*/*.xyz"),
        lambda directory: [shutil.make_archive(directory, "zip", directory)],
        lambda directory: [shutil.make_archive(directory, "gztar", directory)],
        lambda directory: [write_reversed_tar(directory)],
    ],
    ids=["directory", "files", "zip", "tar", "reversed-tar"],
)
def test_state_files_apply_to_their_directory(get_sources, benchmark_directory, run_prepare):
    assert get_states(run_prepare(*get_sources(benchmark_directory))) == EXPECTED_STATES


def test_state_file_in_working_directory_skips_caches(format_water, write_file, run_prepare, tmp_path):
    run_prepare(write_file("w.xyz", format_water()))
    (tmp_path / "out.h5").rename(tmp_path / "neutral.h5")
    write_file(".CHRG", "1")
    assert list(run_prepare("neutral.h5", "w.xyz").charge) == [0, 1]


def test_conflict_names_state_file(benchmark_directory, get_prepare_error):
    message = get_prepare_error(benchmark_directory, "--charge", 0)
    assert "cation/.CHRG gives charge 1, but --charge gives charge 0" in message


def test_state_file_beyond_lookahead_is_refused(benchmark_directory, format_water, write_file, get_prepare_error):
    write_file("set/cation/cation.xyz", format_water() * (LOOKAHEAD_RECORDS + 1))
    assert "cation/.CHRG comes after" in get_prepare_error(write_reversed_tar(benchmark_directory))
