"""The comment line of an xyz frame: extended xyz, raw QM9 and PC9, xtb, CREST and ORCA."""

import json
import re
from functools import lru_cache
from typing import NamedTuple

from pseudosig_cli.data.io.electronic_state import MULTIPLICITY_NAMES, is_state_key
from pseudosig_cli.data.io.records import ID_KEYS, PERIODIC_MESSAGE, UNIT_SUFFIX, Field, InvalidRecord, Record
from pseudosig_cli.data.io.unit_parsing import find_energy_units, is_unit

QM9_LEVEL = "B3LYP/6-31G(2df,p)"
QM9_UNITS = {
    **dict.fromkeys(["A", "B", "C"], "GHz"),
    "mu": "debye",
    "alpha": "bohr^3",
    **dict.fromkeys(["homo", "lumo", "gap"], "hartree"),
    "r2": "bohr^2",
    **dict.fromkeys(["zpve", "U0", "U", "H", "G"], "hartree"),
    "Cv": "cal/mol/K",
}
QM9_FIELDS = tuple(Field(key, unit, QM9_LEVEL) for key, unit in QM9_UNITS.items())
PC9_WORD_INDICES = {"homo": 7, "lumo": 8, "gap": 9, "energy": 12}
PC9_FIELDS = tuple(Field(key, "hartree", "B3LYP/6-31G(d)") for key in PC9_WORD_INDICES)
RAW_WORD_COUNT = 17  # a tag, an index and 15 properties
MAX_FREE_TEXT_LENGTH = 500

NUMBER = r"([-+]?\d+\.\d*(?:[eE][-+]?\d+)?)"
XTB_TITLE = re.compile(rf"\s*energy:\s*{NUMBER}\s.*xtb:")
XTB_ENERGY_FIELD = Field("energy", "hartree")
ENERGY_UNITS_BY_PATTERN = {
    XTB_TITLE: "hartree",
    re.compile(rf"\s*Coordinates from ORCA-job .* E\s+{NUMBER}"): "hartree",
    re.compile(rf"\s*{NUMBER}(?:\s|$)"): "",
    re.compile(rf"(?i).*?\b(?:energy|E)\s*[:\s]\s*{NUMBER}"): "",
}
# "-1 1", as in a Gaussian input. Text may follow a charge that cannot be an index.
STATE_PAIR = re.compile(r"\s*(?:([-+]\d|0)[\s,]+([1-9])(?![^\s,;])(?!\s*\d+\b)|(\d)[\s,]+([1-9])\s*$)")
TRAILING_STATE_PAIR = re.compile(r"[A-Za-z)]\S*\s+([-+][1-4])[\s,]+([1-9])\s*$")  # "acetate -1 1"
NAMED_STATE_PAIRS = (
    re.compile(r"(?i)\bcharge\s*(?:[/,&]|and)\s*(?:spin )?mult(?:iplicity)?[\s:=]+([-+]?\d+)[\s,/]+(\d+)(?![\w.])"),
    re.compile(r"(?i)(?<![^\s,;(])q\s*[=:]\s*([-+]?\d)[\s,;]+(?:m|mult|multiplicity)\s*[=:]\s*([1-9])(?![\w.])"),
)
STATE_PHRASE = re.compile(
    r"""(?i)(?:(?<![^\s,;(|#$\[{"'])|(?<=--))"""
    r"((?:total_|net_|spin_)?(?:charge|chr?g|multiplicity|mult|uhf|unpaired(?:[ _]electrons)?|spin))"
    r"""(?:["']?\s*:\s*|\s+)([-+−]?\d+(?:\.0+|\.5|/2)?[-+]?)(?![\w/]|\.\d)"""
)
STATE_WORD = re.compile(rf"(?i)(?<![^\s,;(])({'|'.join(MULTIPLICITY_NAMES)})(?![^\s,;).])")
QUOTED = r'"(?:[^"\\]|\\.)*+"'
KEY_VALUE_PAIR = re.compile(
    rf"""(?<![^\s,;])({QUOTED}|[^\s=",;]++)\s*+=\s*+"""
    rf"""({QUOTED}|'[^']*+'|\{{[^{{}}]*+\}}|\[[^=]*\]|[-+]?[\d.]++(?=[,;]\w+=)|\S*+)"""
)
PROPERTIES = re.compile(rf"""(?i)(?:[^"]|{QUOTED})*?\bProperties\s*=\s*"?([^\s"]+)""")
JSON_STRING = re.compile(r'_JSON "(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-f]{4})*+"')  # ASE's form of text like 007


class AtomColumns(NamedTuple):
    """The index of the first word of each per-atom property in an atom line."""

    indices: dict[str, int]  # by lowercase name
    scalar_indices: dict[str, int]  # of the single numbers, which could be labels, by name as written


def get_columns(comment: str) -> AtomColumns:
    match = PROPERTIES.match(comment) if "=" in comment else None
    return _parse_columns(match[1] if match else "species:S:1:pos:R:3")


