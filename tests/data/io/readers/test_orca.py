"""ORCA outputs, built from the sections that the program prints."""

import ase.build
import ase.units
import numpy as np
import pytest

HARTREE = ase.units.Hartree
WATER = ase.build.molecule("H2O")


def format_atoms(scale=1.0):
    return "".join(f"  {atom.symbol} {' '.join(f'{x:12.6f}' for x in atom.position * scale)}\n" for atom in WATER)


def format_geometry(scale=1.0, extra_rows=""):
    return f"CARTESIAN COORDINATES (ANGSTROEM)\n{'-' * 33}\n{format_atoms(scale)}{extra_rows}\n"


def format_input(text, bases=("def2-SVP",)):
    lines = "".join(f"|{number:3}> {line}\n" for number, line in enumerate(text.splitlines(), start=1))
    return "".join(f"Your calculation utilizes the basis: {basis} \n" for basis in bases) + lines


def format_energy(energy):
    return f"FINAL SINGLE POINT ENERGY    {energy:.9f}\n"


def format_orbitals(*tables):
    rows = (
        "".join(
            f"{index:4}   {occupation:.4f} {energy:14.6f} 0.0 \n" for index, (occupation, energy) in enumerate(table)
        )
        for table in tables
    )
    footer = "*Only the first 10 virtual orbitals were printed.\n\n"
    return "\nORBITAL ENERGIES\n-----\n" + "".join(f"   SPIN\n  NO   OCC   E(Eh)\n{text}{footer}" for text in rows)


STATE = " Total Charge           Charge          ....    0\n Multiplicity           Mult            ....    1\n"
SCF = format_geometry() + STATE + format_orbitals([(2, -0.5), (2, -0.3), (0, 0.05)])
SINGLE_POINT = SCF + format_energy(-76.3)


@pytest.fixture
def write_output(write_file):
    def write_sections(*sections, name="job.out"):
        return write_file(name, f"  * O   R   C   A *\n{''.join(sections)}  ****ORCA TERMINATED NORMALLY****\n")

    return write_sections


def get_hartree(molecules, name="energy"):
    return pytest.approx(list(molecules.labels[name].values / HARTREE), abs=2e-6)


@pytest.mark.parametrize(
    "excitation",
    ["    DE(CIS) =      0.280000000 Eh (Root  2)\n", "    E(SOC CIS)    =      0.280000000 Eh (SOC Root  1)\n"],
)
def test_tddft_energy_excludes_excitation_and_keeps_dispersion(excitation, write_output, run_prepare):
    job_input = format_input("! B3LYP D4 def2-SVP Opt\n%tddft nroots 3 iroot 2 end")
    first_cycle = format_geometry(1.1) + excitation.replace("0.28", "0.25") + format_energy(-76.0)
    total = f"    E(SCF)  =  -76.3 Eh\n{excitation}    E(tot)  =  -76.02 Eh\nDispersion correction  -0.001\n"
    molecules = run_prepare(write_output(job_input, first_cycle, SCF, total, format_energy(-76.021)))
    assert (get_hartree(molecules), molecules.labels["energy"].level) == ([-76.301], "B3LYP D4/DEF2-SVP")
    np.testing.assert_allclose(molecules.positions, WATER.positions, atol=1e-6)


@pytest.mark.parametrize(("keyword", "method"), [("EOM-CCSD", "CCSD"), ("STEOM-DLPNO-CCSD", "DLPNO-CCSD")])
def test_eom_energy_is_coupled_cluster_ground_state(keyword, method, write_output, run_prepare):
    job_input = format_input(f"! {keyword} def2-SVP\n%mdci nroots 4 end")
    molecules = run_prepare(write_output(job_input, SCF, "E(TOT)      ...    -76.24\n", format_energy(-75.9)))
    assert get_hartree(molecules) == [-76.24]
    assert [molecules.labels[name].level for name in ("energy", "homo")] == [f"{method}/DEF2-SVP", "HF/DEF2-SVP"]


