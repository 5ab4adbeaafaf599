"""Units as people write them: in column titles, in field names and in free text."""

import re
import unicodedata
from functools import lru_cache
from typing import Literal, TypeVar

from pseudosig_cli.array_types import FloatArray
from pseudosig_cli.data.chemistry import HARTREE, get_storage_unit
from pseudosig_cli.errors import PseudosigError

# Letters that more often denote states or nuclei, as in "E (S1)" and "shift (H)", are omitted.
SYMBOL = (
    r"(?:[fpnuμmcdk]?(?:m|s|g|L|l|mol|M|V|Hz|J|cal|Pa|eV)|[MGT](?:Hz|Pa)|K|[°o]C|°|Å|D|e|%|Da|"
    r"(?i:angstroms?|bohr|a0|debye|kelvin|kcal|kj|mole?|hartrees?|ppm|ppb|amu|atm|bar|min|deg|degrees?|esu|a\.?u\.?))"
)
POWER = rf"{SYMBOL}(?:\^?-?[1-3])?"
UNIT = re.compile(rf"(?:1/)?{POWER}(?:[ */.(]+{POWER}\)?)*|-?log(?:10)?(?:[ (].*|[A-Z]\w*)?|unitless|dimensionless")
TITLE_PATTERNS = (
    re.compile(r"(.+?)(?:\s+in\s+|\s*,\s*|\s+/\s*|/(?=\w\w))(.+)"),  # gap in eV; gap, eV; gap / eV
    re.compile(r"(.+?)\s*[(\[](?:in )?((?:[^()\[\]]|\([^()]*\))+)[)\]]"),  # gap (eV), gap [eV]
)
FULLWIDTH_BRACKETS = str.maketrans("（）［］", "()[]")
ENERGY_WORD = re.compile(r"(?i)k(?:cal|j)(?:[\W_]*(?:per[\W_]*)?mol)?|cm\^?-1|1/cm|\ba\.u\b|[a-z]+")
CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z]{3})(?<!milli)(?=[A-Z])")  # not inside meV or mEh
WAVELENGTH_UNIT = re.compile(r"(?<![^\W_])(?<!\d[ _])nm(?![^\W_])")  # not in a condition such as "at 300 nm"
ATOMIC_UNITS = "au"
ALIASES = {"a.u.": ATOMIC_UNITS, "a.u": ATOMIC_UNITS, "d": "debye", "å": "angstrom"}
# The factor and offset to kelvin.
TEMPERATURE_SCALES = {"k": (1.0, 0.0), "kelvin": (1.0, 0.0), "c": (1.0, 273.15), "f": (5 / 9, 459.67 * 5 / 9)}
CONVERSION_HINT = (
    "Energies convert between eV, meV, hartree, kcal/mol, kJ/mol and cm-1, and temperatures between K, °C and °F."
)

Quantity = Literal["value", "difference", "variance"]
Values = TypeVar("Values", float, FloatArray)


def _normalize_unit(unit: str) -> str:
    """Replace typographic characters, so that 'kJ·mol⁻¹' becomes 'kJ mol-1'."""
    return unicodedata.normalize("NFKC", unit).translate(str.maketrans("−–·⋅", "--  ")).strip()


def get_conversion(unit: str) -> tuple[str, float]:
    """Return the storage unit and conversion factor. A unit that is no energy keeps its spelling."""
    storage_unit, factor = get_storage_unit(_normalize_unit(unit))
    return "eV" if storage_unit == "eV" else unit, factor


def convert_unit(values: Values, unit: str, new_unit: str, quantity: Quantity = "value") -> Values:
    """Convert `values` from `unit` to `new_unit`, which may be empty for no conversion.

    A "difference", such as an error or a standard deviation, ignores the zero point of a temperature scale.
    A "variance" is in the square of the unit. Raise PseudosigError unless both are energies or temperatures.
    """
    if not new_unit or are_units_compatible(unit, new_unit):
        return values
    if not is_convertible(unit, new_unit):
        raise PseudosigError(f"A value that {describe_unit(unit)} cannot be converted to {new_unit}. {CONVERSION_HINT}")
    _, factor, offset = _get_affine_conversion(unit)
    _, new_factor, new_offset = _get_affine_conversion(new_unit)
    scale = (factor / new_factor) ** (2 if quantity == "variance" else 1)
    return values * scale + ((offset - new_offset) / new_factor if quantity == "value" else 0.0)


