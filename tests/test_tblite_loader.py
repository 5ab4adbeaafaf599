import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from pseudosig_cli import tblite_loader

SCRIPT = """
import ctypes, sys
if sys.argv[1] == "reference":
    import tblite.interface
from ase.build import molecule
from pseudosig_cli.proxy import xtb
pyridine = molecule("C5H5N")
print(*xtb.run_calculation("GFN2/ALPB", pyridine.numbers, pyridine.positions, 0, 1)[0])
assert not hasattr(ctypes.CDLL(None), "dgemm_")
"""


def run_calculation(variant):
    """Return the values, and the dynamic linker's log lines on tblite's `dgemm_`."""
    command = [sys.executable, "-c", SCRIPT, variant]
    result = subprocess.run(command, env=os.environ | {"LD_DEBUG": "bindings"}, capture_output=True, text=True)
    assert result.returncode == 0
    bindings = [line for line in result.stderr.splitlines() if "_libtblite" in line and "`dgemm_'" in line]
    return [float(value) for value in result.stdout.split()], "\n".join(bindings)


def test_tblite_binds_to_aliases_with_equal_values():
    if not (spec := find_spec("tblite")) or not Path(spec.origin).parent.with_suffix(".libs").exists():
        pytest.skip("tblite is not the Linux wheel")
    expected, reference_bindings = run_calculation("reference")
    values, bindings = run_calculation("openblas")
    assert "libblas" in reference_bindings
    assert "/proc/self/fd/" in bindings and "libblas" not in bindings
    assert values == pytest.approx(expected, abs=1e-9)


def test_linking_is_skipped_for_other_builds(monkeypatch):
    monkeypatch.setattr(tblite_loader, "find_spec", lambda _: find_spec("json"))
    monkeypatch.setattr(tblite_loader.ctypes, "CDLL", lambda path: pytest.fail(f"{path} was loaded"))
    tblite_loader.link_tblite_to_openblas.__wrapped__()
