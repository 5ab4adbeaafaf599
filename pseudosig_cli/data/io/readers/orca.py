"""ORCA outputs. Only the sections that define the result are parsed, so no other section can cause a failure."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from pseudosig_cli.data.chemistry import ATOMIC_NUMBERS
from pseudosig_cli.data.io.archives import Entry
from pseudosig_cli.data.io.readers.quantum_outputs import (
    CRASHED_MESSAGE,
    GHOST_BASIS,
    UNCONVERGED_MESSAGE,
    Atom,
    JobResult,
    build_missing_error,
    build_unsupported_error,
    find_last,
    split_table,
)
from pseudosig_cli.data.io.records import InvalidRecord, Record

# Patterns for the output.
INPUT_LINE = re.compile(r"\n\| *\d+>(.*)")
JOB_HEADER = re.compile(r"JOB NUMBER +\d+|COMPOUND JOB +\d+")
BASIS = re.compile(r"YOUR CALCULATION UTILIZES THE BASIS: *(\S+)")
STATE = re.compile(r"Total Charge +Charge +\.+ +(-?\d+)\s+Multiplicity +Mult +\.+ +(\d+)")
COORDINATES = re.compile(r"CARTESIAN COORDINATES \(ANGSTROEM\) *\n-+ *\n((?:.*\S.*\n)+)")
COORDINATE_ROW = re.compile(r"\s*(\S+)" + r"\s+([-+]?\d*\.\d+|[-+]?\d+\.)" * 3)
NUCLEAR_CHARGES = re.compile(r"CARTESIAN COORDINATES \(A\.U\.\) *\n.*\n.*\n((?: *\d+ .*\n)+)")
FINAL_ENERGY = re.compile(r"FINAL SINGLE POINT ENERGY +(-?\d+\.\d+)")
EXCITATION_ENERGY = re.compile(r"E\((?:SOC )?CIS\) *= *(-?\d+\.\d+) Eh")  # included in the final energy
COUPLED_CLUSTER_ENERGY = re.compile(r"\nE\(TOT\) +\.+ +(-?\d+\.\d+)")
ORBITAL_TABLES = re.compile(
    r"\nORBITAL ENERGIES *\n-+ *\n((?:.*\n +NO +OCC.*\n(?: *\d+ +\d\.\d+ .*\n)+(?:\*Only.*\n)? *\n?){1,2})"
)
GEOMETRY_STEP = re.compile(r"TRAJECTORY STEP|SCAN STEP|OPTIMIZATION CYCLE")
UNCONVERGED_WAVEFUNCTION = re.compile(r"SCF NOT CONVERGED|not fully converged")

# Patterns for the input, in upper case.
JOB_SEPARATOR = re.compile(r"\$NEW_JOB|\bNEW_?STEP\b")
BLOCK = re.compile(r"(?ms)^\s*% *(\w+)(.*?)(?=^\s*[%!*]|\bSTEP_?END\b|\Z)")
INPUT_COORDINATES = re.compile(r"\* *XYZ .*\n((?:\s*\S+(?:\s+[-+]?\d*\.\d*){3} *\n)+)\s*\*")
INPUT_STATE = re.compile(r"\* *(?:XYZ|INT|GZMT|PDB)\w* +\+?(-?\d+) +(\d+)")
# These jobs have no single ground-state energy, or do not print its geometry, charge and multiplicity.
UNSUPPORTED_KEYWORD = re.compile(
    r"QM/\S+|\S*QMMM|MM|MD|IRC|(?:ZOOM-)?NEB(?:-CI|-IDPP)?|GOAT\S*|DOCK\S*|SOLVATOR|ESD\S*|SURFCROSS\w+|CI-OPT|DELTASCF"
    r"|\S*ADC2|MR(?:CI|ACPF|AQCC|DDCI)\S*|SORCI|\S*ROCIS\S*|NOITER|\S*&\S*"
)
UNSUPPORTED_OPTION = re.compile(r"% *(QMMM|MRCI|ROCIS|MD)\b|\b(BROKENSYM|FLIPSPIN)\b")
EXCITED_STATE_PREFIX = re.compile(r"(?:IP-|EA-|BT-PNO-)*(?:ST)?EOM-")
CORRELATED_KEYWORD = re.compile(r"MP[23]|CCSD|QCISD|CEPA|PT2|PNO$|FROZENCORE")
# Keywords that control the job or its numerical accuracy, and are not part of the level of theory.
CONTROL_KEYWORD = re.compile(
    r"(RO|R|U)(KS|HF)|HF|DFT|SP|\w*OPT(TS|H)?|\w*FREQ|\w*GRAD|(?!CAS)\w*SCF(CONV\d+)?|\w*CONV|\w*PRINT\w*|PAL\d+|\w*GRID\w*"
    r"|(NO)?(USESYM\w*|SYM\w*|AUTOSTART|RI|RI-?J|RIJCOSX|COSX|RI-?JK|RIJONX|RIJDX|SPLIT-RI-J|SOSCF|K?DIIS|TRAH|DAMP|LSHIFT)"
    r"|\S+/(J|JK|C)|AUTOAUX|MOREAD|PMODEL|PATOM|HUECKEL|HCORE|DIRECT|\w*XYZ\w*|KEEP\w+|ANGS|BOHRS|SCANTS|\S*NEB-TS|VPT2"
    r"|\w*POP|NMR|UNO|UCO|NBO|NPA|CHELPG|HIRSHFELD|MBIS|MULLIKEN|LOEWDIN|MAYER|AIM"
)
# The blocks that can change the ground-state energy, each with a pattern for its options that do.
NOT_CONTROL_OPTION = (
    r"(?!MAX|PRINT|RUNTYP|\w*GRID|INTACC|Z_|AUX|DENSITY|NATORB|NROOTS|DO(?:EOM|STEOM|TDM|LEFT|TRIPLET)|SMD)[A-Z_]\w*"
)
LEVEL_OPTIONS = {
    **dict.fromkeys(("METHOD", "BASIS", "REL", "CPCM", "COSMO", "MP2", "MDCI", "AUTOCI"), NOT_CONTROL_OPTION),
    "SCF": r"EFIELD|SMEARTEMP|FRACOCC",
    "CASSCF": r"PTMETHOD|NEVPT2",
}
CORRELATION_BLOCKS = ("MP2", "MDCI", "AUTOCI", "CASSCF")
# A nested block such as NEWGTO ... END, or a key and its value.
OPTION = re.compile(r"\b((?:NEW|ADD|DEL)\w+) +(.*?)\bEND\b|\b(?!END\b)([A-Z_]\w*)[\s=]+((?:, *|\S)+)", re.DOTALL)


class Job(NamedTuple):
    input: str  # upper case, without comments
    output: str
    basis: str


def read_orca(entry: Entry) -> Iterator[Record]:
    """Yield the last result of each distinct formula, charge and multiplicity among the output's jobs."""
    text = entry.read_text() + "\n"
    if "ORCA TERMINATED NORMALLY" not in text.rpartition("FINAL SINGLE POINT ENERGY")[2]:
        raise InvalidRecord(UNCONVERGED_MESSAGE if UNCONVERGED_WAVEFUNCTION.search(text) else CRASHED_MESSAGE)
    if text.rfind("The optimization did not converge") > text.rfind("THE OPTIMIZATION HAS CONVERGED"):
        raise InvalidRecord(UNCONVERGED_MESSAGE)
    results = {}
    for result in map(_parse_job, _split_jobs(text)):
        results[result.charge, result.multiplicity, *sorted(atom[0] for atom in result.atoms)] = result
    return (result.to_record() for result in results.values())


