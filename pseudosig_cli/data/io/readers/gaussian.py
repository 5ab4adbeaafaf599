"""Gaussian logs. Only the sections that define the result are parsed, so no other section can cause a failure."""

import re
from collections.abc import Iterator

from pseudosig_cli.data.io.archives import Entry
from pseudosig_cli.data.io.number_parsing import parse_fortran_float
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
from pseudosig_cli.data.io.records import PERIODIC_MESSAGE, InvalidRecord, Record

NUMBER = r"\s*(?P<energy>-?\d*\.\d+(?:[DE][-+]\d+)?)"

# Patterns for the output.
ROUTE = re.compile(r"\n (#.*(?:\n .*)*?)\n -{2,}\s*\n")
STATE = re.compile(r"\n Charge *= *(-?\d+) +Multiplicity *= *(\d+)")
ORIENTATION = re.compile(r" orientation: *\n -+\n.*\n.*\n -+\n((?:(?! -{9}).*\n)+)")
ORIENTATION_ROW = re.compile(r" +\d+ +(-?\d+)(?: +(\d+))?" + r" *(-?\d*\.\d+)" * 3)
BASIS = re.compile(r"\n (?:Standard basis: +(\S+)|General basis read from cards)")
SOLVENT = re.compile(r"\n Solvent +: (.+?),(?:\s+Eps *= *([\d.]+))?\s")
ELECTRON_COUNT = re.compile(r" (\d+) alpha electrons")  # printed at the start of each SCF calculation
SCF_ENERGY = re.compile(rf"SCF Done: +E\((?:RO(?!3LYP|-)|R|U)?(?P<method>\S+)\) *={NUMBER}")
ONIOM_ENERGY = re.compile(rf"ONIOM: extrapolated energy *={NUMBER}")
COUNTERPOISE_ENERGY = re.compile(rf"Counterpoise:? corrected energy *={NUMBER}")
COUNTERPOISE_FRAGMENTS = re.compile(r"Counterpoise: doing .*fragment(?s:.*?)(?=Counterpoise:? corrected energy|\Z)")
COMPOSITE_ENERGY = re.compile(rf"\n (?P<method>\S+?) ?\(0 K\)={NUMBER}")
# The archive entry repeats energies, rounded and wrapped. Z-amplitudes converge to an excited state's.
GROUND_STATE_END = re.compile(r"\n 1[\\|]1[\\|]|Z-AMPLITUDE")
ARCHIVE_SCF_ENERGY = re.compile(r"[\\|]HF=(-?\d+\.\d+)[\\|]")
ARCHIVE_PRECISION = 1e-7  # hartree
EIGENVALUES = re.compile(r"(?:\n (?:Alpha| Beta) +(?:occ|virt)\. eigenvalues --.*)+")
# From the highest method to the lowest, since each also prints the energies of the lower ones.
CORRELATED_ENERGIES = [
    re.compile(pattern + NUMBER)
    for pattern in (
        r"\n (?P<method>(?:CCSD|QCISD)\(TQ\)) *=",
        r"\n (?P<method>(?:CCSD|QCISD)\(T\)) *=",
        r" E\((?:CORR|Corr|CI)\)=",  # the route names the method
        r" (?P<method>MP5) *=",
        r" UMP4\((?P<substitutions>\w+)\)=",
        r" EU(?P<method>MP3) *=",
        r" E[U(](?P<method>MP2)\)? *=",
        r"\n E2\((?P<method>\S+)\) *= *\S+ +E\(\S+\) *=",  # double hybrids
    )
]

# Patterns for the route, in upper case.
GENERATED_ROUTE = re.compile(r"GENCHK|GEOM=ALLCHECK GUESS=TCHECK")  # such steps inherit the previous settings
KEYWORD_START = r"(?<![\w(=/-])"
UNSUPPORTED_KEYWORD = re.compile(
    rf"{KEYWORD_START}(?:RO|R|U)?(CAS(?:SCF)?|GVB|SAC-?CI|BD|BOMD|ADMP|EXTERNAL|UFF|AMBER|DREIDING)\b"
    r"|\b(EXTERNALITERATION|NONEQ\w*=READ)"  # the SCF is in the reaction field of another state or density
)
ITERATIVE_METHOD = re.compile(r"(?<!\w)(?:EOM)?(?:RO|R|U)?(CCSD|CCD|QCISD|CISD|CID)\b")
CORRELATED_METHOD = re.compile(rf"{KEYWORD_START}(?:RO|R|U)?(MP[2-5]|CCSD|CCD|QCISD|CISD|CID|B2PLYP\w*)\b")
ALL_ELECTRON_CORRELATION = re.compile(r"(?:MP\d\w*|CC\w+|CI\w+|PLYP\w*)[=(]+[\w,()]*\bFULL\b")
ONIOM_LAYERS = re.compile(r"ONIOM ?\(\S+")
DISPERSION = re.compile(r"\bEMP\w*\s*[=(]+\s*(GD\w+|PFD)")
HAMILTONIAN_OPTION = re.compile(
    r"\b(?:DKH\w*|FIELD[=(]+[^\s)]+)"
    rf"|{KEYWORD_START}CHARGE\b"  # background point charges
    r"|\b3/(?:7[4678]|10[78]|1[12][0-9]|17[4-8])=-?\d+"  # IOps of the functional, dispersion and spin scaling
)


