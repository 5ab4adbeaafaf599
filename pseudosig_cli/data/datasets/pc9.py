"""PC9 (Glavatskikh, Leguy, Hunault, Cauchy and Da Mota 2019): 99,234 PubChem molecules of QM9's size."""

import zipfile
from collections.abc import Iterator

from pseudosig_cli import events
from pseudosig_cli.data.datasets.download import Download
from pseudosig_cli.data.io.loader import MoleculeLoader
from pseudosig_cli.data.molecules import MoleculeSet

ARCHIVE = Download("PC9_data.zip", "https://ndownloader.figshare.com/files/16526123")


def download_molecules() -> Iterator[MoleculeSet]:
    remedy = f"run `pseudosig prepare {ARCHIVE.name} -o pc9.h5`."
    archive = ARCHIVE.fetch(remedy)
    if not zipfile.is_zipfile(archive):  # no checksum is published, and a server may respond with a web page
        archive.unlink()
        raise ARCHIVE.build_error("the response was not a zip archive", remedy)
    loader = MoleculeLoader(skip_invalid=True)
    yield from loader.load_sources([archive])
    for skipped in loader.skipped_records:
        events.emit_event(events.MessageEvent(f"Skipped in pc9: {skipped}"))
