"""Writes the output folder, so that it holds one whole output and the user's files are never touched."""

import errno
import shutil
import signal
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from tvm_cmsis_ext.codegen.writers import manifest
from tvm_cmsis_ext.codegen.writers.signature import claims_to_be_generated, is_as_generated, signed
from tvm_cmsis_ext.errors import Error

_LOCK = ".tvm-cmsis-lock"
_STAGING = ".tvm-cmsis-staging"
_UNFINISHED = '#error "tvm-cmsis has not finished writing this folder. Compile the model again."\n'

_BUILD_FILES = ("CMakeLists.txt", "zephyr/module.yml")

Files = Mapping[str, str | bytes]  # by path within the folder
Change = tuple[Path, str | bytes | None]  # a file's new content, or None to delete it


def write_folder(folder: Path, files: Files) -> None:
    try:
        with _locked(folder), _staging(folder) as staging:
            _apply(_changes(folder, files), staging)
    except OSError as error:
        raise Error(f"cannot write to {folder}: {error.strerror}") from error


def _changes(folder: Path, files: Files) -> list[Change]:
    old = manifest.entries_in(folder)
    new = {manifest.entry(name, _encoded(files[name])) for name in files if not _is_found_unlisted(name)}
    listed = {name for name, _ in old}

    def is_ours(name: str) -> bool:
        path = folder / name
        is_as_listed = name in listed and path.is_file() and manifest.entry(name, path.read_bytes()) in old
        return is_as_listed or is_as_generated(path)

    for name in (*files, *[manifest.MANIFEST] * bool(new)):
        if (folder / name).exists() and not is_ours(name):
            raise _refusal(folder / name, name in listed)
    earlier = {*(path.name for path in folder.glob("*.[chS]")), *_BUILD_FILES, *listed}
    stale = sorted(filter(is_ours, earlier - set(files)))
    changes = _in_safe_order({folder / name: files.get(name) for name in (*files, *stale)})
    if not old | new:
        return changes
    # While the files change, the manifest vouches for both outputs.
    path = folder / manifest.MANIFEST
    return [(path, manifest.text_of(old | new)), *changes, (path, manifest.text_of(new) if new else None)]


def _is_found_unlisted(name: str) -> bool:
    """Whether a later compile looks at a file of this name even if no manifest lists it."""
    return name in _BUILD_FILES or ("/" not in name and name.endswith((".c", ".h", ".S")))


def _encoded(content: str | bytes) -> bytes:
    return content.encode() if isinstance(content, str) else content


def _refusal(path: Path, is_listed: bool) -> Error:
    was_ours = path.is_file() and (is_listed or claims_to_be_generated(path))
    why = "has been edited since it was generated" if was_ours else "was not written by tvm-cmsis"
    return Error(f"{path} {why}, and would be overwritten: move it, or choose another output folder")


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Makes compiles into one folder take turns. The system frees the lock of one that is killed."""
    with suppress(FileExistsError):
        folder.mkdir(parents=True)
    if not folder.is_dir():
        raise NotADirectoryError(errno.ENOTDIR, "Not a directory")
    with FileLock(folder / _LOCK):
        try:
            yield
        finally:
            with suppress(PermissionError):  # Windows deletes no open file
                (folder / _LOCK).unlink()  # while it is held: a waiter then sees that, and makes a new one


@contextmanager
def _staging(folder: Path) -> Iterator[Path]:
    """A folder inside `folder`, so that files move by renaming. The next run clears a killed run's."""
    staging = folder / _STAGING
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir()
    try:
        yield staging
    finally:
        shutil.rmtree(staging)


def _in_safe_order(changes: Mapping[Path, str | bytes | None]) -> list[Change]:
    """Makes the headers an #error while the other files change. No system replaces several files at once,
    and a kill must not leave a mix of two models that builds."""
    headers = [path for path in changes if path.suffix == ".h"]
    return [
        *((header, signed(header.name, _UNFINISHED)) for header in headers),
        *((path, content) for path, content in changes.items() if path not in headers),
        *((header, changes[header]) for header in headers),
    ]


def _apply(changes: Sequence[Change], staging: Path) -> None:
    """Renames each file over the old one, so that none is ever missing. A failure restores them all."""
    backups: dict[Path, Path | None] = {}
    drafts: list[tuple[Path, Path | None]] = []
    for number, (path, content) in enumerate(changes):
        if path not in backups:
            backup = staging / f"{number}.old"
            backups[path] = Path(shutil.copy2(path, backup, follow_symlinks=False)) if path.exists() else None
        draft = staging / f"{number}.new"
        if content is not None:
            draft.write_bytes(_encoded(content))
        drafts.append((path, None if content is None else draft))
    changed: dict[Path, Path | None] = {}
    with _interrupts_deferred():
        try:
            for path, source in drafts:
                _put(path, source)
                changed[path] = backups[path]
        except OSError:
            for path, source in reversed(changed.items()):
                _put(path, source)
            raise
        finally:
            _remove_emptied(backups, staging.parent)


def _remove_emptied(paths: Iterable[Path], folder: Path) -> None:
    """Removes the subfolders of `paths` that are left with nothing in them."""
    for path in paths:
        for subfolder in path.relative_to(folder).parents[:-1]:
            with suppress(OSError):
                (folder / subfolder).rmdir()


def _put(path: Path, source: Path | None) -> None:
    if source is None:
        path.unlink(missing_ok=True)
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        source.replace(path)


@contextmanager
def _interrupts_deferred() -> Iterator[None]:
    arrived: list[int] = []
    can_handle = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if can_handle else ()
    handlers = {number: signal.signal(number, lambda got, _: arrived.append(got)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for got in arrived:
            signal.raise_signal(got)
