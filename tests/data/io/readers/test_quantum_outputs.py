"""Real Gaussian and ORCA outputs, compared with cclib and with corrupt lines."""

import re

import cclib
import numpy as np
import pytest

from pseudosig_cli.data.io import sources
from pseudosig_cli.errors import PseudosigError

NAMES = ["gaussian/dvb_ir.out", "gaussian/dvb_nmr.log", "gaussian/water_ccsdt.log", "orca/dvb_sp.out"]


@pytest.mark.parametrize("name", NAMES)
def test_geometry_and_frontier_orbitals_match_cclib(name, shared):
    molecules = sources.load_molecules(shared / "samples" / name)
    expected = cclib.io.ccread(str(shared / "samples" / name))
    np.testing.assert_allclose(molecules.positions, expected.atomcoords[-1])
    frontier = [molecules.labels[key].values[0] for key in ("homo", "lumo")]
    np.testing.assert_allclose(frontier, expected.moenergies[0][expected.homos[0] :][:2], atol=1e-4)


@pytest.mark.parametrize("name", ["gaussian/water_ccsdt.log", "orca/water_ccsd_t.out"])
def test_corrupt_line_is_refused_or_keeps_all_atoms(name, shared, write_file):
    lines = (shared / "samples" / name).read_text().splitlines()
    starts = [index for index, line in enumerate(lines) if re.search("orientation|CARTESIAN|Done|FINAL|occ\\.", line)]
    atom_counts = set()
    for index in {start + offset for start in starts for offset in range(8)}:
        corrupt_line = lines[index][: len(lines[index]) // 2] + "*****"
        path = write_file("job.out", "\n".join([*lines[:index], corrupt_line, *lines[index + 1 :]]))
        try:
            atom_counts.add(len(sources.load_molecules(path).numbers))
        except PseudosigError:
            atom_counts.add(None)
    assert atom_counts == {3, None}
