"""The right classes of some samples, and how often a model finds them."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tvm_cmsis_ext.data.samples import contents, read_numpy
from tvm_cmsis_ext.data.sound import Clip, is_sequential
from tvm_cmsis_ext.errors import Error
from tvm_cmsis_ext.layers import Graph, Tensor

Labels = np.ndarray | Sequence[int] | str | Path
_NAMES = ("labels", "label", "y", "targets", "target", "classes", "class")  # of an array or a column
UNJUDGED = -1  # the class of a sample that counts neither way


class Score(NamedTuple):
    hits: int
    total: int

    @classmethod
    def of(cls, found: np.ndarray, wanted: np.ndarray) -> "Score":
        return cls(int((found == wanted).sum()), int((wanted != UNJUDGED).sum()))

    @property
    def share(self) -> float:
        return self.hits / self.total


def predicted(values: np.ndarray, output: Tensor) -> np.ndarray:
    """The classes in samples of an output: the first of the largest scores, or the indices that it holds."""
    if _holds_indices(output):
        return values.ravel()
    axis = _class_axis(output)
    if axis is not None:
        return values.argmax(axis + 1).ravel()
    real = output.real(values)
    is_probability = real.min() >= 0 and real.max() <= 1
    return (real > (0.5 if is_probability else 0)).astype(int).ravel()


def fitted(labels: Labels, samples: int, output: Tensor) -> np.ndarray:
    """Class indices, one for each that `predicted` finds in that many samples."""
    source = str(labels) if isinstance(labels, str | Path) else "the labels"
    values = _read(Path(labels)) if isinstance(labels, str | Path) else np.asarray(labels)
    if values.dtype.kind not in "biuf":
        raise Error(f"{source}: labels are class indices from 0, not {values.dtype.name} values")
    axis = None if _holds_indices(output) else _class_axis(output)
    classes = 2 if axis is None else output.shape[axis]
    wanted = samples * output.size // (1 if axis is None else classes)
    if axis is not None and values.size == wanted * classes and values.ndim > 1:
        rows = np.moveaxis(values.reshape(samples, *output.shape), axis + 1, -1).reshape(wanted, classes)
        if np.isin(rows, (0, 1)).all() and (rows.sum(axis=1) == 1).all():
            values = rows.argmax(axis=1)
    if values.size != wanted:
        each = "one" if wanted == samples else f"{wanted // samples:,}"
        raise Error(
            f"{source}: found labels of shape {values.shape}, but there are {samples:,} samples, "
            f"and the output {output.shape} takes {each} for each"
        )
    values = values.astype(np.float64).ravel()
    limit = np.inf if _holds_indices(output) else classes
    if (wrong := ~((values == np.floor(values)) & (values >= 0) & (values < limit))).any():
        span = "from 0" if _holds_indices(output) else f"from 0 to {classes - 1}"
        place = int(wrong.argmax())
        raise Error(f"{source}: label number {place + 1} is {values[place]:g}, not a class index {span}")
    return values.astype(np.int64)


def of_folders(graph: Graph, found: Sequence[Clip]) -> np.ndarray | None:
    """Labels from the subfolders that WAV files lie in, if those are the first output's classes.

    They are numbered in the order of their names, unless those are numbers. A model with state is judged at
    the end of each file.
    """
    output = graph.outputs[0]
    names, axis = sorted({clip.folder for clip in found}), _class_axis(output)
    classes = 2 if axis is None else output.shape[axis]
    if not found or "" in names or output.size > classes:
        return None
    if all(name.isdecimal() and (int(name) < classes or _holds_indices(output)) for name in names):
        indices = {name: int(name) for name in names}
    elif len(names) == classes or _holds_indices(output):
        indices = {name: index for index, name in enumerate(names)}
    else:
        return None
    labels = [np.full(len(clip.samples), indices[clip.folder]) for clip in found]
    for each in labels if is_sequential(graph) else ():
        each[:-1] = UNJUDGED
    return np.concatenate(labels)


def _holds_indices(output: Tensor) -> bool:
    return np.dtype(output.dtype).kind != "f" and not output.quantization


def _class_axis(output: Tensor) -> int | None:
    """The axis along which the classes lie; None if there is one score, for two classes."""
    if output.layout:
        axis = output.layout.index("C")
        return axis if output.shape[axis] > 1 else None
    return max((axis for axis, length in enumerate(output.shape) if length > 1), default=None)


def _read(path: Path) -> np.ndarray:
    data = contents(path)
    if path.suffix.lower() in (".npy", ".npz"):
        content = read_numpy(data, path)
        if isinstance(content, np.ndarray):
            return content
        return list(content.values())[_named(list(content), "array", path)]
    try:
        return _from_text(data.decode("utf-8-sig"), path)
    except (UnicodeDecodeError, csv.Error):
        raise Error(f"{path} is not UTF-8 text: save it as that, or as a .npy file") from None


def _from_text(text: str, path: Path) -> np.ndarray:
    """Numbers in rows, or the column of a table that its header names as the labels."""
    lines = [line.strip("\x1a") for line in text.splitlines()]
    delimiter = next((mark for mark in "\t;," if mark in text), " ")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = {line: [cell.strip() for cell in row] for line, row in enumerate(reader, 1)}
    rows = {line: row for line, row in rows.items() if any(row) and not row[0].startswith("#")}
    if not rows:
        raise Error(f"{path} holds no labels")
    headers = (line for line, row in rows.items() if any(cell.lower() in _NAMES for cell in row))
    header = next(headers, min(rows))
    if not any(map(_is_number, rows[header])):
        column = _named(rows[header], "column", path)
        rows = {line: row[column : column + 1] or [""] for line, row in rows.items() if line > header}
    else:
        rows = {line: list(filter(None, row)) for line, row in rows.items()}
    for line, row in rows.items():
        if (wrong := next((cell for cell in row if not _is_number(cell)), None)) is not None:
            raise Error(f"{path}, line {line}: {wrong!r} is not a class index; number the classes from 0")
    numbers = np.array([float(cell) for row in rows.values() for cell in row])
    is_table = len({len(row) for row in rows.values()}) == 1 and numbers.size > len(rows)
    return numbers.reshape(len(rows), -1) if is_table else numbers


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[+-]?\d+(\.\d*)?([eE][+-]?\d+)?", cell))


def _named(names: list[str], kind: str, path: Path) -> int:
    """Which of several arrays or columns holds the labels."""
    places = [
        place for place, name in enumerate(names) if name and (name.lower() in _NAMES or len(names) == 1)
    ]
    if len(places) != 1:
        raise Error(f"{path} has the {kind}s {names}: exactly one must be called labels, label or y")
    return places[0]
