"""Writes the output folder, so that it holds one whole output and the user's files are never touched."""

import shutil
import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tvm_cmsis_ext.codegen.writers.signature import claims_to_be_generated, is_as_generated
from tvm_cmsis_ext.errors import Error

_STAGING = ".tvm-cmsis-staging"


def write_folder(folder: Path, files: Mapping[str, str]) -> None:
    try:
        texts = {folder / name: text for name, text in files.items()}
        for path in texts:
            _refuse_to_overwrite(path)
        stale = [path for path in folder.glob("*.[chS]") if path not in texts and is_as_generated(path)]
        with _staging(folder) as staging:
            drafts = {path: staging / f"{number}.new" for number, path in enumerate(texts)}
            for path, draft in drafts.items():
                draft.write_bytes(texts[path].encode())
            with _interrupts_deferred():
                _swap(drafts, stale, staging)
    except OSError as error:
        raise Error(f"cannot write to {folder}: {error.strerror}") from error


def _refuse_to_overwrite(path: Path) -> None:
    if path.exists() and not is_as_generated(path):
        was_ours = path.is_file() and claims_to_be_generated(path)
        why = "has been edited since it was generated" if was_ours else "was not written by tvm-cmsis"
        raise Error(f"{path} {why}, and would be overwritten: move it, or choose another output folder")


@contextmanager
def _staging(folder: Path) -> Iterator[Path]:
    """Inside `folder`, so that files move by renaming. Its name is fixed, so a killed run's is cleared."""
    staging = folder / _STAGING
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        yield staging
    finally:
        shutil.rmtree(staging)


def _swap(drafts: Mapping[Path, Path], stale: list[Path], staging: Path) -> None:
    """Moves the old files out and the new ones in; after a failure, moves them all back."""
    old = [path for path in (*drafts, *stale) if path.exists()]
    moves = [(path, staging / f"{number}.old") for number, path in enumerate(old)]
    with ExitStack() as undo:
        for source, target in [*moves, *((draft, path) for path, draft in drafts.items())]:
            target.parent.mkdir(exist_ok=True)
            source.replace(target)
            undo.callback(target.replace, source)
        undo.pop_all()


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