# The inputs within a group have the same level of theory.
LEVEL_GROUPS = [
    [
        "! B3LYP",
        "! RKS B3LYP TightSCF Opt Freq RIJCOSX def2/J PAL4 # SMD(water)\n%maxcore 100\n%pal nprocs 4 end",
        "!b3lyp\n%scf\n  maxiter 500\nend\n%geom Constraints {B 0 1 C} end end\n%method RunTyp Opt end",
    ],
    ["! B3LYP D3", "! D3BJ\n! B3LYP"],
    ["! B3LYP CPCM(water)"],
    ["! B3LYP SMD(water)", '! B3LYP CPCM(water)\n%cpcm smd true\n SMDsolvent "water" end'],
    ['! B3LYP CPCM\n% cpcm\n smd true\n solvent "ethanol"\nend'],
    ["! B3LYP\n%cpcm epsilon 4 refrac 1.4 end", "! B3LYP\n%cpcm\n refrac 1.4\n epsilon 4\nend"],
    ["! B3LYP\n%cpcm epsilon 9 refrac 1.4 end"],
    ["! B3LYP\n%method ScalHFX = 0.15 end"],
    ["! B3LYP\n%method ScalHFX = 0.25 end"],
    ['! B3LYP\n%basis NewGTO O "def2-TZVP" end end'],
    ['! B3LYP\n%basis NewGTO O "def2-QZVP" end end'],
    ["! B3LYP\n%scf EField 0.0, 0.0, 0.01 end"],
    ["! B3LYP\n%scf EField 0.0, 0.0, 0.02 end"],
    ['! B3LYP\n%pointcharges "a.pc"'],
    ["! HF"],
    ["! CASSCF\n%casscf nel 4 norb 4 end", "%casscf nel 2 norb 2 nroots 1 end"],
    ["! MP2"],
    ["! MP2\n%mp2 DoSCS true end"],
]


def test_level_depends_on_blocks_that_change_energy(write_output, run_prepare):
    levels = [
        {run_prepare(write_output(format_input(text), SINGLE_POINT)).labels["energy"].level for text in group}
        for group in LEVEL_GROUPS
    ]
    assert [group for group in levels if len(group) > 1] == []
    assert len(set.union(*levels)) == len(LEVEL_GROUPS)


FIRST_JOB = "! BP86 def2-SVP Opt\n%tddft nroots 1 end\n"
SECOND_JOB = "! B2PLYP def2-TZVP\n"


@pytest.mark.parametrize(
    ("script", "headers"),
    [
        (f"{FIRST_JOB}$new_job\n{SECOND_JOB}", ["$$$$  JOB NUMBER  1 $$$$\n", "$$$$  JOB NUMBER  2 $$$$\n"]),
        (f"%compound\nNew_Step\n{FIRST_JOB}Step_End\nNew_Step\n{SECOND_JOB}Step_End\nend", None),
        (
            '%compound "steps.cmp" end',
            [f"COMPOUND JOB  1\n{format_input(text, ())}" for text in (FIRST_JOB, SECOND_JOB)],
        ),
    ],
    ids=["new_job", "compound", "compound_file"],
)
def test_last_job_defines_energy_and_level(script, headers, write_output, run_prepare):
    first, second = headers or ["COMPOUND JOB  1\n", "COMPOUND JOB  2\n"]
    sections = first, SCF, "DE(CIS) = 0.2 Eh\n", format_energy(-76.1), second, SINGLE_POINT
    molecules = run_prepare(write_output(format_input(script, ["def2-SVP", "def2-TZVP"]), *sections))
    assert (get_hartree(molecules), molecules.labels["energy"].level) == ([-76.3], "B2PLYP/DEF2-TZVP")


BOHR_TABLE = "CARTESIAN COORDINATES (A.U.)\n-----\n  NO LB      ZA\n"
BOHR_TABLE += "   0 O  8.0000 0\n   1 H  1.0000 0\n   2 H  1.0000 0\n   3 O  0.0000 0\n\n"


