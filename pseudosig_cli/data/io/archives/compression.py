"""Streaming decompression with a limit on the output size."""

import gzip
import io
import lzma
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

from pseudosig_cli.data.io import limits
from pseudosig_cli.errors import PseudosigError

BLOCK_SIZE = 2**20


def _open_bzip2(raw: IO[bytes]) -> IO[bytes]:
    import indexed_bzip2  # five times as fast as the standard library, and QM9 is published as bzip2

    return indexed_bzip2.open(raw, parallelization=1)  # its own threads abort Python if a file is still open at exit


DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {".gz": gzip.open, ".bz2": _open_bzip2, ".xz": lzma.open}


def open_decompressed(
    name: str, raw: IO[bytes], packed_size: int, compression: str, *, prefetch: bool = False
) -> IO[bytes]:
    """Open `raw`, of `packed_size` bytes. With `prefetch`, a worker thread owns `raw` until the result is closed."""
    try:
        stream = DECOMPRESSORS[compression](raw)
    except (ValueError, RuntimeError) as error:
        raise build_corruption_error(name, error) from error
    return io.BufferedReader(
        _SizeLimitedReader(name, _PrefetchReader(stream) if prefetch else stream, packed_size), BLOCK_SIZE
    )


def build_corruption_error(name: str, error: Exception) -> PseudosigError:
    return PseudosigError(f"{name} is corrupt or truncated ({error}). Copy or download it again.")


class _PrefetchReader:
    """Decompresses the next block on a worker thread while the caller parses the current one."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._executor = ThreadPoolExecutor(1)
        self._next_block = self._executor.submit(stream.read, BLOCK_SIZE)

    def read(self, size: int) -> bytes:
        block = self._next_block.result()
        self._next_block = self._executor.submit(self._stream.read, size)
        return block

    def seek(self, offset: int) -> int:
        position = self._executor.submit(self._stream.seek, offset).result()
        self._next_block = self._executor.submit(self._stream.read, BLOCK_SIZE)
        return position

    def close(self) -> None:
        self._executor.shutdown()
        self._stream.close()


class _SizeLimitedReader(io.RawIOBase):
    """Enforces the size limit. Buffers recent output, because seeking a decompressor backward restarts it."""

    def __init__(self, name: str, stream: IO[bytes] | _PrefetchReader, packed_size: int) -> None:
        self._name = name
        self._stream = stream
        self._packed_size = packed_size
        self._window = b""
        self._window_end = 0  # the stream offset at which the window ends
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position}[whence]
        if self._position < self._window_end - len(self._window):
            self._window = b""
            self._window_end = self._stream.seek(0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        while self._position >= self._window_end:
            if not self._read_block():
                return 0
        block = memoryview(self._window)[self._position - self._window_end :][: len(buffer)]
        buffer[: len(block)] = block
        self._position += len(block)
        return len(block)

    def _read_block(self) -> bool:
        try:
            block = self._stream.read(BLOCK_SIZE)
        except Exception as error:  # each decompressor raises its own exception types
            raise build_corruption_error(self._name, error) from error
        self._window = self._window[-BLOCK_SIZE:] + block
        self._window_end += len(block)
        limits.check_unpacked_size(self._name, self._window_end, self._packed_size)
        return bool(block)

    def close(self) -> None:
        self._stream.close()
        super().close()
