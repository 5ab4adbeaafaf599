"""Chemical elements, formulas and units. Energies are stored in eV; any other unit is kept as text."""

from collections import Counter
from collections.abc import Iterable

from ase.data import chemical_symbols

SYMBOLS: list[str] = chemical_symbols
MAX_ATOMIC_NUMBER = len(SYMBOLS) - 1

# Keyed by each spelling that files use: Cl, CL, cl, 17.
ATOMIC_NUMBERS = {
    spelling: number
    for number, symbol in enumerate(SYMBOLS[1:], start=1)
    for spelling in (symbol, symbol.upper(), symbol.lower(), str(number))
} | {"D": 1, "T": 1}

# Atoms are bonded up to this multiple of their summed covalent radii. Stored graph hashes depend on the value.
BOND_RADIUS_FACTOR = 1.2

HARTREE = 27.211386245988  # eV, CODATA 2018
BOHR = 0.529177210903  # Å
KJ_PER_MOL = 1 / 96.48533212331  # eV
KCAL_PER_MOL = 4.184 * KJ_PER_MOL

# "au" is omitted because it is also the atomic unit of dipole moment and polarizability.
_ENERGY_UNIT_SPELLINGS = {
    1.0: ("ev", "electronvolt", "electronvolts"),
    1e-3: ("mev",),
    HARTREE: ("hartree", "hartrees", "ha", "eh", "e_h"),
    HARTREE / 1000: ("millihartree", "mhartree", "mha", "meh"),
    HARTREE / 2: ("rydberg", "ry"),
    KJ_PER_MOL: ("kj/mol", "kj/mole", "kjmol-1", "kjmol^-1", "kj_mol", "kjmol"),
    KCAL_PER_MOL: ("kcal/mol", "kcal/mole", "kcalmol-1", "kcalmol^-1", "kcal_mol", "kcalmol"),
    1.239841984332e-4: ("cm-1", "cm^-1", "1/cm"),
}
_EV_FACTORS = {spelling: factor for factor, spellings in _ENERGY_UNIT_SPELLINGS.items() for spelling in spellings}


def format_formula(numbers: Iterable[int]) -> str:
    """Format atomic numbers as a formula in Hill order: carbon, hydrogen, then alphabetical."""
    counts = Counter(SYMBOLS[number] for number in numbers)
    leading = ["C", "H"] if "C" in counts else []
    order = [symbol for symbol in leading if symbol in counts] + sorted(counts.keys() - set(leading))
    return "".join(symbol + (str(counts[symbol]) if counts[symbol] > 1 else "") for symbol in order)


def get_storage_unit(unit: str) -> tuple[str, float]:
    """Return the unit in which values given in `unit` are stored, and the conversion factor."""
    factor = _EV_FACTORS.get(unit.lower().replace(" ", ""))
    return ("eV", factor) if factor else (unit, 1.0)