def read_gaussian(entry: Entry) -> Iterator[Record]:
    """Yield the last result of each distinct formula, charge and multiplicity among the job's steps."""
    text = entry.read_text()
    *steps, trailer = text.split("Normal termination")
    if not steps or re.search("Error termination|Link1:|SCF Done|Entering Gaussian|\n #", trailer):
        is_unconverged = re.search("Convergence failure|Optimization stopped", trailer)
        raise InvalidRecord(UNCONVERGED_MESSAGE if is_unconverged else CRASHED_MESSAGE)
    if text.rfind("Optimization stopped") > text.rfind("Optimization completed"):
        raise InvalidRecord(UNCONVERGED_MESSAGE)

    final_steps = {}
    user_route = ""
    basis = "CUSTOM"
    first_state = STATE.search(text)  # a restarted optimization prints none
    state = first_state.groups() if first_state else None
    for step in steps:
        route = match[1].replace("\n ", "").upper() if (match := ROUTE.search(step)) else ""
        if not GENERATED_ROUTE.search(route):
            user_route = route
        if match := find_last(BASIS, step):
            basis = (match[1] or "custom").upper()
        state = match.groups() if (match := STATE.search(step)) else state
        if "SCF Done" in step or "ONIOM" in route or UNSUPPORTED_KEYWORD.search(route):
            formula = sorted(atom[0] for atom in _parse_atoms(ORIENTATION.search(step))[0])
            final_steps[state, *formula] = step, route, user_route, basis, state
    if not final_steps:
        raise build_missing_error("SCF energy")
    for arguments in final_steps.values():
        yield _parse_step(*arguments).to_record()


def _parse_step(step: str, route: str, user_route: str, basis: str, state: tuple[str, ...] | None) -> JobResult:
    """`route` is this step's own; `user_route` is the last one that the user wrote."""
    oniom_layers = ONIOM_LAYERS.search(user_route)
    if unsupported := UNSUPPORTED_KEYWORD.search(ONIOM_LAYERS.sub("", user_route)):
        raise build_unsupported_error(unsupported[1] or unsupported[2])
    is_counterpoise = "\n Counterpoise: " in step or "Counterpoise corrected energy" in step
    is_oniom = oniom_layers is not None or ONIOM_ENERGY.search(step) is not None
    if (is_oniom or is_counterpoise) and "Excited State " in step:  # their totals are then an excited state's
        raise build_unsupported_error("ONIOM or counterpoise with excited states")
    step = COUNTERPOISE_FRAGMENTS.sub("", step)
    reference = _find_reference_energy(step, route, ONIOM_ENERGY if is_oniom else SCF_ENERGY)
    preceding = step[: reference.start()]
    following = ELECTRON_COUNT.split(step[reference.end() :], maxsplit=1)[0]

    atoms, has_ghost_basis = _parse_atoms(find_last(ORIENTATION, preceding))
    if not atoms or not state:
        raise build_missing_error("geometry, charge or multiplicity")
    if not has_ghost_basis and re.search(r"\n ?[A-Za-z]+-B[qQ]\b", preceding):
        raise build_unsupported_error("ghost atoms that the orientation table does not mark")
    modifiers = _get_level_modifiers(step, user_route) + [GHOST_BASIS] * has_ghost_basis

    if is_oniom:  # the printed orbitals belong to single layers
        level = " ".join([oniom_layers[0] if oniom_layers else "ONIOM", *modifiers])
        return JobResult(atoms, state[0], state[1], _parse_energy(reference), level, [], [], level)

    suffix = " ".join([basis, *modifiers])
    energy_level, energy = _parse_total_energy(reference, following, user_route, suffix)
    occupied_count = None
    if is_counterpoise:
        if not (corrected := COUNTERPOISE_ENERGY.search(following)):
            raise build_unsupported_error("counterpoise without a corrected energy")
        energy = _parse_energy(corrected)
        energy_level += " counterpoise"
        occupied_count = int(match[1]) if (match := find_last(ELECTRON_COUNT, preceding)) else None
    occupied, virtual = _parse_orbitals(following, occupied_count)
    orbital_level = f"{reference['method'].upper()}/{suffix}"
    return JobResult(atoms, state[0], state[1], energy, energy_level, occupied, virtual, orbital_level)