@lru_cache(maxsize=64)
def _parse_columns(properties: str) -> AtomColumns:
    words = properties.split(":")
    indices = {}
    scalar_indices = {}
    index = 0
    for name, kind, width in zip(words[::3], words[1::3], words[2::3], strict=False):
        indices[name.lower()] = index
        if kind.upper() in ("R", "I") and width == "1" and name.lower() not in ("z", "species"):
            scalar_indices[name] = index
        index += int(width) if width.isdecimal() and len(width) < 9 else 1
    indices.setdefault("species", indices.get("z", -1))
    indices.setdefault("pos", indices.get("positions", -1))
    if min(indices.values()) < 0:
        raise InvalidRecord(f"Properties={properties[:60]} lacks species or pos. Add them")
    return AtomColumns(indices, scalar_indices)


def parse_comment(comment: str, record: Record, file_name: str) -> None:
    """Set the id, fields and declarations of `record`."""
    comment = _extract_named_state(comment, record)
    if "=" in comment:
        parts = KEY_VALUE_PAIR.split(comment)
        keys = _unquote_keys(tuple(parts[1::3]))
        pairs = dict(zip(keys, map(_unquote, parts[2::3]), strict=True))
        if free_text := " ".join(parts[::3]).strip():
            _parse_state_text(free_text, record)
            for key, following_text in zip(keys, parts[3::3], strict=True):
                if not is_state_key(key) and key.lower() not in ID_KEYS and (unit := _parse_unit(following_text)):
                    pairs.setdefault(key + UNIT_SUFFIX, unit)
        _parse_pairs(pairs, record)
        return
    words = comment.split()
    tag = words[0].lower() if len(words) == RAW_WORD_COUNT else ""
    if tag == "gdb":
        record.id = f"gdb_{words[1]}"
        record.fields = QM9_FIELDS
        record.values = words[2:]
        record.has_all_hydrogens = True
    elif tag.startswith("pubchem"):
        record.id = words[1]
        record.fields = PC9_FIELDS
        # PC9 writes 0.0 for a missing value.
        record.values = ["" if words[index] == "0.0" else words[index] for index in PC9_WORD_INDICES.values()]
        record.has_all_hydrogens = True
    elif words:
        _parse_energy(comment, record, file_name)
        _parse_state_text(comment, record)
        if len(words) == 1 and not (record.fields or record.declarations):
            record.title = words[0]


def _parse_energy(comment: str, record: Record, file_name: str) -> None:
    for pattern, unit in ENERGY_UNITS_BY_PATTERN.items():
        if match := pattern.match(comment[:MAX_FREE_TEXT_LENGTH]):
            is_from_crest = file_name.rpartition("/")[2].startswith("crest_")
            default_unit = "hartree" if is_from_crest else unit
            record.fields = (Field("energy", _parse_unit(comment[match.end(1) :]) or default_unit),)
            record.values = [match[1]]
            return


def _parse_unit(following_text: str) -> str:
    """Return the energy unit that starts the text after a number, as in "-76.4 Eh", or an empty string."""
    word = "".join(following_text.split(maxsplit=1)[:1]).strip("()[],;")
    return word if word.lower() in ("au", "a.u.") or (find_energy_units(word) and is_unit(word)) else ""


def _extract_named_state(comment: str, record: Record) -> str:
    """Declare a pair such as "charge/mult: -1 1" or "q=-1 m=1", and return the rest of `comment`."""
    lowercase = comment.lower()
    if "charge=" in lowercase or not ("q" in lowercase or "mult" in lowercase):  # much faster than the patterns
        return comment
    for pattern in NAMED_STATE_PAIRS:
        if (match := pattern.search(comment)) and comment.count('"', 0, match.start()) % 2 == 0:
            record.declare_state("charge", match[1], "the comment line")
            record.declare_state("multiplicity", match[2], "the comment line")
            return comment[: match.start()] + comment[match.end() :]
    return comment


def _parse_state_text(text: str, record: Record) -> None:
    """Declare the state in free text such as "-1 1", "charge: -1, mult 2" or "triplet O2"."""
    text = text[:MAX_FREE_TEXT_LENGTH]
    phrases = STATE_PHRASE.findall(text)
    if match := STATE_PAIR.match(text) or TRAILING_STATE_PAIR.search(text):
        phrases += zip(("charge", "multiplicity"), filter(None, match.groups()), strict=True)
    if len(words := {word.lower() for word in STATE_WORD.findall(text)}) == 1:
        phrases.append(("multiplicity", words.pop()))
    for key, value in phrases:
        record.declare_state(key, value, "the comment line")


def _parse_pairs(pairs: dict[str, str], record: Record) -> None:
    layout = {key.lower(): pairs.pop(key) for key in list(pairs) if key.lower() in ("properties", "lattice", "pbc")}
    # In extended xyz, a lattice is periodic unless pbc is false.
    if re.search("[Tt1]", layout.get("pbc", "T" if "lattice" in layout else "F")):
        raise InvalidRecord(PERIODIC_MESSAGE)
    if "CSD_code" in pairs and "q" in pairs:  # tmQM
        record.declare_state("charge", pairs.pop("q"), "the field 'q'")
    record.parse_properties(pairs)


@lru_cache(maxsize=64)
def _unquote_keys(keys: tuple[str, ...]) -> list[str]:
    return list(map(_unquote, keys))


def _unquote(text: str) -> str:
    if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'":
        text = re.sub(r'\\(["\\])', r"\1", text[1:-1])
        return json.loads(text[6:]) if JSON_STRING.fullmatch(text) else text
    return text.rstrip(",;")
