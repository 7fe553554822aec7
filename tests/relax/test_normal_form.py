"""The one rewriter takes any Relax module, and follows the module's rounding."""

# ruff: noqa: E402
import numpy as np
import pytest

pytestmark = pytest.mark.relax
pytest.importorskip("tvm.tirx")

import tvm
from tvm import relax
from tvm.relax import op

from tvm_cmsis_ext import frontend
from tvm_cmsis_ext.layers import Quantization
from tvm_cmsis_ext.layers.rounding import Rounding
from tvm_cmsis_ext.matching.ports import Interface, Port
from tvm_cmsis_ext.relax import qdq
from tvm_cmsis_ext.relax.expressions import bindings_of, operator_of
from tvm_cmsis_ext.relax.normal_form import normalize
from tvm_cmsis_ext.relax.rewriting import build

HALVES = Quantization(0.5, 3)


def module(body, dtype="int8", rounding=None):
    x = relax.Var("x", relax.TensorType((1, 2, 4, 4), dtype))
    interface = rounding and Interface([Port("x")], [Port("y")], rounding)
    mod = build([x], lambda builder: [builder.emit(body(builder, x))])
    return interface.attached_to(mod) if interface else mod


@pytest.mark.parametrize("rounding", Rounding)
def test_selections_work_on_codes_and_dead_code_goes(rounding):
    def body(builder, x):
        real = builder.emit(qdq.dequantize(x, HALVES))
        builder.emit(op.exp(real))
        return qdq.quantize(op.nn.pad(op.flip(real, 2), [0] * 7 + [1], pad_value=1.5), HALVES)

    calls = list(filter(operator_of, bindings_of(normalize(module(body), rounding)["main"]).values()))
    assert list(map(operator_of, calls)) == ["flip", "nn.pad"]
    assert calls[1].attrs.pad_value == 6


@pytest.mark.parametrize(
    ("rounding", "ties_to_even"),
    [(None, True), (Rounding.ONNX, True), (Rounding.NNEF, False), (Rounding.TFLM, False)],
)
def test_layers_are_read_with_the_modules_rounding(rounding, ties_to_even):
    mod = module(lambda builder, x: qdq.quantize(x, HALVES), "float32", rounding)
    assert [layer.ties_to_even for layer in frontend.lower(mod).layers] == [ties_to_even]


def near_misses(builder, x):
    """Forms that only a module of a user's has, each one condition short of a rewrite."""
    real, point = builder.emit(qdq.dequantize(x, HALVES)), relax.const(3)
    sequence, taps = builder.emit(op.reshape(real, (1, 2, 16))), np.float32(np.arange(8).reshape(2, 2, 2))
    summed = builder.emit(op.nn.conv1d(sequence, relax.const(taps)))
    yield op.take(x, relax.const(np.int64([-1, 0, 1])), 2, "wrap")
    yield op.take(x, relax.const(np.int64([2, 3, 4])), 2, "clip")
    yield op.max(qdq.dequantize(x, Quantization(-0.5, 3)), 3)
    yield op.flip(op.dequantize(x, relax.const(0.3), point, out_dtype="float16"), 2)
    yield op.nn.max_pool2d(real, 4)
    yield op.nn.pad(real, [0] * 6 + [1, 2], "reflect")
    yield op.nn.conv1d(sequence, relax.const(taps), kernel_layout="OWI")
    yield op.add(summed, op.reshape(op.sum(real, (2, 3)), (2, 1)))
    yield op.abs(op.reshape(op.nn.max_pool2d(x, 2), (1, 2, 9)))


def test_near_misses_keep_the_values_that_tvm_gives():
    x = relax.Var("x", relax.TensorType((1, 2, 4, 4), "int8"))
    mod = build([x], lambda builder: list(map(builder.emit, near_misses(builder, x))))
    codes = tvm.runtime.tensor(np.random.default_rng(0).integers(-128, 128, (1, 2, 4, 4), np.int8))
    found, expected = (
        relax.VirtualMachine(tvm.compile(each, "llvm"), tvm.cpu())["main"](codes)
        for each in (normalize(mod, Rounding.RELAX, convert_layout=True), mod)
    )
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours.numpy(), theirs.numpy(), strict=True)


def test_control_flow_side_effects_and_dynamic_shapes_are_kept():
    builder, rows = relax.BlockBuilder(), tvm.tirx.Var("rows", "int64")
    x, dynamic = (relax.Var("x", relax.TensorType(shape, "int8")) for shape in ((2, 3), (rows, 3)))
    flag = relax.Var("flag", relax.TensorType((), "bool"))
    with builder.function("main", [x, dynamic, flag], pure=False):
        with builder.dataflow():
            doubled = builder.emit_output(qdq.quantize(qdq.dequantize(x, HALVES), Quantization(0.25, 0)))
        builder.emit(op.assert_op(flag))
        chosen = builder.emit(relax.If(flag, doubled, x))
        builder.emit_func_output([chosen, builder.emit(op.negative(dynamic))])
    normal = normalize(builder.get(), Rounding.RELAX)
    assert "assert_op" in normal.script()
    codes = np.arange(6, dtype=np.int8).reshape(2, 3)
    machine = relax.VirtualMachine(tvm.compile(normal, target="llvm"), tvm.cpu())
    outputs = machine["main"](*map(tvm.runtime.tensor, (codes, codes[:1], np.array(True))))
    assert [each.numpy().tolist() for each in outputs] == [(2 * (codes - 3)).tolist(), (-codes[:1]).tolist()]
