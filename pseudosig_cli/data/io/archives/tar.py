"""The members of a tar stream, in stored order."""

import io
import re
import tarfile
import zlib
from collections.abc import Generator, Iterator
from typing import IO

from pseudosig_cli.data.io import limits
from pseudosig_cli.data.io.archives.compression import BLOCK_SIZE
from pseudosig_cli.errors import PseudosigError

# PAX header fields that affect the next member. Most PAX headers hold only timestamps.
PAX_OVERRIDE_PATTERN = re.compile(rb" (path|size)=|GNU\.sparse")


def iter_members(source: str, stream: IO[bytes], packed_size: int) -> Iterator[tuple[str, IO[bytes], int]]:
    """Yield the name, content and size of each regular file."""
    unpacked_size = 0
    with tarfile.open(fileobj=stream, mode="r:") as archive:
        while info := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # tarfile otherwise retains every header
            unpacked_size += info.size
            limits.check_unpacked_size(source, unpacked_size, packed_size)
            if info.isdir():
                continue
            content = archive.extractfile(info) if info.isfile() else None
            if content is None:
                raise PseudosigError(
                    f"{source}: '{info.name}' is a link or a device. Archive the target files (tar -h)."
                )
            yield info.name, content, info.size
            archive.offset = yield from _iter_small_files(stream, archive.offset)
        # tarfile treats a corrupt or missing header as the end of the archive. A complete one ends in zeros.
        padding = stream.read(BLOCK_SIZE)
        if not padding or padding.strip(b"\0"):
            raise tarfile.ReadError("unexpected end of archive")


def _iter_small_files(stream: IO[bytes], offset: int) -> Generator[tuple[str, IO[bytes], int], None, int]:
    """Yield the consecutive small regular files at `offset`, and return the offset after them.

    This is a fast path: tarfile parses a header more slowly than the xyz reader parses a molecule.
    """
    stream.seek(offset)
    while (size := _parse_small_size(header := stream.read(tarfile.BLOCKSIZE))) is not None:
        padded_size = size + -size % tarfile.BLOCKSIZE
        content = stream.read(padded_size)
        type_flag = header[156:157]
        if len(content) < padded_size:
            raise tarfile.ReadError("unexpected end of archive")
        if type_flag == tarfile.REGTYPE:
            yield header[:100].partition(b"\0")[0].decode(errors="replace"), io.BytesIO(content[:size]), size
        elif type_flag != tarfile.XHDTYPE or PAX_OVERRIDE_PATTERN.search(content):
            break
        offset += tarfile.BLOCKSIZE + padded_size
    return offset


def _parse_small_size(header: bytes) -> int | None:
    """Return the size in `header`, or None if it is corrupt, has a name prefix or exceeds BLOCK_SIZE."""
    try:
        size = int(header[124:135], 8)
        checksum = int(header[148:154], 8)
    except ValueError:
        return None
    # The checksum is the byte sum with its own field as spaces. The low half of Adler-32 is a fast byte sum.
    byte_sum = (zlib.adler32(header, 0) & 0xFFFF) - sum(header[148:156]) + 8 * ord(" ")
    return size if byte_sum == checksum and 0 <= size < BLOCK_SIZE and header[345:346] == b"\0" else None
