"""Ties together the reading, writing and running of TFLite files."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from ai_edge_litert.tools import flatbuffer_utils

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers.c_array import model_bytes
from tvm_cmsis_ext.importers.quiet import without_logs
from tvm_cmsis_ext.importers.tflite.model import read
from tvm_cmsis_ext.options import Options
from tvm_cmsis_ext.quantizing.format import Format, Step, Values
from tvm_cmsis_ext.quantizing.network import INT8, Network, Operator, Role
from tvm_cmsis_ext.quantizing.plan import Plan
from tvm_cmsis_ext.quantizing.tflite import reading, writing
from tvm_cmsis_ext.quantizing.ties import with_fixed_inputs, with_states

_KINDS = {Role.SUM: ("ADD", "AddOptions"), Role.PRODUCT: ("MUL", "MulOptions")}


class TFLite(Format):
    runtime, suffix, mixes_precisions = "LiteRT", ".tflite", False

    def __init__(self, path: Path, options: Options) -> None:
        file = model_bytes(path)
        checked = read(file)
        if any(tensor.is_quantized for tensor in checked.tensors):
            raise ModelError(f"{path} is already quantized, wholly or in part: start from the float model")
        self._model = model = flatbuffer_utils.read_model_from_bytearray(file)
        values = _one_run(file, checked.input_shapes(options.get("input_shapes")))
        network = with_fixed_inputs(
            reading.network_of(model, model.subgraphs[0], values), options.get("fix") or {}
        )
        self.network = with_states(network, options.get("state") or {}, ())
        self.notes = []

    def with_quantizers(self, network: Network) -> Network:
        return reading.with_quantizers(network)

    def operator(self, role: Role, inputs: Sequence[str], output: str) -> Operator:
        (kind, options), node = _KINDS[role], schema.OperatorT()
        node.builtinOptionsType = getattr(schema.BuiltinOptions, options)
        node.builtinOptions = getattr(schema, f"{options}T")()
        return Operator(kind, tuple(inputs), (output,), node, role)

    def write(self, plan: Plan) -> bytes:
        return writing.Writer(plan, self._model).file()

    def load(self, plan: Plan, watched: Sequence[str]) -> Callable[[], Step]:
        writer = writing.Writer(plan, self._model)
        inputs = dict(zip(plan.network.inputs, writer.graph.inputs, strict=True))
        outputs = {name: writer.operand(plan.tensor(name)) for name in watched}
        writer.graph.outputs = list(dict.fromkeys([*writer.graph.outputs, *outputs.values()]))
        file = writer.file()

        def start() -> Step:
            with _running():
                interpreter = _interpreter(file)
                interpreter.allocate_tensors()

            def step(given: Values) -> Values:
                with _running():
                    for name, index in inputs.items():
                        interpreter.set_tensor(index, np.asarray(given[name]))
                    interpreter.invoke()
                return {name: interpreter.get_tensor(index) for name, index in outputs.items()}

            return step

        return start

    def options_to_compile(self, network: Network) -> Options:
        return {
            "state": {
                network.outputs.index(output): network.inputs.index(fed)
                for output, fed in network.states.items()
            }
        }

    def takes_int4(self, operator: Operator, precision: str) -> bool:
        return (
            precision == INT8
            and operator.kind != "TRANSPOSE_CONV"
            and super().takes_int4(operator, precision)
        )

    def shares_int4_scale(self, operator: Operator) -> bool:
        return operator.kind == "FULLY_CONNECTED"


def _interpreter(file: bytes, keeps_all: bool = False) -> Interpreter:
    with warnings.catch_warnings(), without_logs():
        warnings.simplefilter("ignore", UserWarning)  # on the memory that keeping all tensors takes
        return Interpreter(
            model_content=file,
            experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
            experimental_preserve_all_tensors=keeps_all,
        )


def _one_run(file: bytes, shapes: Sequence[Sequence[int]]) -> dict[int, np.ndarray]:
    """The main graph's tensors on inputs of zeros, which shows their shapes and the values of constants."""
    with _running():
        interpreter = _interpreter(file, keeps_all=True)
        for port, shape in zip(interpreter.get_input_details(), shapes, strict=True):
            interpreter.resize_tensor_input(port["index"], shape)
        interpreter.allocate_tensors()
        for port in interpreter.get_input_details():
            interpreter.set_tensor(port["index"], np.zeros(port["shape"], port["dtype"]))
        interpreter.invoke()
    values, count = {}, len(read(file).tensors)
    for each in interpreter.get_tensor_details():
        if each["index"] < count and np.dtype(each["dtype"]).kind in "biufc":
            try:
                values[each["index"]] = np.asarray(interpreter.get_tensor(each["index"]))
            except ValueError:  # nothing uses it, so it has no memory
                values[each["index"]] = np.zeros(each["shape"], each["dtype"])
    return values


@contextmanager
def _running() -> Iterator[None]:
    try:
        yield
    except (ValueError, RuntimeError) as error:
        raise ModelError(f"quantizing needs to run the model, and LiteRT cannot: {error}") from error
