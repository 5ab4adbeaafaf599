"""Reading a corpus as chunks of SMILES or structures, and the molecules to exclude from it as graph hashes."""

from collections.abc import Iterator, Sequence
from itertools import chain, zip_longest
from pathlib import Path

import numpy as np
from rdkit import Chem, rdBase

from pseudosig_cli.data.graph_hash import HashArray, compute_graph_hashes
from pseudosig_cli.data.io import archives, sources
from pseudosig_cli.data.io.loader import MoleculeLoader
from pseudosig_cli.data.io.readers.smiles import NO_COORDINATES_MESSAGE, SMILES_LINE
from pseudosig_cli.data.molecules import MoleculeSet
from pseudosig_cli.errors import PseudosigError
from pseudosig_cli.proxy.corpus.structures import hash_molecule

SMILES_PER_CHUNK = 100
STRUCTURES_PER_CHUNK = 200

Chunk = list[str] | MoleculeSet


def read_chunks(corpus: Sequence[str | Path]) -> list[Chunk]:
    """Return one chunk of each source in turn, so that a time-limited run reaches all of them."""
    paths = [sources.locate_source(source) for source in corpus]
    return list(filter(None, chain.from_iterable(zip_longest(*map(_read_source, paths)))))


def read_graph_hashes(data: Sequence[str | Path]) -> HashArray:
    """Return the sorted graph hashes of `data`. SMILES, in a list or a table, need no embedding."""
    hashes = []
    for path in map(sources.locate_source, data):
        if sources.is_cache(path):
            chunks = sources.stream_molecules(path)
        else:
            loader = MoleculeLoader(only=())
            records = list(loader.read_records(path))
            hashes += [hash_molecule(each.graph) for each in records if each.error_message == NO_COORDINATES_MESSAGE]
            records = [each for each in records if each.error_message != NO_COORDINATES_MESSAGE]
            chunks = loader.load_records(records) if records else iter(())
        for molecules in chunks:
            hashes += compute_graph_hashes(molecules).tolist()
    return np.unique(np.array(hashes, np.uint64))


def _read_source(path: Path) -> Iterator[Chunk]:
    if not path.name.lower().endswith((".smi", ".smi.gz")):
        return (chunk.select_labels() for chunk in sources.stream_molecules(path, STRUCTURES_PER_CHUNK, labels=()))
    # The workers parse the SMILES: here, that would delay the start of a large corpus by minutes.
    with archives.translate_archive_errors(path):
        lines = [line.strip() for entry in archives.iter_entries(path) for line in entry.iter_lines()]
    smiles = [match[1] for line in lines if not line.startswith("#") and (match := SMILES_LINE.match(line))]
    with rdBase.BlockLogs():
        if not any(map(Chem.MolFromSmiles, smiles[:SMILES_PER_CHUNK])):
            cause = f"starts with {smiles[0][:80]!r}, which is not a valid SMILES" if smiles else "holds no SMILES"
            raise PseudosigError(f"{path} {cause}. Write one SMILES at the start of each line.")
    return (smiles[start : start + SMILES_PER_CHUNK] for start in range(0, len(smiles), SMILES_PER_CHUNK))
