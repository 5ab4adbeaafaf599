"""Input limits, far above real use, so that a malformed file is refused before it exhausts memory."""

from zipfile import ZipFile

from pseudosig_cli.errors import PseudosigError

MAX_ATOM_COUNT = 10_000
MAX_LINES_PER_RECORD = 50 * MAX_ATOM_COUNT
MAX_LINE_LENGTH = 2**24
# A compressed file may expand to the larger of these limits. Molecule files compress by a factor of 3 to 20.
MAX_UNPACKED_BYTES = 2**28
MAX_COMPRESSION_RATIO = 200

TOO_MANY_ATOMS = f"it has more than the limit of {MAX_ATOM_COUNT:,} atoms. Extract the region of interest"
TOO_MANY_LINES = f"no molecule starts within the limit of {MAX_LINES_PER_RECORD:,} lines. Check the file"


def check_unpacked_size(name: str, unpacked_size: int, packed_size: int) -> None:
    if unpacked_size > MAX_UNPACKED_BYTES and unpacked_size > MAX_COMPRESSION_RATIO * packed_size:
        raise PseudosigError(
            f"{name} unpacks to more than the limit of {MAX_UNPACKED_BYTES >> 20} MiB and {MAX_COMPRESSION_RATIO} "
            "times its size. If you trust it, unpack it and pass the result."
        )


def check_zip_size(name: str, archive: ZipFile, packed_size: int) -> None:
    check_unpacked_size(name, sum(info.file_size for info in archive.infolist()), packed_size)
