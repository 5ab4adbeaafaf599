"""Files that determine the charge or spin of the geometries beside them."""

import re
from collections import defaultdict, deque
from collections.abc import Iterator
from pathlib import Path

from pseudosig_cli import events
from pseudosig_cli.data.io.archives import Entry
from pseudosig_cli.data.io.readers.turbomole import parse_control
from pseudosig_cli.data.io.readers.xyz_comments import PC9_FIELDS
from pseudosig_cli.data.io.records import Record
from pseudosig_cli.errors import PseudosigError

XTB_STATE_KEYS = {".CHRG": "charge", ".UHF": "unpaired"}
STATE_FILE_NAMES = (*XTB_STATE_KEYS, "control")
MAX_STATE_FILE_SIZE = 2**20  # bytes
# Collections, which xtb does not read and which carry their own states.
COLLECTION_SUFFIXES = {".h5", ".hdf5", ".npz", ".db", ".smi", ".txt", ".csv", ".tsv", ".xlsx"}
LOOKAHEAD_RECORDS = 256  # a tar archive may store .CHRG after the geometry
ORCA_JOB_COMMENT = re.compile(r"\s*\d+\s+Coordinates from ORCA-job (\S+)")
MAX_ORCA_HEADER_SIZE = 1024  # bytes
PC9_LIST_NAME = "List_Radicals_Triplets.txt"
PC9_TEMPLATE_NAME = "MODEL.xyz"


class StateFiles:
    """xtb's .CHRG and .UHF, and Turbomole's control, apply to every geometry in their directory."""

    def __init__(self) -> None:
        self._states: dict[str, list[tuple[str, str, str]]] = defaultdict(list)  # by directory: key, value, origin
        self._finished_directories: set[str] = set()

    def consume_entry(self, entry: Entry) -> bool:
        """Read `entry` if it is a state file, or those beside it if it is a source itself. Return True if consumed."""
        directory, _, name = entry.name.rpartition("/")
        if not entry.is_member:
            for path in (Path(entry.name).with_name(name) for name in STATE_FILE_NAMES):
                if path.is_file() and entry.suffix not in COLLECTION_SUFFIXES:
                    self._states[directory] += _parse_state_file(path, path.read_text("utf-8-sig", "replace"))
            return False
        if name not in STATE_FILE_NAMES:
            return False
        states = _parse_state_file(
            Path(entry.name), entry.stream.read(MAX_STATE_FILE_SIZE).decode("utf-8-sig", "replace")
        )
        entry.stream.seek(0)
        if states and directory in self._finished_directories:
            raise _create_order_error(entry)
        self._states[directory] += states
        return bool(states)

    def add_declarations(self, records: Iterator[Record]) -> Iterator[Record]:
        """Yield `records`, delayed by LOOKAHEAD_RECORDS, with the declarations of their directories."""
        pending: deque[Record] = deque()
        for record in records:
            pending.append(record)
            if len(pending) > LOOKAHEAD_RECORDS:
                yield self._declare_state(pending.popleft())
        yield from map(self._declare_state, pending)

    def _declare_state(self, record: Record) -> Record:
        directory = record.file.rpartition("/")[0]
        self._finished_directories.add(directory)
        for state in self._states.get(directory, ()):
            record.declare_state(*state)
        return record


class OrcaOutputs:
    """The xyz files that an ORCA job writes lack its charge, spin and level of theory, so its output replaces them."""

    def __init__(self) -> None:
        self._job_paths: set[str] = set()  # of the outputs, without suffixes

    def add_output(self, entry: Entry) -> None:
        self._job_paths.add(re.sub(r"(\.inp)?\.\w+(\.(gz|bz2|xz))?$", "", entry.name))

    def is_superseded(self, entry: Entry) -> bool:
        """Whether `entry` was written by a job whose output came earlier."""
        if entry.suffix != ".xyz" or not self._job_paths:
            return False
        match = ORCA_JOB_COMMENT.match(entry.stream.read(MAX_ORCA_HEADER_SIZE).decode(errors="replace"))
        entry.stream.seek(0)
        directory = entry.name.rpartition("/")[0]
        return match is not None and f"{directory}/{match[1].rpartition('/')[2]}" in self._job_paths


class Pc9SpinList:
    """PC9 is neutral. Its listed molecules are doublets if their electron count is odd, and otherwise triplets."""

    def __init__(self) -> None:
        self._open_shell_ids: set[int] | None = None
        self._has_records = False
        self._has_warned = False

    def consume_entry(self, entry: Entry) -> bool:
        """Return True if `entry` is the list, which is then read, or PC9's template file."""
        if entry.name.endswith(PC9_LIST_NAME) and entry.is_member:
            if self._has_records and self._open_shell_ids is None:
                raise _create_order_error(entry)
            self._open_shell_ids = _parse_pc9_ids(entry.read_text())
            return True
        is_in_pc9 = self._open_shell_ids is not None or "PC9_data" in entry.name
        return entry.is_member and is_in_pc9 and entry.name.endswith(f"/{PC9_TEMPLATE_NAME}")

    def add_declarations(self, record: Record) -> None:
        if record.fields is not PC9_FIELDS:
            return
        record.declare_state("charge", 0, "the PC9 format")
        if not record.id.isdecimal():
            return
        if not self._has_records and self._open_shell_ids is None:
            list_path = Path(record.file).absolute().parent.with_name(PC9_LIST_NAME)  # the source is PC9_data/XYZ
            if list_path.is_file():
                self._open_shell_ids = _parse_pc9_ids(list_path.read_text(encoding="utf-8", errors="replace"))
        self._has_records = True
        if self._open_shell_ids is None:
            self._warn_once(f"These PC9 files have no {PC9_LIST_NAME}, so triplets are stored as singlets.")
            return
        is_radical = sum(record.numbers) % 2
        is_listed = int(record.id) in self._open_shell_ids
        if is_radical and not is_listed:
            self._warn_once(f"{PC9_LIST_NAME} omits the radical {record.id}, so it may omit triplets too.")
        record.declare_state("multiplicity", 2 if is_radical else 3 if is_listed else 1, PC9_LIST_NAME)

    def _warn_once(self, message: str) -> None:
        if not self._has_warned:
            events.emit_event(events.MessageEvent(message))
        self._has_warned = True


def _parse_state_file(path: Path, text: str) -> list[tuple[str, str, str]]:
    if path.name in XTB_STATE_KEYS:
        return [(XTB_STATE_KEYS[path.name], "".join(text.split()[:1]), str(path))]
    return [(key, value, f"{group_name} in {path}") for key, value, group_name in parse_control(text)]


def _create_order_error(entry: Entry) -> PseudosigError:
    return PseudosigError(
        f"{entry.name} comes after the molecules whose state it declares. Unpack the archive and pass the directory."
    )


def _parse_pc9_ids(text: str) -> set[int]:
    """Return the nine-digit file names in the list or, if it has none, the number that starts each line."""
    names = re.findall(r"(?<![\d.])\d{9}(?!\d)", text)
    line_start = r"(?mi)^[ \t]*(?:PubChem\w*[ \t]+)?(\d{1,9})\b(?![ \t]+(?:radicals|triplets|molecules))"
    return set(map(int, names or re.findall(line_start, text)))
