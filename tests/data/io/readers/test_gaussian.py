"""Gaussian logs, built from the sections that the program prints."""

import ase.build
import ase.units
import numpy as np
import pytest

HARTREE = ase.units.Hartree
WATER = ase.build.molecule("H2O")
RULE = " " + "-" * 69 + "\n"
ORBITALS = " Alpha  occ. eigenvalues -- -101.52000-100.01000  -0.52000  -0.37000  -0.29000\n"
ORBITALS += " Alpha virt. eigenvalues --    0.06000   0.15000**********\n"


def format_orientation(scale=1.0, extra_rows=()):
    rows = [(number, 0, *position * scale) for number, position in zip(WATER.numbers, WATER.positions, strict=True)]
    lines = "".join(
        f"{index:7}{number:11}{atom_type:12}    {x:12.6f}{y:12.6f}{z:12.6f}\n"
        for index, (number, atom_type, x, y, z) in enumerate([*rows, *extra_rows], start=1)
    )
    return f"{'Standard orientation:':>46}\n{RULE} Center Atomic Atomic\n Number Number Type\n{RULE}{lines}{RULE}"


def format_scf(energy, method="RB3LYP", basis="6-31G(d)", electron_count=5):
    return (
        f" Standard basis: {basis} (6D, 7F)\n{electron_count:6} alpha electrons {electron_count:8} beta electrons\n"
        f" SCF Done:  E({method}) =  {energy}     A.U. after   10 cycles\n"
    )


def format_step(route, *sections, state="0 Multiplicity = 1"):
    wrapped = "".join(f" {route[start : start + 70]}\n" for start in range(0, len(route), 70))
    header = f"{RULE}{wrapped}{RULE} Charge = {state:>2}\n"
    return f"{header}{''.join(sections)} Normal termination of Gaussian 16 at Mon Jan  4 2027.\n"


@pytest.fixture
def write_log(write_file):
    return lambda *steps, name="job.log": write_file(name, " Entering Gaussian System, Link 0=g16\n" + "".join(steps))


def get_hartree(molecules, name="energy"):
    return pytest.approx(list(molecules.labels[name].values / HARTREE), abs=2e-6)


GEOMETRY = format_orientation()
SCF = format_scf(-76.4)
HF = format_scf(-76.0, "RHF")
MP2 = " E2 =    -0.2000000000D+00 EUMP2 =    -0.76200000000000D+02\n"
MP4 = MP2 + " E3= -0.1D-01  EUMP3= -0.7621D+02\n E4(DQ)= -0.1D-02  UMP4(DQ)= -0.76211D+02\n"
MP4 += " E4(SDQ)= -0.2D-02  UMP4(SDQ)= -0.76212D+02\n"
CCSD = MP4 + " DE(Corr)= -0.21 E(CORR)=  -76.21  Delta=-1D-03\n DE(Corr)= -0.22 E(CORR)=  -76.22  Delta=-1D-08\n"
EXCITED_STATE = " Excited State   1:  Singlet-B1  8.1 eV\n Total Energy, E(TD-HF/TD-DFT) =  -76.1\n"
Z_AMPLITUDES = " EOM-CCSD Z-AMPLITUDE ITERATIONS\n Wavefunction amplitudes converged. E(Corr)=  -75.9\n"
WRAPPED_ARCHIVE = " 1\\1\\GINC-A\\SP\\\\HF=-76.0000000\\\n CCSD(T)=-76.2\n 300000\\\\@\n"
G2 = " G1(0 K)=   -76.328 G1 Energy=  -76.325\n G2(0 K)=   -76.332 G2 Energy=  -76.329\n G2MP2(0 K)=  -76.33\n"


