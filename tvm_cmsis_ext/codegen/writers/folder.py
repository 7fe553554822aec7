"""Writes the output folder, so that it holds one whole output and the user's files are never touched."""

import errno
import shutil
import signal
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from tvm_cmsis_ext.codegen.writers.signature import claims_to_be_generated, is_as_generated, signed
from tvm_cmsis_ext.errors import Error

_LOCK = ".tvm-cmsis-lock"
_STAGING = ".tvm-cmsis-staging"
_UNFINISHED = '#error "tvm-cmsis has not finished writing this folder. Compile the model again."\n'

Change = tuple[Path, str | None]  # a file's new text, or None to delete it


def write_folder(folder: Path, files: Mapping[str, str]) -> None:
    try:
        with _locked(folder), _staging(folder) as staging:
            texts = {folder / name: text for name, text in files.items()}
            for path in texts:
                _refuse_to_overwrite(path)
            stale = [path for path in folder.glob("*.[chS]") if path not in texts and is_as_generated(path)]
            _apply(_in_safe_order({**texts, **dict.fromkeys(stale)}), staging)
    except OSError as error:
        raise Error(f"cannot write to {folder}: {error.strerror}") from error


def _refuse_to_overwrite(path: Path) -> None:
    if path.exists() and not is_as_generated(path):
        was_ours = path.is_file() and claims_to_be_generated(path)
        why = "has been edited since it was generated" if was_ours else "was not written by tvm-cmsis"
        raise Error(f"{path} {why}, and would be overwritten: move it, or choose another output folder")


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


def _in_safe_order(changes: Mapping[Path, str | None]) -> list[Change]:
    """Makes the headers an #error while the other files change. No system replaces several files at once,
    and a kill must not leave a mix of two models that builds."""
    headers = [path for path in changes if path.suffix == ".h"]
    return [
        *((header, signed(header.name, _UNFINISHED)) for header in headers),
        *((path, text) for path, text in changes.items() if path not in headers),
        *((header, changes[header]) for header in headers),
    ]


def _apply(changes: Sequence[Change], staging: Path) -> None:
    """Renames each file over the old one, so that none is ever missing. A failure restores them all."""
    backups: dict[Path, Path | None] = {}
    drafts: list[tuple[Path, Path | None]] = []
    for number, (path, text) in enumerate(changes):
        if path not in backups:
            backup = staging / f"{number}.old"
            backups[path] = Path(shutil.copy2(path, backup, follow_symlinks=False)) if path.exists() else None
        draft = staging / f"{number}.new"
        if text is not None:
            draft.write_bytes(text.encode())
        drafts.append((path, None if text is None else draft))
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


def _put(path: Path, source: Path | None) -> None:
    if source is None:
        path.unlink(missing_ok=True)
    else:
        path.parent.mkdir(exist_ok=True)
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
