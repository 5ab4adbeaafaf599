"""Importing tblite, linked to SciPy's OpenBLAS. Its Linux wheel bundles the reference BLAS, which halves its speed.

SciPy's wheel exports `scipy_dgemm_` where tblite imports `dgemm_`, so preloading it has no effect. A generated shared
library with no code supplies the plain names as aliases, and names tblite's extension module as its dependency. The
dynamic linker then resolves the imports of that module, and of no other, to the aliases first.
"""

import ctypes
import functools
import mmap
import os
import struct
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from pseudosig_cli.errors import PseudosigError

ROUTINES = (
    *("daxpy", "ddot", "dgemm", "dgemv", "dsymm", "dsymv", "dsyrk", "dtrsm"),
    *("dgesv", "dgetrf", "dgetri", "dgetrs", "dpotrf", "dsyevd", "dsyevr", "dsygst", "dsytrf", "dsytri", "dsytrs"),
)
# Constants of the ELF specification.
DT_NULL, DT_NEEDED, DT_HASH, DT_STRTAB, DT_SYMTAB, DT_STRSZ, DT_SYMENT = 0, 1, 4, 5, 6, 10, 11
PT_LOAD, PT_DYNAMIC, PT_GNU_STACK = 1, 2, 0x6474E551
PF_READ_WRITE = 6
GLOBAL_FUNCTION = 0x12
SHN_ABS = (
    0xFFF1  # the symbol's value is an absolute address; glibc has honored this since 2.28, which torch requires too
)
HEADER_SIZE = 64
PROGRAM_HEADER = struct.Struct("<IIQQQQQQ")
SYMBOL = struct.Struct("<IBBHQQ")


def import_tblite() -> None:
    link_tblite_to_openblas()
    try:
        import tblite.interface  # noqa: F401  (loads its OpenMP library, so that a thread limit finds it)
    except ImportError as error:
        raise PseudosigError(
            "xTB needs the tblite package, which has no wheel for this platform. Install conda-forge's "
            "tblite-python, or train with --proxy none and predict with --network-only."
        ) from error


@functools.cache
def link_tblite_to_openblas() -> None:
    """Call this before importing tblite. It does nothing unless tblite and SciPy are both Linux wheels."""
    extension = _find_wheel_file("tblite", "tblite/_libtblite*-linux-gnu.so")
    openblas = _find_wheel_file("scipy", "scipy.libs/libscipy_openblas-*.so")
    if not (extension and openblas and _find_wheel_file("tblite", "tblite.libs/liblapack-*")):
        return
    with suppress(OSError, AttributeError):  # a sandbox without /proc, or renamed symbols: the bundled BLAS stays
        library = ctypes.CDLL(str(openblas))
        addresses = {f"{name}_": _get_address(library, f"scipy_{name}_") for name in ROUTINES}
        descriptor = os.memfd_create("openblas-aliases")  # stays open, since the linker identifies a library by path
        os.write(descriptor, _build_alias_library(addresses, extension))
        ctypes.CDLL(f"/proc/self/fd/{descriptor}")


def _get_address(library: ctypes.CDLL, symbol: str) -> int:
    return ctypes.cast(library[symbol], ctypes.c_void_p).value or 0


def _find_wheel_file(package: str, pattern: str) -> Path | None:
    """Return a match of `pattern` in the directory in which `package` is installed."""
    spec = find_spec(package)
    return next(Path(spec.origin).parents[1].glob(pattern), None) if spec and spec.origin else None


def _build_alias_library(addresses: dict[str, int], dependency: Path) -> bytes:
    """Return a 64-bit little-endian ELF library that exports `addresses` by name and loads `dependency`."""
    strings = b"\0" + bytes(dependency) + b"\0"
    symbols = bytes(SYMBOL.size)
    for name, address in addresses.items():
        symbols += SYMBOL.pack(len(strings), GLOBAL_FUNCTION, 0, SHN_ABS, address, 0)
        strings += name.encode() + b"\0"
    count = len(addresses)
    hash_table = struct.pack(f"<{count + 4}I", 1, count + 1, count, 0, *range(count))  # one bucket chains all symbols

    dynamic_offset = HEADER_SIZE + 3 * PROGRAM_HEADER.size
    dynamic_size = 7 * 16
    symbol_offset = dynamic_offset + dynamic_size
    hash_offset = symbol_offset + len(symbols)
    string_offset = hash_offset + len(hash_table)
    entries = {DT_NEEDED: 1, DT_SYMTAB: symbol_offset, DT_SYMENT: SYMBOL.size, DT_HASH: hash_offset}
    entries |= {DT_STRTAB: string_offset, DT_STRSZ: len(strings), DT_NULL: 0}
    dynamic = b"".join(struct.pack("<qQ", *entry) for entry in entries.items())

    with dependency.open("rb") as file:
        identification = file.read(24)  # class, file type and machine
    header = identification + struct.pack("<QQQI6H", 0, HEADER_SIZE, 0, 0, HEADER_SIZE, PROGRAM_HEADER.size, 3, 0, 0, 0)
    segments = {PT_LOAD: (0, string_offset + len(strings)), PT_DYNAMIC: (dynamic_offset, dynamic_size)}
    segments |= {PT_GNU_STACK: (0, 0)}  # without it, the library would request an executable stack
    for kind, (offset, size) in segments.items():
        header += PROGRAM_HEADER.pack(kind, PF_READ_WRITE, offset, offset, offset, size, size, mmap.PAGESIZE)
    return header + dynamic + symbols + hash_table + strings