@pytest.mark.parametrize(
    ("route", "body", "energy", "level"),
    [
        ("b3lyp/6-31g* td", SCF + EXCITED_STATE, -76.4, "B3LYP/6-31G(D)"),
        ("pm6", format_scf("-0.854000000000E-01", "RPM6", "VSTO-6G"), -0.0854, "PM6/VSTO-6G"),
        ("mp2/6-31g* pop=full", HF + MP2, -76.2, "MP2/6-31G(D)"),
        ("mp2(full)/6-31g*", HF + MP2, -76.2, "MP2=FULL/6-31G(D)"),
        ("romp2/6-31g*", format_scf(-76.0, "ROHF") + " E(2)= -0.2D+00 E(MP2)= -0.762D+02\n", -76.2, "MP2/6-31G(D)"),
        ("mp4(sdq)/6-31g*", HF + MP4, -76.212, "MP4(SDQ)/6-31G(D)"),
        ("ccsd/6-31g*", HF + CCSD, -76.22, "CCSD/6-31G(D)"),
        ("qcisd/6-31g*", HF + CCSD, -76.22, "QCISD/6-31G(D)"),
        ("eomccsd/6-31g*", HF + CCSD + Z_AMPLITUDES, -76.22, "CCSD/6-31G(D)"),
        ("ccsd(t)/6-31g*", HF + CCSD + " CCSD(T)= -0.7623D+02\n" + WRAPPED_ARCHIVE, -76.23, "CCSD(T)/6-31G(D)"),
        ("b2plyp", format_scf(-76.3, "RB2PLYP") + " E2(B2PLYP) = -0.5D-01 E(B2PLYP) = -0.7635D+02\n", -76.35, None),
        ("g2", HF + MP2 + " E(QCISD(T))=  -76.27 DE(MP2)=  -0.01\n" + G2, -76.332, "G2 at 0 K"),
        ("b3lyp/6-31g* scf=xqc", " >>> Convergence criterion not met.\n" + format_scf(-76.3) * 3 + SCF, -76.4, None),
        ("b3lyp/6-31g*", " Rotational constants (GHZ): ************ 1.0 1.0\n" + SCF, -76.4, None),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_energy_is_highest_ground_state_result(route, body, energy, level, write_log, run_prepare):
    molecules = run_prepare(write_log(format_step(f"#p {route}", GEOMETRY, body, ORBITALS)))
    assert get_hartree(molecules) == [energy]
    assert level in (None, molecules.labels["energy"].level)
    assert (get_hartree(molecules, "homo"), get_hartree(molecules, "lumo")) == ([-0.29], [0.06])


@pytest.mark.parametrize("route", ["# opt td=(root=1) b3lyp", "# scan b3lyp", "# opt=modredundant freq b3lyp"])
def test_optimization_gives_last_geometry_with_its_ground_state(route, write_log, run_prepare):
    first = format_orientation(1.1) + format_scf(-76.39) + EXCITED_STATE + ORBITALS
    molecules = run_prepare(write_log(format_step(route, first, GEOMETRY, SCF, EXCITED_STATE)))
    assert get_hartree(molecules) == [-76.4]
    np.testing.assert_allclose(molecules.positions, WATER.positions, atol=1e-6)
    assert "homo" not in molecules.labels  # printed only for the first geometry


@pytest.mark.parametrize(
    ("route", "archive"), [("# freq=numer", ""), ("# opt=enonly", " 1\\1\\\\HF=-76.\n 0000000\\@\n")]
)
def test_numerical_displacements_are_ignored(route, archive, write_log, run_prepare):
    displaced = format_orientation(1.01) + format_scf(-75.999, "RHF") + MP2.replace("762", "761")
    molecules = run_prepare(write_log(format_step(f"{route} mp2", GEOMETRY, HF, MP2, displaced, archive)))
    assert get_hartree(molecules) == [-76.2]
    np.testing.assert_allclose(molecules.positions, WATER.positions, atol=1e-6)


@pytest.mark.parametrize("title", ["Counterpoise corrected energy =", "Counterpoise: corrected energy ="])
def test_counterpoise_gives_corrected_energy_and_orbitals_of_complex(title, write_log, run_prepare):
    fragment = " Counterpoise: doing DCBS calculation for fragment   1\n" + format_scf(-75.7, electron_count=4)
    fragment += " Alpha  occ. eigenvalues --  -19.00000  -1.00000  -0.50000  -0.10000\n"
    step = format_step("# b3lyp counterpoise=2", GEOMETRY, SCF, ORBITALS, fragment * 4, f" {title} -76.397\n")
    molecules = run_prepare(write_log(step))
    assert (get_hartree(molecules), get_hartree(molecules, "homo")) == ([-76.397], [-0.29])
    assert molecules.labels["energy"].level == molecules.labels["homo"].level + " counterpoise"


def test_oniom_gives_extrapolated_energy_and_no_orbitals(write_log, run_prepare):
    layers = format_scf(-0.07, "RPM6") + ORBITALS + SCF + ORBITALS
    state = "1 Multiplicity = 2 for low   level calculation on real  system.\n Charge =  0 Multiplicity = 1 for high"
    total = " ONIOM: extrapolated energy =   -76.42\n"
    molecules = run_prepare(write_log(format_step("# oniom(b3lyp/6-31g(d):uff)", GEOMETRY, layers, total, state=state)))
    assert {name: label.level for name, label in molecules.labels.items()} == {"energy": "ONIOM(B3LYP/6-31G(D):UFF)"}
    assert (get_hartree(molecules), molecules.charge, molecules.multiplicity) == ([-76.42], [1], [2])


@pytest.mark.parametrize(("number", "atom_type", "has_basis"), [(0, 0, False), (-1, 0, False), (8, 1000, True)])
def test_ghost_and_dummy_atoms_are_dropped(number, atom_type, has_basis, write_log, run_prepare):
    geometry = format_orientation(extra_rows=[(number, atom_type, 0, 0, 3)])
    molecules = run_prepare(write_log(format_step("# b3lyp nmr", geometry, SCF)))
    assert list(molecules.numbers) == [8, 1, 1]
    assert ("ghost" in molecules.labels["energy"].level) == has_basis


def test_unrestricted_frontier_spans_both_spins_and_skips_natural_orbitals(write_log, run_prepare):
    natural = " Alpha  occ. eigenvalues --    0.00000   0.99000\n Alpha virt. eigenvalues --    0.99000\n Next\n"
    beta = "  Beta  occ. eigenvalues --  -19.00000  -0.25000\n  Beta virt. eigenvalues --   -0.10000\n"
    step = format_step("# ub3lyp pop=nto", GEOMETRY, SCF, natural, ORBITALS, beta, state="1 Multiplicity = 2")
    molecules = run_prepare(write_log(step))
    assert (get_hartree(molecules, "homo"), get_hartree(molecules, "lumo")) == ([-0.25], [-0.1])


def format_solvent(name, model="PCM", radii="UFF", epsilon=2.2):
    return f" Model    : {model}.\n Atomic radii   : {radii}.\n Solvent    : {name}, Eps=   {epsilon} Eps(inf)= 2.0\n"


def test_level_distinguishes_settings_and_survives_generated_step(write_log, run_prepare):
    variants = [
        ("", ""),
        ("EmpiricalDispersion=GD3", ""),
        ("integral=ultrafine scf=(tight,maxcycle=200) geom=connectivity emp=gd3bj", ""),
        ("iop(3/76=1000002000)", ""),
        ("field=x+10", ""),
        ("scrf=(solvent=1,4-dioxane)", format_solvent("1,4-Dioxane")),
        ("scrf=(solvent=1,2-ethanediol)", format_solvent("1,2-EthaneDiol")),
        ("scrf=(cpcm,solvent=1,4-dioxane)", format_solvent("1,4-Dioxane", "C-PCM")),
        ("scrf=(smd,solvent=1,4-dioxane)", format_solvent("1,4-Dioxane", radii="SMD-Coulomb")),
        ("scrf=(solvent=generic,read)", format_solvent("Generic", epsilon=4.0)),
        ("scrf=(solvent=generic,read)", format_solvent("Generic", epsilon=9.0)),
    ]
    generated_route = "#N Geom=AllCheck Guess=TCheck SCRF=Check GenChk RB3LYP/6-31G(d) Freq"
    levels = set()
    for options, solvent in variants:
        steps = [format_step(route, GEOMETRY, solvent, SCF) for route in (f"# opt b3lyp {options}", generated_route)]
        level = run_prepare(write_log(steps[0])).labels["energy"].level
        assert run_prepare(write_log(*steps)).labels["energy"].level == level
        levels.add(level)
    assert len(levels) == len(variants)


def test_last_step_defines_level_without_earlier_settings(write_log, run_prepare):
    first = format_step("# opt b3lyp emp=gd3 scrf", GEOMETRY, format_solvent("Water"), SCF)
    second = format_step("# hf/cc-pvdz geom=check", GEOMETRY, format_scf(-76.02, "RHF", "CC-pVDZ"))
    molecules = run_prepare(write_log(first, second, format_step("# guess=(read,only) pop=nbo", GEOMETRY)))
    assert (get_hartree(molecules), molecules.labels["energy"].level) == ([-76.02], "HF/CC-PVDZ")


def test_steps_with_different_charges_are_separate_molecules(write_log, run_prepare):
    cation = format_step("# b3lyp geom=check", GEOMETRY, format_scf(-75.9, "UB3LYP"), state="1 Multiplicity = 2")
    molecules = run_prepare(write_log(format_step("# b3lyp", GEOMETRY, SCF), cation))
    assert (get_hartree(molecules), list(molecules.charge)) == ([-76.4, -75.9], [0, 1])


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("casscf(4,4)/6-31g*", "", "CASSCF"),
        ("uff", "", "UFF"),
        ("b3lyp bomd", SCF, "BOMD"),
        ("b3lyp td scrf=(externaliteration)", SCF, "EXTERNALITERATION"),
        ("mp2/6-31g*", HF, "no MP2 energy"),
        ("b3lyp counterpoise=2", SCF + " Counterpoise: doing DCBS calculation for fragment 1\n", "counterpoise"),
        ("oniom(b3lyp:pm6)", SCF, "ONIOM"),
        ("oniom(b3lyp:pm6) td", SCF + EXCITED_STATE + " ONIOM: extrapolated energy = -76.1\n", "excited states"),
        ("b3lyp", " O-Bq  0. 0. 3.\n" + SCF, "ghost"),
        ("pbepbe", format_orientation(extra_rows=[(-2, 0, 0, 0, 5)]) + SCF, "periodic"),
        ("b3lyp", " >>> Convergence criterion not met.\n" + SCF, "did not converge"),
        ("b3lyp opt", SCF + " Optimization stopped.\n", "did not converge"),
    ],
    ids=lambda value: value if "\n" not in value else "",
)
def test_uninterpretable_last_step_is_refused_by_name(route, body, cause, write_log, get_prepare_error):
    path = write_log(format_step("# hf", GEOMETRY, HF), format_step(f"# {route}", GEOMETRY, body))
    assert cause in get_prepare_error(path)


@pytest.mark.parametrize("trailer", [" Link1:  Proceeding to internal job step number  2.\n", " Error termination\n"])
def test_incomplete_later_step_is_refused(trailer, write_log, get_prepare_error):
    assert "did not terminate" in get_prepare_error(write_log(format_step("# b3lyp", GEOMETRY, SCF), trailer))
