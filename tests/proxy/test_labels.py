import hashlib
import sqlite3
import time
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from ase import Atoms

from pseudosig_cli import events
from pseudosig_cli.data.io import sources
from pseudosig_cli.proxy import xtb, xtb_cache
from pseudosig_cli.proxy.labels import MOLECULE_COLUMNS, compute_xtb_labels
from pseudosig_cli.tblite_loader import link_tblite_to_openblas

link_tblite_to_openblas()
TBLite = pytest.importorskip("tblite.ase").TBLite


def test_labels_are_cached_by_content_and_failures_are_counted(monkeypatch, tmp_path):
    monkeypatch.setenv("PSEUDOSIG_CACHE", str(tmp_path))
    molecules = sources.load_molecules("qm9-sample").take(np.arange(12))
    molecules = replace(molecules, multiplicity=np.array([2] + [1] * 11, np.int16))
    first, attempted_count = compute_xtb_labels(molecules, np.arange(12))
    assert (attempted_count, first.valid_mask.tolist()) == (12, [False] + [True] * 11)

    monkeypatch.setattr(xtb, "run_calculation", lambda *_: None)
    again, _ = compute_xtb_labels(molecules.take(np.arange(12)[::-1]), np.arange(12))
    np.testing.assert_array_equal(again.molecules[::-1], first.molecules)
    moved, _ = compute_xtb_labels(replace(molecules, positions=molecules.positions * 1.01), np.arange(12))
    assert not moved.valid_mask.any()


def test_interrupted_labeling_resumes_from_cache(monkeypatch, tmp_path):
    molecules = sources.load_molecules("qm9-sample")
    indices = np.arange(60)
    done = []
    calls = []
    expected, _ = compute_xtb_labels(molecules, indices)
    monkeypatch.setenv("PSEUDOSIG_CACHE", str(tmp_path))
    monkeypatch.setattr("pseudosig_cli.proxy.labels.SECONDS_PER_COMMIT", 0.01)
    monkeypatch.setattr("pseudosig_cli.proxy.labels.get_core_count", lambda: 2)

    def interrupt(progress):
        done.append(progress.done)
        if progress.done >= 20:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), events.register_listener(interrupt):
        compute_xtb_labels(molecules, indices)
    calculate = xtb.run_calculation
    monkeypatch.setattr(xtb, "run_calculation", lambda *molecule: calls.append(molecule) or calculate(*molecule))
    resumed, _ = compute_xtb_labels(molecules, indices)
    assert 0 < len(calls) == len(indices) - done[-1]
    np.testing.assert_array_equal(resumed.molecules, expected.molecules)


def test_auxiliary_methods_follow_mask():
    molecules = sources.load_molecules("qm9-sample").take(np.arange(8))
    proxy, _ = compute_xtb_labels(molecules, np.arange(8), auxiliary_mask=np.arange(8) % 4 == 0)
    lumo = proxy.molecules[:, MOLECULE_COLUMNS.index(("GFN1", "lumo"))]
    assert np.flatnonzero(np.isfinite(lumo)).tolist() == [0, 4]
    fifth = molecules.take(np.array([4]))
    assert lumo[4] == pytest.approx(xtb.run_calculation("GFN1", fifth.numbers, fifth.positions, 0, 1)[0][1])
    assert lumo[4] != pytest.approx(proxy.molecules[4, MOLECULE_COLUMNS.index(("GFN2", "lumo"))], abs=0.01)


def test_solvation_energy_matches_tblite_calculator():
    molecules = sources.load_molecules("qm9-sample").take(np.arange(2))
    labels, _ = compute_xtb_labels(molecules, np.arange(2), solvation_mask=np.array([False, True]))
    second = molecules.take(np.array([1]))
    gas, water = (
        Atoms(second.numbers, second.positions, calculator=TBLite(verbosity=0, **options)).get_potential_energy()
        for options in ({}, {"solvation": ("alpb", "water")})
    )
    assert abs(water - gas) > 0.05
    np.testing.assert_allclose(labels.solvation_energy, [np.nan, water - gas], atol=5e-3)


