"""SMILES, in a list or a table. They have no coordinates, so their records are valid only after embedding."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain

from rdkit import Chem, rdBase

from pseudosig_cli.data.io import limits, tables
from pseudosig_cli.data.io.archives import Entry
from pseudosig_cli.data.io.electronic_state import is_state_key
from pseudosig_cli.data.io.number_parsing import MISSING_VALUES
from pseudosig_cli.data.io.readers.bond_graphs import get_graph_declarations
from pseudosig_cli.data.io.records import MISSING_SMILES_MESSAGE, InvalidRecord, Record
from pseudosig_cli.events import MessageEvent, emit_event

NO_COORDINATES_MESSAGE = "it is a SMILES with no 3D coordinates. Build them with `pseudosig prepare --embed`"
LIST_HEADER = re.compile(r"(?i)\w*smiles(\s+(\w*name|\w*id|title))?")
SMILES_LINE = re.compile(r"(\S+(?: +\|[^|]*\|)?)\s*([^\t]*)")  # SMILES with its CXSMILES extension, then the name
# By priority: the variant with stereochemistry, the plain title, any column but the solvent's, any column.
SMILES_TITLE_PATTERNS = (r"iso(meric)?[\W_]?smiles", "smiles", "(?!.*solvent).*", ".*")


def read_list(entry: Entry) -> Iterator[Record]:
    """Read one SMILES and an optional name per line. A header with other columns makes the file a table."""
    lines = (line for line in map(str.strip, entry.iter_lines()) if line and not line.startswith("#"))
    first_line = next(lines, "")
    if LIST_HEADER.fullmatch(first_line):
        first_line = ""
    elif "smiles" in first_line.lower() and not _parse_smiles(first_line.split()[0]):
        entry.stream.seek(0)
        yield from read_table(entry)
        return
    for match in filter(None, map(SMILES_LINE.match, chain([first_line], lines))):
        record = create_record(match[1], match[2].strip())
        record.columns = {"smiles": match[1]}
        yield record


def read_table(entry: Entry) -> Iterator[Record]:
    all_tables = tables.read_tables(entry)
    smiles_tables = [table for table in all_tables if "smiles" in "".join(table.header).lower()] or all_tables
    for table in all_tables:
        if table in smiles_tables:
            yield from _read_rows(table, entry)
        else:
            emit_event(MessageEvent(f"{table.name} was not read: it has no SMILES column."))


def _read_rows(table: tables.Table, entry: Entry) -> Iterator[Record]:
    smiles_column = _find_smiles_column(table.header, entry)
    id_column = table.find_id_column()
    state_columns = [index for index, title in enumerate(table.header) if is_state_key(title)]
    fields, rows = table.extract_fields(smiles_column, id_column, *state_columns)
    column_indices = table.get_column_indices()
    for cells, values in zip(table.rows, rows, strict=True):
        states = [(table.header[index], cells[index]) for index in state_columns]
        record = create_record(cells[smiles_column], "" if id_column is None else cells[id_column], states)
        record.fields = fields
        record.values = values
        record.columns = {title: cells[index] for title, index in column_indices.items()}
        yield record


def _find_smiles_column(header: Sequence[str], entry: Entry) -> int:
    titles = {index: title.lower() for index, title in enumerate(header) if "smiles" in title.lower()}
    if not titles:
        raise InvalidRecord(
            "it is a table with no coordinates and no SMILES column. To use it as labels, "
            f"run `pseudosig prepare MOLECULES --labels-from {entry.name}`"
        )
    for pattern in SMILES_TITLE_PATTERNS:
        indices = [index for index, title in titles.items() if re.fullmatch(pattern, title)]
        if len(indices) == 1:
            return indices[0]
    raise InvalidRecord(
        f"it has several SMILES columns ({', '.join(header[index] for index in titles)}). "
        "Rename the column of the molecules to 'smiles'"
    )


def _parse_smiles(smiles: str) -> Chem.Mol | None:
    with rdBase.BlockLogs():
        return Chem.MolFromSmiles(smiles) if 0 < len(smiles) <= limits.MAX_ATOM_COUNT else None


def create_record(smiles: str, name: str, states: Sequence[tuple[str, str]] = ()) -> Record:
    """`states` holds the title and the cell of each charge or spin column."""
    if len(smiles) > limits.MAX_ATOM_COUNT:
        return Record(id=name, error_message=limits.TOO_MANY_ATOMS, needs_embedding=True)
    if smiles.lower() in MISSING_VALUES:
        return Record(id=name or smiles, error_message=MISSING_SMILES_MESSAGE, needs_embedding=True)
    record = Record(id=name or smiles, needs_embedding=True)
    graph = _parse_smiles(smiles)
    if graph is None or graph.HasProp("_Name"):  # RDKit takes any text after a space for a name
        record.error_message = f"'{smiles[:80]}' is not a valid SMILES. Correct or remove it"
        return record
    record.declarations = get_graph_declarations(graph, "the SMILES")
    for title, cell in states:
        record.declare_state(title, cell, f"the column '{title}'")
    if not record.error_message:
        record.error_message = NO_COORDINATES_MESSAGE
        record.graph = graph
    return record
