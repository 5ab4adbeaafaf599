"""Real files from chemists' programs are read as `expected.json` specifies."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from pseudosig_cli.data.chemistry import format_formula
from pseudosig_cli.data.io import sources

EXPECTED_PATH = Path(__file__).parents[3] / "shared/samples/expected.json"
CASES = json.loads(EXPECTED_PATH.read_text()) if EXPECTED_PATH.exists() else {}
PREFIXES_WITHOUT_UNITS = ("extxyz/", "gdb9/", "sdf/", "csv/")
CAUSES = {"SMILES": "SMILES", "label table": "--labels-from", "periodic": "periodic", "2D": "2D"}
HARTREE = 27.211386245988


def get_options(name, shared):
    labels = CASES[name].get("labels", {}) if name.startswith(PREFIXES_WITHOUT_UNITS) else {}
    table = ["--labels-from", shared / "samples" / f"{name}.csv"] if name.startswith("gdb9") else []
    return table + [f"--label={key}:{label['unit']}" for key, label in labels.items()]


def assert_matches_case(molecules, case):
    assert len(molecules) == case["molecules"]
    indices = range(len(case["atoms"]))
    assert [format_formula(molecules.numbers[molecules.molecule_indices == index]) for index in indices] == case[
        "formulas"
    ]
    for key, label in case.get("labels", {}).items():
        unit, factor = ("eV", HARTREE) if label["unit"] == "hartree" else (label["unit"], 1)
        assert molecules.labels[key].unit == unit
        np.testing.assert_allclose(molecules.labels[key].values[indices] / factor, label["values"], rtol=0, atol=1e-8)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case["outcome"] == "read"])
def test_sample_is_read(name, shared, run_prepare):
    assert_matches_case(run_prepare(shared / "samples" / name, *get_options(name, shared)), CASES[name])


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case["outcome"] == "refuse"])
def test_sample_is_refused_for_its_cause(name, shared, get_prepare_error):
    cause = next(word for start, word in CAUSES.items() if CASES[name]["why"].startswith(start))
    assert cause in get_prepare_error(shared / "samples" / name)


def test_smiles_table_embeds_with_its_labels(shared, run_prepare):
    name = "csv/qm9.csv"
    assert_matches_case(run_prepare(shared / "samples" / name, "--embed", *get_options(name, shared)), CASES[name])


def test_only_the_collapsed_didgen_molecule_is_invalid(shared, run_prepare):
    assert len(run_prepare(shared / "data/didgen_ood.extxyz", "--skip-invalid")) == 1438
    assert "(didgen_604): atoms 5 (N) and 7 (C) overlap" in run_prepare.output


@pytest.mark.parametrize("name", ["metals", "nmr"])
def test_benchmark_geometries_are_valid(name, shared):
    assert len(sources.load_molecules(shared / f"benchmarks/{name}.train.extxyz.gz")) == 500


def test_sdf_charge_is_sum_of_formal_charges(shared):
    assert set(sources.load_molecules(shared / "samples/sdf/cdk2.sdf").charge) == {-1, 0, 1}


@pytest.mark.parametrize("name", ["gaussian/water_ccsdt.log", "orca/water_ccsd_t.out"])
def test_energy_and_orbitals_each_keep_their_level(name, shared, run_prepare):
    labels = run_prepare(shared / "samples" / name).labels
    assert (labels["energy"].level, labels["homo"].level) == ("CCSD(T)/STO-3G", "HF/STO-3G")


def test_one_label_cannot_mix_levels(shared, get_prepare_error, run_prepare):
    directory = shared / "samples/gaussian"
    assert "mixes levels of theory: B3LYP/STO-3G" in get_prepare_error(directory)
    assert (
        len(run_prepare(directory / "dvb_ir.out", directory / "dvb_nmr.log", shared / "samples/orca/dvb_sp.out")) == 3
    )


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("gaussian/water_ccsdt.log", " Normal termination", " Error termination", "terminate"),
        ("gaussian/water_ccsdt.log", "(Normal termination.*)", r"\1\n Link1:  Proceeding", "terminate"),
        ("gaussian/water_ccsdt.log", " SCF Done", " >>> Convergence criterion not met.\n SCF Done", "converge"),
        ("gaussian/water_ccsdt.log", " SCF Done", " Optimization stopped.\n SCF Done", "converge"),
        ("orca/water_ccsd_t.out", "ORCA TERMINATED NORMALLY", "", "terminate"),
        ("orca/water_ccsd_t.out", "SCF CONVERGED", "SCF NOT CONVERGED", "converge"),
    ],
)
def test_crashed_or_unconverged_job_is_refused(name, old, new, cause, shared, write_file, get_prepare_error):
    text = (shared / "samples" / name).read_text()
    assert f"did not {cause}" in get_prepare_error(write_file("job.out", re.sub(old, new, text)))


def test_unrestricted_orca_job_gives_the_frontier_of_both_spins(shared, write_file, run_prepare):
    def spin(title, levels):
        rows = "".join(f"{n:4}   {occ:.4f} {e:14.6f} {e * HARTREE:14.4f}\n" for n, (occ, e) in enumerate(levels))
        ending = "*Only the first 10 virtual orbitals were printed.\n\n"
        return f"{'':17}SPIN {title} ORBITALS\n  NO   OCC          E(Eh)            E(eV)\n{rows}{ending}"

    up, down = spin("UP", [(1, -0.6), (1, -0.4), (0, 0.3)]), spin("DOWN", [(1, -0.5), (0, -0.1), (0, 0.4)])
    text = (shared / "samples/orca/water_ccsd_t.out").read_text()
    labels = run_prepare(write_file("job.out", f"{text}\nORBITAL ENERGIES\n-----\n{up}{down}")).labels
    assert [labels[key].values[0] / HARTREE for key in ("homo", "lumo")] == pytest.approx([-0.4, -0.1])
