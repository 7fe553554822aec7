"""The files of an NNEF model, in a folder or an archive. An archive is read in memory, never unpacked."""

import posixpath
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers.limits import MAX_FILE_BYTES, MAX_TENSORS, check_count

GRAPH = "graph.nnef"
Files = Callable[[str], bytes | None]  # by path from the graph's folder; None if there is no such file


def open_model(path: Path) -> Files:
    """`path` is the model's folder, a folder or an archive that holds it, or its graph."""
    if path.is_dir():
        nearest = [path / GRAPH] if (path / GRAPH).is_file() else path.glob(f"*/{GRAPH}")
        return _beside(Path(_only_graph(path, [str(graph) for graph in nearest if graph.is_file()])))
    is_zip = zipfile.is_zipfile(path)
    try:
        if not is_zip and path.suffix.lower() == ".nnef" and not tarfile.is_tarfile(path):
            return _beside(path)
        members = _zip_members(path) if is_zip else _tar_members(path)
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError) as error:
        raise ModelError(f"{path} is not a tar or zip archive, or is truncated or corrupt") from error
    folder = posixpath.dirname(
        _only_graph(path, [name for name in members if posixpath.basename(name) == GRAPH])
    )
    return lambda name: members.get(posixpath.join(folder, name))


def _only_graph(path: Path, graphs: list[str]) -> str:
    if not graphs:
        raise ModelError(
            f"{path} is not an NNEF model: it holds no {GRAPH}. Give any other model as the file itself"
        )
    if len(graphs) > 1:
        raise ModelError(f"{path} holds several NNEF models, {sorted(graphs)}: give the folder of one")
    return graphs[0]


def _beside(graph: Path) -> Files:
    def read(name: str) -> bytes | None:
        file = graph if name == GRAPH else graph.parent / name
        try:
            if not file.is_file():
                return None
            check_count(f"bytes in {name}", file.stat().st_size, MAX_FILE_BYTES)
            return file.read_bytes()
        except OSError as error:
            raise ModelError(f"cannot read {file}: {error.strerror}") from error

    return read


def _zip_members(path: Path) -> dict[str, bytes]:
    with zipfile.ZipFile(path) as archive:
        check_count("bytes unpacked", sum(member.file_size for member in archive.infolist()), MAX_FILE_BYTES)
        return {
            posixpath.normpath(name): archive.read(name) for name in archive.namelist() if name[-1:] != "/"
        }


def _tar_members(path: Path) -> dict[str, bytes]:
    members, total = {}, 0
    with tarfile.open(path) as archive:
        for count, member in enumerate(archive):
            total += member.size
            check_count("bytes unpacked", total, MAX_FILE_BYTES)
            check_count("files", count, MAX_TENSORS)
            if member.isfile() and (file := archive.extractfile(member)):
                members[posixpath.normpath(member.name)] = file.read()
    return members
