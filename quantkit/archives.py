"""Reading zip archives that may be damaged, or may unpack to far more than they claim."""

import zipfile
import zlib

DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OverflowError)
"""What reading raises. A RuntimeError is an encrypted member, or a feature that zipfile lacks."""


def read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    """Never unpacks more than the member's declared size, which the caller can check beforehand."""
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise zipfile.BadZipFile(f"{member.filename} is neither stored nor deflated")
    with archive.open(member) as file:
        return file.read(member.file_size + 1)
