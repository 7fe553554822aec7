"""Every operation, type and attribute in the NNEF table, against Khronos's interpreter on edge values."""

# ruff: noqa: E402
import re

import numpy as np
import pytest

pytestmark = pytest.mark.relax
nnef = pytest.importorskip("nnef")

from edge_values import MILD, SAMPLES, SHAPE, difference, run_sanitized, samples

from tvm_cmsis_ext import api
from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers.nnef.table import OPERATIONS

KINDS = {"float32": "scalar", "int32": "integer", "bool": "logical"}
LOWERED = [
    "clamp", "prelu", "add_n", "batch_normalization", "local_response_normalization", "nearest_upsample",
]  # fmt: skip
LOWERED += [name for name in OPERATIONS if "quantize" in name]
# Their results at the limits depend on the order of a sum, or are undefined.
MILD_ONLY = [
    "conv", "deconv", "avg_pool", "box", "linear", "matmul", "softmax", "sum_reduce", "mean_reduce",
    "batch_normalization", "local_response_normalization", "multilinear_upsample", "cast",
]  # fmt: skip
BINARY = ["add", "sub", "mul", "div", "pow", "min", "max", "lt", "gt", "le", "ge", "eq", "ne", "and", "or"]
# x and y have the case's type.
OPERANDS = {
    **dict.fromkeys(BINARY, ("x, y", "x, x")),
    **dict.fromkeys(("concat", "stack", "add_n"), ("[x, y, x]",)),
    "prelu": ("x, channels", "x, 0.25"),
    "clamp": ("x, -1.0, 0.1", "x, 2.0, 1.0", "x, y, 1.5"),
    "select": ("x_bool, x, y", "x_bool, x, x"),
    "gather": ("x, picks",),
    "squeeze": ("thin_x",),
    "linear": ("rows, rows, 0.5",),
    "matmul": ("square, square",),
    "batch_normalization": ("x, channels, 0.5, channels, channels",),
    "conv": ("x, filters{groups}, 0.5",),
    "deconv": ("x, spread{groups}, 0.5",),
    "zero_point_linear_quantize": ("x, 0, 0.3",),
    "min_max_linear_quantize": ("x, -0.7, 2.1",),
    "linear_quantize": ("x, -0.7, 2.1",),
}
CONSTANTS = {
    "channels": (1, 4), "spread1": (4, 3, 2, 3), "spread2": (4, 3, 2, 3), "spread0": (4, 1, 2, 3),
    "filters1": (6, 4, 2, 3), "filters2": (6, 2, 2, 3), "filters0": (8, 1, 2, 3),
}  # fmt: skip


def calls_of(name, signature):
    """(type, operands, attributes): each type, each list of operands, and each value of each attribute."""
    base = {key: values[0] for key, values in signature.attributes.items()}
    first, *others = OPERANDS.get(name, ["x"])
    yield from ((dtype, first, base) for dtype in signature.types)
    yield from ((signature.types[0], operands, base) for operands in others)
    for key, values in signature.attributes.items():
        yield from ((signature.types[0], first, base | {key: value}) for value in values[1:])


def statement(results, name, operands, attributes):
    settings = "".join(f", {key} = {value!r}" for key, value in attributes.items())
    return f"{results} = {name}({operands}{settings.replace('True', 'true').replace('False', 'false')});"


def statements(number, name, dtype, operands, attributes, spell):
    """Assigns to y{number}, and for a list also to z{number}."""
    mild = "mild_" * (name in MILD_ONLY)
    operands = re.sub(r"\b([xy]|thin_x)\b", rf"{mild}\1_{dtype}", operands.format(**attributes))
    if "size" in attributes and attributes.get("border", "constant") != "constant":
        attributes = attributes | {"padding": [(0, 0), (0, 0), (1, 0), (2, 1)]}
    results = f"[y{number}, z{number}]" if OPERATIONS[name].outputs is None else f"y{number}"
    target = f"<{'scalar' if dtype == 'int32' else 'integer'}>" * (name == "cast")
    return spell(results, name + target, operands, attributes)