def _split_jobs(text: str) -> Iterator[Job]:
    """Split the jobs of `$new_job` or the steps of `%compound`."""
    header, *outputs = JOB_HEADER.split(text)
    inputs = [_parse_input(output) for output in outputs]  # ORCA 6 repeats the input of each compound step
    if not inputs or not all("!" in job_input for job_input in inputs):
        script = _parse_input(header)
        inputs = JOB_SEPARATOR.split(script)[bool(re.search("% *COMPOUND", script)) :]
    if not outputs:
        outputs = [text]
        inputs = inputs[-1:]
    if len(inputs) != len(outputs):
        raise build_unsupported_error("a compound or multi-job input whose steps do not match the output")
    header_bases = BASIS.findall(header.upper())
    previous_keywords = ""
    for index, (job_input, output) in enumerate(zip(inputs, outputs, strict=True)):
        job_input += "" if "!" in job_input else previous_keywords
        previous_keywords = "".join(f"\n{line}" for line in re.findall("!.*", job_input))
        if len(header_bases) == len(inputs):
            bases = [header_bases[index]]
        else:  # some methods print no basis
            bases = [basis for basis in header_bases if basis in job_input.split()]
        yield Job(job_input, output, ["CUSTOM", *bases, *BASIS.findall(output.upper())][-1])


