import numpy as np


def test_npz_round_trip(sample_molecules, tmp_path, run_prepare, get_prepare_error):
    expected = sample_molecules.select_labels("homo")
    arrays = {"N": expected.sizes, "Z": expected.numbers, "R": expected.positions}
    np.savez(tmp_path / "m.npz", id=expected.ids.astype(str), homo=expected.labels["homo"].values, **arrays)
    molecules = run_prepare("m.npz", "--label", "homo:eV")
    assert molecules.compute_fingerprint() == expected.compute_fingerprint()
    assert list(molecules.ids) == list(expected.ids)
    np.savez(tmp_path / "short.npz", **arrays | {"N": expected.sizes[1:]})
    assert "inconsistent shapes" in get_prepare_error("short.npz")


def test_npz_is_not_unpickled(sample_molecules, tmp_path, get_prepare_error):
    class FileCreator:
        def __reduce__(self):
            return open, (str(tmp_path / "created"), "w")

    arrays = {"N": sample_molecules.sizes, "Z": sample_molecules.numbers, "R": sample_molecules.positions}
    np.savez(tmp_path / "m.npz", id=np.array([FileCreator()]), **arrays)
    assert "plain arrays" in get_prepare_error("m.npz")