def for_interpreter(result, name, operands, attributes):
    """Spells what the interpreter lacks, or crashes on, with what it has."""
    source, *rest = operands.split(", ")
    border, inner = attributes.get("border"), f"inner_{result}"
    if name == "zero_point_linear_quantize" and attributes["signed"]:
        unsigned = f"{source}, {2 ** (attributes['bits'] - 1)}, {rest[1]}"
        return statement(result, name, unsigned, attributes | {"signed": False})
    if name == "copy":
        return statement(result, "select", f"true, {source}, {source}", {})
    if name in ("conv", "deconv") and border == "ignore":
        return statement(result, name, operands, attributes | {"border": "constant"})
    if name in ("conv", "max_pool", "avg_pool", "box") and border not in ("constant", "ignore"):
        padding = attributes["padding"]
        padded = statement(inner, "pad", source, {"padding": ([(0, 0)] * 2 + padding)[-4:], "border": border})
        unpadded = attributes | {"padding": [(0, 0)] * len(padding), "border": "constant"}
        return padded + statement(result, name, ", ".join([inner, *rest]), unpadded)
    if attributes.get("axes") == [2, 3]:
        shape = SHAPE if name == "softmax" else (*SHAPE[:2], 1, 1)
        joined = statement(f"{inner}_joined", "reshape", source, {"shape": [0, 0, -1]})
        found = statement(inner, name, f"{inner}_joined", {"axes": [2]})
        return joined + found + statement(result, "reshape", inner, {"shape": list(shape)})
    return statement(result, name, operands, attributes)


def write(folder, lines, inputs):
    declared = [
        f"{name} = external<{KINDS[x.dtype.name]}>(shape = {list(x.shape[1:])});"
        for name, x in inputs.items()
    ]
    for name, shape in CONSTANTS.items():
        values = (np.random.default_rng(0).integers(-4, 5, shape) / 2).ravel().tolist()
        declared.append(f"{name} = constant<scalar>(shape = {list(shape)}, value = {values});")
    outputs = re.findall(r"\b[yz]\d+\b", " ".join(lines))
    folder.mkdir()
    header = f"version 1.0;\ngraph net({', '.join(inputs)}) -> ({', '.join(outputs)})"
    (folder / "graph.nnef").write_text("\n".join([header, "{", *declared, *lines, "}"]))
    return outputs


def all_inputs():
    inputs = {"picks": np.int32([[2, 0, 2]] * SAMPLES)}
    for dtype in KINDS:
        x, y = samples(dtype), samples(dtype, second=True)
        inputs |= {f"x_{dtype}": x, f"y_{dtype}": y, f"thin_x_{dtype}": x[:, :1, :1, :, :1]}
        inputs[f"mild_x_{dtype}"] = np.concatenate([x[:MILD]] * 2)
    mild = inputs["mild_x_float32"]
    return inputs | {"rows": mild[:, 0, 0], "square": mild.reshape(SAMPLES, 4, 6, 6)}


def test_table_agrees_with_the_interpreter(tmp_path):
    calls = [(name, *call) for name, signature in OPERATIONS.items() for call in calls_of(name, signature)]
    calls = [call for call in calls if not interpreter_lacks(call[0], call[3])]
    inputs = all_inputs()
    for side, spell in (("theirs", for_interpreter), ("ours", statement)):
        lines = [statements(number, *call, spell) for number, call in enumerate(calls)]
        names = write(tmp_path / side, lines, inputs)
    with nnef.Session(str(tmp_path / "theirs"), lowered=LOWERED) as session:
        expected = [
            [np.array(output) for output in session(*(np.array(x[sample]) for x in inputs.values()))]
            for sample in range(SAMPLES)
        ]
    outputs = run_sanitized(tmp_path / "ours", list(inputs.values()))
    faults = [
        f"{lines[int(name[1:])]} {fault}"
        for name, ours, *theirs in zip(names, outputs, *expected, strict=True)
        if (fault := difference(ours, np.stack(theirs)))
    ]
    assert not faults, "\n".join(faults)


def interpreter_lacks(name, attributes):
    if name == "multilinear_upsample":
        return attributes["border"] not in ("replicate", "constant") or attributes["method"] == "aligned"
    return False


def test_unlisted_value_is_refused_by_name(tmp_path):
    line = "y0 = deconv(x, spread1, border = 'reflect');"
    write(tmp_path / "model", [line], {"x": np.zeros((1, *SHAPE), np.float32)})
    with pytest.raises(
        ModelError, match="deconv: border = 'reflect' is not supported, only 'constant', 'ignore'"
    ):
        api.inspect(tmp_path / "model")
