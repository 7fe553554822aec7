"""The list of a package's files. It vouches for binaries, which have no first line to sign, and tells a later
compile which files in subfolders are this output's and not another's."""

import re
import zlib
from collections.abc import Iterable
from pathlib import Path

from tvm_cmsis_ext.codegen.writers.signature import is_as_generated, signed

MANIFEST = ".tvm-cmsis-files"

Entry = tuple[str, int]  # a path within the folder, and the CRC-32 of the file


def entry(name: str, content: bytes) -> Entry:
    return name, zlib.crc32(content)


def text_of(entries: Iterable[Entry]) -> str:
    return signed(MANIFEST, "".join(f"{checksum:08x} {name}\n" for name, checksum in sorted(entries)))


def entries_in(folder: Path) -> set[Entry]:
    """What the folder's manifest lists, if it has one that is unedited. No path leads out of the folder."""
    if not is_as_generated(folder / MANIFEST):
        return set()
    rows = re.findall(
        r"^([0-9a-f]{8}) (\w[\w.-]*(?:/\w[\w.-]*)*)$", (folder / MANIFEST).read_text(), re.MULTILINE
    )
    return {(name, int(checksum, 16)) for checksum, name in rows}
