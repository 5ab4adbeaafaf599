"""One input file, on disk or inside an archive."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import IO

from pseudosig_cli.data.io import limits
from pseudosig_cli.data.io.archives.compression import BLOCK_SIZE
from pseudosig_cli.data.io.records import InvalidRecord
from pseudosig_cli.errors import PseudosigError


@dataclass(slots=True)
class Entry:
    """A decompressed file, readable until the iterator that yielded it advances."""

    name: str  # as shown in messages
    stem: str  # the default id, if the file holds one molecule
    suffix: str  # lowercase, without the compression suffix
    stream: IO[bytes]
    is_member: bool = False  # of a directory or archive, as opposed to named by the user
    path: Path | None = None  # the file on disk with the same content, if any

    def iter_lines(self) -> Iterator[str]:
        return chain.from_iterable(self._iter_line_blocks())

    def read_text(self) -> str:
        return "\n".join("\n".join(lines) for lines in self._iter_line_blocks() if lines)

    def _iter_line_blocks(self) -> Iterator[list[str]]:
        partial_line = b""
        while block := self.stream.read(BLOCK_SIZE):
            if b"\0" in block:
                raise InvalidRecord("it has null bytes, so it is UTF-16 text or a binary file. Save it as UTF-8 text")
            if len(partial_line) > limits.MAX_LINE_LENGTH:
                raise InvalidRecord(
                    f"a line is over the limit of {limits.MAX_LINE_LENGTH:,} characters. Check the file"
                )
            block = partial_line + block
            # A final \r may be half of a \r\n.
            end = max(block.rfind(b"\n"), block.rfind(b"\r", 0, -1)) + 1
            partial_line = block[end:]
            yield _decode_lines(block[:end])
        if partial_line:
            yield _decode_lines(partial_line + b"\n")

    @contextmanager
    def as_file(self) -> Iterator[Path]:
        """Yield a path with this content, for libraries that do not accept streams."""
        if self.path:
            yield self.path.resolve()
            return
        with tempfile.TemporaryDirectory() as directory:
            temporary_path = Path(directory, "decompressed")
            with temporary_path.open("wb") as output:
                shutil.copyfileobj(self.stream, output)
            try:
                yield temporary_path
            except PseudosigError as error:
                raise PseudosigError(str(error).replace(str(temporary_path), self.name)) from error


def _decode_lines(complete_lines: bytes) -> list[str]:
    text = complete_lines.decode(errors="replace").replace("\ufeff", "")
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text.split("\n")[:-1]