def _find_reference_energy(step: str, route: str, pattern: re.Pattern[str]) -> re.Match[str]:
    """Find the energy at the final geometry, as opposed to a displacement for numerical derivatives."""
    matches = list(pattern.finditer(step))
    if not matches:
        raise build_missing_error("SCF or ONIOM energy")
    converged = [match for match in matches if "criterion not met" not in step[match.start() - 200 : match.start()]]
    if matches[-1] not in converged:
        raise InvalidRecord(UNCONVERGED_MESSAGE)
    if archived := ARCHIVE_SCF_ENERGY.search(step[matches[-1].end() :].replace("\n ", "")):
        expected = float(archived[1])
        converged = [
            match for match in converged if abs(_parse_energy(match) - expected) < ARCHIVE_PRECISION
        ] or converged
    if re.search(r"\b(FREQ|FORCE|POLAR)", route) and not re.search(rf"{KEYWORD_START}([FP]?OPT|SCAN|IRC)", route):
        # Displacements follow the first calculation, which a stability analysis or SCF=XQC may repeat.
        next_calculation = ELECTRON_COUNT.search(step, converged[0].end())
        converged = [match for match in converged if not next_calculation or match.end() < next_calculation.end()]
    return converged[-1]


def _parse_total_energy(scf: re.Match[str], following: str, route: str, suffix: str) -> tuple[str, float]:
    """Return the level and value of the highest ground-state energy. `suffix` is the basis and its modifiers."""
    if composites := list(COMPOSITE_ENERGY.finditer(following)):
        # G2 also prints the G1 and G2MP2 energies.
        match = next((match for match in composites if match["method"] in re.split(r"[\s#=(]", route)), composites[-1])
        return " ".join([match["method"].upper(), "at 0 K", *suffix.split()[1:]]), _parse_energy(match)
    ground_state = GROUND_STATE_END.split(following)[0]
    for pattern in CORRELATED_ENERGIES:
        if correlated := find_last(pattern, ground_state):
            groups = correlated.groupdict()
            if "substitutions" in groups:
                method = f"MP4({groups['substitutions']})"
            elif "method" in groups:
                method = groups["method"].upper()
            elif iterative := ITERATIVE_METHOD.search(route):
                method = iterative[1]
            else:
                raise build_unsupported_error(f"'{route}'")
            return f"{method}{'=FULL' * bool(ALL_ELECTRON_CORRELATION.search(route))}/{suffix}", _parse_energy(
                correlated
            )
    if requested := CORRELATED_METHOD.search(route):
        raise build_missing_error(f"{requested[1]} energy")
    return f"{scf['method'].upper()}/{suffix}", _parse_energy(scf)


def _parse_energy(match: re.Match[str]) -> float:
    return parse_fortran_float(match["energy"])


def _parse_atoms(orientation: re.Match[str] | None) -> tuple[list[Atom], bool]:
    """Return the real atoms, and whether any ghost atom has basis functions."""
    rows = split_table(orientation[1], ORIENTATION_ROW) if orientation else []
    if any(row[0] == "-2" for row in rows):  # translation vectors
        raise InvalidRecord(PERIODIC_MESSAGE)
    # Dummy atoms have atomic number -1, Bq has 0, and a ghost of an element has atomic type 1000.
    elements = [row for row in rows if int(row[0]) > 0]
    atoms = [(int(number), x, y, z) for number, atom_type, x, y, z in elements if atom_type != "1000"]
    return atoms, len(atoms) < len(elements)


def _parse_orbitals(text: str, occupied_count: int | None) -> tuple[list[float], list[float]]:
    """Return the occupied and virtual energies of the first table with `occupied_count` alpha orbitals, if given."""
    for table in EIGENVALUES.findall(text):
        alpha, beta, virtual = (
            [
                float(value)
                for value in re.findall(r"-?\d+\.\d{5}", "".join(re.findall(f"{title}. eigenvalues --(.*)", table)))
            ]
            for title in ("Alpha  occ", "Beta  occ", "virt")
        )
        # Natural and transition orbitals are printed in the same form, with occupations as eigenvalues.
        if alpha and alpha[0] < 0 and occupied_count in (None, len(alpha)):
            return alpha + beta, virtual
    return [], []


def _get_level_modifiers(step: str, route: str) -> list[str]:
    """Return the settings other than method and basis that change the energy."""
    modifiers = DISPERSION.findall(route)[:1] + sorted(HAMILTONIAN_OPTION.findall(route))
    scrf = match[0] if (match := re.search(r"\bSCRF(?: ?=? ?\([^)]*\)|\S*)", route)) else ""
    solvent = SOLVENT.search(step)
    if not solvent and (not scrf or "CHECK" in scrf):
        return modifiers
    if solvent:
        name = solvent[1].upper()
        if solvent[2] and (name == "GENERIC" or "READ" in scrf):
            name += f" EPS={float(solvent[2]):g}"
    else:
        name = match[1] if (match := re.search(r"SOLVENT=([\w-]+)", scrf)) else "WATER"
    description = " ".join([scrf, *re.findall(r"\n (?:Atomic radii|Model) +: (\S+)", step)]).replace("C-PCM", "CPCM")
    model = next((model for model in ("SMD", "CPCM", "SCIPCM", "IPCM", "DIPOLE") if model in description), "PCM")
    return [*modifiers, f"in {name} ({model})"]
