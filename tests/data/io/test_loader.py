import pytest

SUFFIXES = "xyz sdf mol2 pdb smi txt csv xlsx npz h5 db json traj tmol gjf log zip tar tgz xyz.bz2"


@pytest.mark.parametrize("suffix", SUFFIXES.split())
@pytest.mark.parametrize("content", [b"", b"not a molecule\n", bytes(range(256))], ids=["empty", "text", "binary"])
def test_malformed_file_gives_one_error_with_its_name(suffix, content, write_file, get_prepare_error):
    assert f"malformed.{suffix}" in get_prepare_error(write_file(f"malformed.{suffix}", content))