def _parse_input(output: str) -> str:
    return re.sub(r"(?m)#.*?(#|$)", "", "\n".join(INPUT_LINE.findall(output))).upper()


def _parse_job(job: Job) -> JobResult:
    keywords = set(" ".join(re.findall("!(.*)", job.input)).replace("!", " ").split()) - {job.basis}
    blocks: dict[str, str] = {}
    for name, content in BLOCK.findall(job.input):
        blocks[name] = f"{blocks.get(name, '')} {content}"
    _check_job_type(job, keywords, blocks)

    final_energy = find_last(FINAL_ENERGY, job.output)
    coordinates = final_energy and find_last(COORDINATES, job.output[: final_energy.start()])
    start = coordinates.end() if coordinates else 0
    if not coordinates and not re.search("OPT|SCAN|BOHR|% *PARAS", job.input):  # MiniPrint omits the table
        coordinates = INPUT_COORDINATES.search(job.input)
    state = find_last(STATE, job.output) or INPUT_STATE.search(job.input)
    if not (final_energy and coordinates and state):
        raise build_missing_error("final energy, geometry, charge or multiplicity")
    calculation = job.output[start:]  # at the final geometry
    if GEOMETRY_STEP.search(calculation, endpos=final_energy.start() - start):
        raise build_missing_error("geometry for its last step")
    if UNCONVERGED_WAVEFUNCTION.search(calculation):
        raise InvalidRecord(UNCONVERGED_MESSAGE)

    energy = float(final_energy[1])
    if any(map(EXCITED_STATE_PREFIX.search, keywords)) or "NROOTS" in blocks.get("MDCI", ""):
        if not (ground_state := find_last(COUPLED_CLUSTER_ENERGY, calculation)):
            raise build_unsupported_error("EOM-CCSD without a ground-state energy")
        energy = float(ground_state[1])
    elif excitation := find_last(EXCITATION_ENERGY, job.output[start : final_energy.start()]):
        energy -= float(excitation[1])

    atoms, has_ghost_basis = _parse_atoms(coordinates[1], calculation)
    if not has_ghost_basis and re.search(r"(?m)^\s*[A-Z]{1,2} ?: +[-\d]", job.input):
        raise build_unsupported_error("ghost atoms that the coordinate table does not mark")
    has_point_charges = "POINTCHARGES" in blocks or re.search(r"(?m)^ *(Q|\w+>) ", coordinates[1])
    modifiers = [GHOST_BASIS] * has_ghost_basis + ["with point charges"] * bool(has_point_charges)
    energy_level, orbital_level = _format_levels(job, keywords, blocks, modifiers)
    return JobResult(atoms, state[1], state[2], energy, energy_level, *_parse_orbitals(calculation), orbital_level)


def _check_job_type(job: Job, keywords: set[str], blocks: dict[str, str]) -> None:
    for keyword in sorted(filter(UNSUPPORTED_KEYWORD.fullmatch, keywords)):
        raise build_unsupported_error(f"{keyword} (ONIOM or QM/MM)" if "QM" in keyword else keyword)
    if option := UNSUPPORTED_OPTION.search(job.input):
        raise build_unsupported_error(option[1] or option[2])
    if re.search(r"\bNROOTS[\s=]+(?!1\b)|\b(NROOTS|MULT)[\s=]+\d+ *,", blocks.get("CASSCF", "")):
        raise build_unsupported_error("state-averaged CASSCF")