def is_convertible(unit: str, new_unit: str) -> bool:
    return (
        are_units_compatible(unit, new_unit) or _get_affine_conversion(unit)[0] == _get_affine_conversion(new_unit)[0]
    )


def describe_unit(unit: str) -> str:
    return f"is in {unit}" if unit else "has no unit"


def _get_affine_conversion(unit: str) -> tuple[str, float, float]:
    """Return the base unit, factor and offset: base value = factor * value + offset."""
    scale = TEMPERATURE_SCALES.get(re.sub(r"^(°|o|deg) ?", "", _normalize_unit(unit)).lower())
    return ("K", *scale) if scale else (*get_conversion(unit), 0.0)


def is_energy_unit(unit: str) -> bool:
    return get_conversion(unit)[0] == "eV"


def is_unit(text: str) -> bool:
    return is_energy_unit(text) or bool(UNIT.fullmatch(_normalize_unit(text)))


@lru_cache(maxsize=1024)
def split_title(title: str) -> tuple[str, str]:
    """Split 'gap (eV)' into name and unit. Text that is no unit, as in 'gap (exp)', stays in the name."""
    for pattern in TITLE_PATTERNS:
        match = pattern.fullmatch(title.translate(FULLWIDTH_BRACKETS))
        if match and is_unit(match[2]) and not re.search(r"\w\(s\)$", title):  # "name(s)" is a plural
            return match[1], match[2]
    return title, ""


def _get_comparison_key(unit: str) -> tuple[str, float]:
    """Return a value that is equal for all spellings of `unit`."""
    storage_unit, factor = get_storage_unit(_normalize_unit(unit))
    spelling = re.sub(r"[\s^]", "", storage_unit)
    # Case distinguishes prefixes, as in mM and mm.
    return ALIASES.get(spelling.lower(), spelling.lower() if len(spelling) > 3 else spelling), factor


def are_units_compatible(file_unit: str, requested_unit: str) -> bool:
    """Whether both name one unit. Atomic units are compatible with the atomic unit of any quantity."""
    file_key = _get_comparison_key(file_unit)
    requested_key = _get_comparison_key(requested_unit)
    is_atomic = requested_key == ("eV", HARTREE) or "bohr" in requested_key[0]
    return file_key == requested_key or (file_key[0] == ATOMIC_UNITS and is_atomic)


def find_energy_units(text: str) -> list[str]:
    """Return the energy units that `text` mentions, as in 'homo_Ha', 'homoEV' or 'All values in kcal/mol'."""
    spellings = (
        re.sub(r"(?i)^(kcal|kj)\b.*|^(kcal|kj)(?:_|per|mol).*", r"\1\2/mol", word)
        for word in ENERGY_WORD.findall(CAMEL_CASE_BOUNDARY.sub(" ", _normalize_unit(text)))
    )
    # HA is an acid.
    return [word for word in spellings if (is_energy_unit(word) and word != "HA") or word in ("au", "a.u")]


def find_contradicting_unit(requested_unit: str, key: str, caption: str) -> str:
    """Return a unit that a field's `key` or `caption` mentions instead of `requested_unit`, or an empty string."""
    if is_energy_unit(requested_unit):
        mentions = (find_energy_units(text) + WAVELENGTH_UNIT.findall(text) for text in (key, caption))
        units = next(filter(None, mentions), [])
    elif find_energy_units(requested_unit):  # a compound unit such as eV/Å
        units = []
    else:  # the caption's energy unit describes other columns
        units = list(filter(is_energy_unit, find_energy_units(key)))
    return units[0] if units and not any(are_units_compatible(unit, requested_unit) for unit in units) else ""
