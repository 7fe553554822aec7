"""Runs an NNEF model in Khronos's interpreter.

That has only float tensors, and lowers signed zero_point_linear_quantize wrongly. So it is given a float
copy of the model, in which each quantization is spelled out.
"""

import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import nnef
import numpy as np

from tvm_cmsis_ext.checking import layerwise
from tvm_cmsis_ext.checking.difference import Comparison, Samples, Tensors
from tvm_cmsis_ext.errors import Error
from tvm_cmsis_ext.importers.nnef.model import Model, read, results_of
from tvm_cmsis_ext.importers.nnef.quantization import Encoding

# Operations that we convert whole, but that the interpreter needs replaced by their definitions.
_LOWERED = [
    "clamp",
    "prelu",
    "add_n",
    "batch_normalization",
    "local_response_normalization",
    "nearest_upsample",
]
_NNEF_TYPES = {"f": "scalar", "i": "integer", "b": "logical"}


def run(path: Path, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    model = read(path)
    results = _evaluate(model, inputs, [], {})
    return [results[name] for name in model.outputs]


def comparisons(path: Path, samples: Samples) -> Iterator[Comparison]:
    model = read(path)
    return (
        partial(layerwise.compare, partial(_evaluate, model, inputs), model.outputs) for inputs in samples
    )


class _FloatGraph:
    """A graph whose every given tensor is an input."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.feeds: dict[str, np.ndarray] = {}

    def feed(self, values: np.ndarray) -> nnef.Identifier:
        name = nnef.Identifier(f"given{len(self.feeds)}")
        kind, shape = values.dtype.kind, list(values.shape)
        self.feeds[name] = np.array(values, np.float32 if kind == "f" else values.dtype, order="C")
        self.lines.append(f"{name} = external<{_NNEF_TYPES[kind]}>(shape = {shape});")
        return name

    def call(self, operation: str, *operands: Any, **attributes: Any) -> nnef.Identifier:
        name = nnef.Identifier(f"step{len(self.lines)}")
        self.lines.append(f"{nnef.format_invocation(operation, attributes, operands, [name])};")
        return name

    def rounded(self, real: nnef.Identifier, encoding: Encoding) -> nnef.Identifier:
        points, whole = encoding.zero_points, np.rint(encoding.zero_points)
        scales = self.feed(encoding.scales)
        steps = self.call("add", self.call("div", real, scales), self.feed(points - whole))
        codes = self.call("add", self.call("round", steps), self.feed(whole))
        codes = self.call("clamp", codes, *map(float, encoding.codes))
        return self.call("mul", self.call("sub", codes, self.feed(points)), scales)

    def run(self, results: Sequence[nnef.Identifier]) -> Sequence[np.ndarray]:
        # Its `copy` of a logical tensor writes out of bounds.
        results = [self.call("select", True, result, result) for result in results]
        header = f"version 1.0;\ngraph in_float({', '.join(self.feeds)}) -> ({', '.join(results)})"
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "graph.nnef").write_text("\n".join([header, "{", *self.lines, "}"]))
            try:
                with nnef.Session(folder, lowered=_LOWERED) as session:
                    return [np.array(result) for result in session(*self.feeds.values())]
            except (nnef.Error, ValueError, RuntimeError) as error:
                raise Error(f"the NNEF interpreter cannot run the model: {error}") from error


def _evaluate(
    model: Model, inputs: Sequence[np.ndarray], wanted: Sequence[str], replaced: Tensors
) -> Tensors:
    graph, encodings = _FloatGraph(), model.encodings
    given = {**model.constants, **dict(zip(model.inputs, inputs, strict=True)), **replaced}
    reals = {name: encodings[name].decode(x) if name in encodings else x for name, x in given.items()}
    read_as = {name: graph.feed(values) for name, values in reals.items()}
    computed = {name: read_as[name] for name in (*model.constants, *model.inputs)}

    def renamed(value: Any, names: dict[str, nnef.Identifier]) -> Any:
        if isinstance(value, list):
            return [renamed(item, names) for item in value]
        return names[value] if isinstance(value, nnef.Identifier) else value

    for operation in model.operations:
        results = {name: nnef.Identifier(f"exact_{name}") for name in results_of(operation)}
        operands = renamed(list(operation.inputs.values()), read_as)
        outputs = renamed(list(operation.outputs.values()), results)
        line = nnef.format_invocation(operation.name, operation.attribs, operands, outputs, operation.dtype)
        graph.lines.append(f"{line};")
        for name, result in results.items():
            computed[name] = graph.rounded(result, encodings[name]) if name in encodings else result
            read_as.setdefault(name, computed[name])
    names = [name for name in dict.fromkeys([*wanted, *model.outputs]) if name in computed]
    values = graph.run([computed[name] for name in names])
    return {
        name: encodings[name].encode(x) if name in encodings else x
        for name, x in zip(names, values, strict=True)
    }