def _parse_atoms(table: str, following: str) -> tuple[list[Atom], bool]:
    """Return the real atoms of a coordinate table, and whether any ghost atom has basis functions."""
    rows = split_table(table, COORDINATE_ROW)
    bohr_rows = match[1].splitlines() if (match := NUCLEAR_CHARGES.search(following)) else []
    ghost_indices = {index for index, line in enumerate(bohr_rows) if re.match(r" *\d+ +\S+ +0\.0000\b", line)}
    # Dummy atoms, point charges and embedding potentials have labels that are not element symbols.
    elements = [(index, row) for index, row in enumerate(rows) if row[0].rstrip(":") in ATOMIC_NUMBERS]
    atoms = [
        (ATOMIC_NUMBERS[label], x, y, z)
        for index, (label, x, y, z) in elements
        if index not in ghost_indices and not label.endswith(":")
    ]
    return atoms, len(atoms) < len(elements)


def _parse_orbitals(calculation: str) -> tuple[list[float], list[float]]:
    """Return the occupied and virtual energies, or none if occupations are fractional."""
    tables = find_last(ORBITAL_TABLES, calculation)
    rows = re.findall(r"(?m)^ *\d+ +(\d\.\d+) +(-?\d+\.\d+)", tables[1] if tables else "")
    orbitals = [(float(occupation), float(energy)) for occupation, energy in rows]
    if not all(occupation.is_integer() for occupation, _ in orbitals):
        return [], []
    occupied = [energy for occupation, energy in orbitals if occupation]
    return occupied, [energy for occupation, energy in orbitals if not occupation]


def _format_levels(job: Job, keywords: set[str], blocks: dict[str, str], modifiers: list[str]) -> tuple[str, str]:
    """Return the levels of theory of the energy and of the orbitals."""
    methods = {EXCITED_STATE_PREFIX.sub("", keyword) for keyword in keywords if not CONTROL_KEYWORD.fullmatch(keyword)}
    methods = {"D3BJ" if method == "D3" else method for method in methods} | blocks.keys() & {"CASSCF"}
    cpcm = blocks.get("CPCM", "")
    if re.search(r"\bSMD[\s=]+TRUE", cpcm):  # the long form of the keyword SMD(solvent)
        solvent = re.search(r'\b(?:SMD)?SOLVENT[\s=]+"([^"]+)"', cpcm) or re.search(r"CPCM\((\S+)\)", job.input)
        methods = {method for method in methods if not re.match("CPCM|SMD", method)}
        methods.add(f"SMD({solvent[1] if solvent else 'WATER'})")
    elif not re.search("CPCM|SMD|COSMO", job.input) and "CPCM SOLVATION MODEL" in job.output:
        epsilon = re.search(r"Epsilon +\.+ +(\S+)", job.output)  # inherited from an earlier job
        methods.add(f"CPCM(EPSILON={epsilon[1] if epsilon else ''})")

    options = {}
    for name in sorted(blocks.keys() & LEVEL_OPTIONS):
        pairs = [f"{match[1] or match[3]}={match[2] or match[4]}" for match in OPTION.finditer(blocks[name])]
        selected = {" ".join(pair.replace('"', "").split()) for pair in pairs if re.match(LEVEL_OPTIONS[name], pair)}
        if selected:
            options[name] = f"%{name} {' '.join(sorted(selected))}"

    basis = job.basis.replace("**", "(D,P)").replace("*", "(D)")

    def format_level(methods: set[str], block_names: set[str]) -> str:
        method = " ".join(sorted(methods)) or "HF"
        return " ".join([f"{method}/{basis}", *(options[name] for name in sorted(block_names)), *modifiers])

    reference_methods = {method for method in methods if not CORRELATED_KEYWORD.search(method)}
    return format_level(methods, set(options)), format_level(reference_methods, options.keys() - CORRELATION_BLOCKS)