@pytest.mark.parametrize(
    ("label", "table", "modifier"),
    [
        ("O:", "", " with ghost basis"),
        ("O", BOHR_TABLE, " with ghost basis"),
        ("DA", "", ""),
        ("Q", "", " with point charges"),
    ],
)
def test_ghost_atoms_and_point_charges_are_dropped(label, table, modifier, write_output, run_prepare):
    geometry = format_geometry(extra_rows=f"  {label}  0.000000  0.000000  3.000000\n")
    molecules = run_prepare(write_output(format_input("! HF"), geometry, table, STATE, format_energy(-76.0)))
    assert (list(molecules.numbers), molecules.labels["energy"].level) == ([8, 1, 1], f"HF/DEF2-SVP{modifier}")


def test_unrestricted_frontier_spans_both_spins(write_output, run_prepare):
    orbitals = format_orbitals([(1, -0.6), (1, -0.4), (0, 0.3)], [(1, -0.5), (0, -0.1), (0, 0.4)])
    molecules = run_prepare(write_output(format_input("! UHF"), SCF, orbitals, format_energy(-76.0)))
    assert (get_hartree(molecules, "homo"), get_hartree(molecules, "lumo")) == ([-0.4], [-0.1])


def test_fractional_occupations_give_no_frontier(write_output, run_prepare):
    orbitals = format_orbitals([(2, -0.6), (1.97, -0.4), (0.03, 0.3), (0, 0.4)])
    assert list(run_prepare(write_output(format_input("! CASSCF"), SCF, orbitals, format_energy(-76))).labels) == [
        "energy"
    ]


def test_minimal_output_takes_geometry_and_state_from_input(write_output, run_prepare):
    job_input = format_input(f"! HF MiniPrint\n* xyz 1 2\n{format_atoms()}*")
    molecules = run_prepare(write_output(job_input, format_energy(-75.6)))
    assert (molecules.charge, molecules.multiplicity) == ([1], [2])
    np.testing.assert_allclose(molecules.positions, WATER.positions, atol=1e-6)


@pytest.mark.parametrize(
    ("text", "body", "cause"),
    [
        ("! QM/XTB B3LYP", SINGLE_POINT, "ONIOM"),
        ("! B3LYP IRC", SINGLE_POINT, "IRC"),
        ("! B3LYP\n%rocis nroots 5 end", SINGLE_POINT, "ROCIS"),
        ("! B3LYP\n%scf BrokenSym 1,1 end", SINGLE_POINT, "BROKENSYM"),
        ("%casscf nel 2 norb 2 nroots 3 end", SINGLE_POINT, "state-averaged"),
        ('%compound "steps.cmp" end', SINGLE_POINT, "compound"),
        ("! HF\n* xyz 0 1\nO: 0.0 0.0 3.0\n*", SINGLE_POINT, "ghost"),
        (f"! HF Opt MiniPrint\n* xyz 0 1\n{format_atoms()}*", format_energy(-76), "geometry"),
        ("! HF Opt", SINGLE_POINT + "OPTIMIZATION CYCLE 2\n" + format_energy(-76.4), "geometry for its last step"),
        ("! HF", SCF + "SCF NOT CONVERGED\n" + format_energy(-76), "did not converge"),
        ("! HF Opt", SINGLE_POINT + "The optimization did not converge\n", "did not converge"),
    ],
    ids=lambda value: value if "\n" not in value else "",
)
def test_uninterpretable_job_is_refused_by_name(text, body, cause, write_output, get_prepare_error):
    assert cause in get_prepare_error(write_output(format_input(text), body))


def test_output_supersedes_xyz_files_of_its_job(write_output, write_file, format_water, run_prepare):
    triplet = SINGLE_POINT.replace("....    1", "....    3")
    write_output(format_input("! B3LYP def2-SVP Opt"), triplet, name="jobs/job.out")
    for name in ("job", "job_trj"):
        write_file(f"jobs/{name}.xyz", format_water("Coordinates from ORCA-job /scratch/job E -76.1"))
    write_file("jobs/other.xyz", format_water("Coordinates from ORCA-job other E -76.2"))
    molecules = run_prepare("jobs")
    assert (list(molecules.multiplicity), get_hartree(molecules)) == ([3, 1], [-76.3, -76.2])
    assert "job_trj.xyz" in run_prepare.output