@pytest.mark.parametrize("damage", ["truncated", "header", "page", "record"])
def test_corrupt_cache_is_rebuilt(monkeypatch, tmp_path, damage):
    monkeypatch.setenv("PSEUDOSIG_CACHE", str(tmp_path))
    molecules = sources.load_molecules("qm9-sample").take(np.arange(12))
    expected, _ = compute_xtb_labels(molecules, np.arange(12))
    (path,) = tmp_path.glob("xtb-*.sqlite")
    content = path.read_bytes()
    if damage == "record":
        with closing(sqlite3.connect(path)) as cache, cache:
            cache.execute("UPDATE labels SET record = substr(record, 1, 51)")
    else:
        damaged = {"truncated": content[:9000], "header": b"x" * 20 + content[20:]}
        path.write_bytes(damaged.get(damage, content[:8192] + b"x" * 4096 + content[12288:]))
    np.testing.assert_array_equal(compute_xtb_labels(molecules, np.arange(12))[0].molecules, expected.molecules)
    monkeypatch.setattr(xtb, "run_calculation", lambda *_: None)
    assert compute_xtb_labels(molecules, np.arange(12))[0].valid_mask.all()


def test_cache_keys_change_only_for_lanthanides():
    def compute_released_key(molecule):
        parts = molecule.numbers, molecule.positions, molecule.charge, molecule.multiplicity
        return hashlib.blake2b(b"".join(part.tobytes() for part in parts), digest_size=16, person=b"GFN2").digest()

    organic = sources.load_molecules("qm9-sample").take(np.arange(1))
    europium = replace(organic, numbers=np.r_[np.uint8(63), organic.numbers[1:]])
    assert xtb_cache.compute_key(organic, "GFN2", 0) == compute_released_key(organic)
    assert xtb_cache.compute_key(europium, "GFN2", 0) != compute_released_key(europium)


def test_deadline_skips_long_calculations_but_not_required_or_cached_ones(monkeypatch, tmp_path):
    monkeypatch.setenv("PSEUDOSIG_CACHE", str(tmp_path))
    monkeypatch.setattr("pseudosig_cli.proxy.labels.estimate_xtb_seconds", lambda sizes: np.full(len(sizes), 1e6))
    molecules = sources.load_molecules("qm9-sample").take(np.arange(6))
    deadline = time.monotonic() + 1e4
    assert compute_xtb_labels(molecules, np.arange(6), deadline=deadline)[1] == 0
    labels, attempted_count = compute_xtb_labels(molecules, np.arange(6), min_count=3, deadline=0)
    assert (attempted_count, labels.valid_mask.sum()) == (3, 3)
    assert compute_xtb_labels(molecules, np.arange(3), deadline=deadline)[1] == 3


@pytest.mark.parametrize("seconds_per_commit", [0.003, 1])
def test_identical_molecules_are_calculated_once(monkeypatch, tmp_path, seconds_per_commit):
    monkeypatch.setenv("PSEUDOSIG_CACHE", str(tmp_path))
    monkeypatch.setattr("pseudosig_cli.proxy.labels.SECONDS_PER_COMMIT", seconds_per_commit)
    calls = []
    calculate = xtb.run_calculation
    monkeypatch.setattr(xtb, "run_calculation", lambda *molecule: calls.append(molecule) or calculate(*molecule))
    rows = np.r_[np.repeat(np.arange(3), 8), np.arange(3)]
    labels, _ = compute_xtb_labels(sources.load_molecules("qm9-sample").take(rows), np.arange(len(rows)))
    assert len(calls) == 3
    assert labels.valid_mask.all()
    np.testing.assert_array_equal(labels.molecules, labels.molecules[-3:][rows])


def test_worker_processes_match_threads(monkeypatch, tmp_path):
    molecules = sources.load_molecules("qm9-sample").take(np.arange(6))
    masks = dict.fromkeys(("auxiliary_mask", "solvation_mask"), np.ones(6, bool))
    expected, _ = compute_xtb_labels(molecules, np.arange(6), **masks)
    monkeypatch.setenv("PSEUDOSIG_CACHE", str(tmp_path))
    monkeypatch.setattr("pseudosig_cli.worker_pool.MAX_IN_PROCESS_SECONDS", 0)
    monkeypatch.setattr(xtb, "run_calculation", None)  # only this process sees the patch
    labels, _ = compute_xtb_labels(molecules, np.arange(6), **masks)
    for name, array in vars(expected).items():
        np.testing.assert_array_equal(getattr(labels, name), array)
