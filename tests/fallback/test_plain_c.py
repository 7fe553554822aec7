"""The plain C that TVM writes for unmatched operators, in either IR, against numpy."""

import numpy as np
import pytest
import tvm
from conftest import installed_ir

from tvm_cmsis_ext.targets.toolchain import Toolchain
from tvm_cmsis_ext.testing import assert_outputs

if installed_ir() == "relax":
    from tvm import relax
    from tvm.relax import op
    from tvm.relax.op import astype as cast

    from tvm_cmsis_ext.relax.expressions import constant
    from tvm_cmsis_ext.relax.rewriting import build
else:
    from tvm import relay as op
    from tvm.relay import cast

    from tvm_cmsis_ext.relay.expressions import constant


def module(body, inputs):
    """`body` takes a parameter for each array, and returns a list of outputs."""
    if installed_ir() == "relay":
        parameters = [op.var(f"x{n}", shape=x.shape, dtype=x.dtype.name) for n, x in enumerate(inputs)]
        return tvm.IRModule.from_expr(op.Function(parameters, op.Tuple(body(*parameters))))
    parameters = [relax.Var(f"x{n}", relax.TensorType(x.shape, x.dtype.name)) for n, x in enumerate(inputs)]
    return build(parameters, lambda builder: body(*parameters))


def assert_computes(body, inputs, expected):
    assert_outputs(module(body, inputs), inputs, expected, toolchain=Toolchain(sanitize=True))


def test_operands_keep_their_places_when_one_is_unread_or_repeated():
    x, y, z, weights = np.random.default_rng(0).normal(size=(4, 1, 8)).astype(np.float32)

    def body(x, y, z):
        return [
            op.multiply(op.subtract(op.zeros_like(x), y), z),
            op.multiply(op.subtract(y, op.ones_like(x)), constant(weights)),
            op.subtract(op.multiply(y, z), op.ones_like(op.add(x, constant(weights)))),
            op.subtract(op.multiply(op.add(op.ones_like(op.exp(x)), z), z), y),
            op.ones_like(x),
        ]

    assert_computes(body, [x, y, z], [-y * z, (y - 1) * weights, y * z - 1, (1 + z) * z - y, np.ones_like(x)])


@pytest.mark.parametrize("result", ["bool", "float32"])
def test_a_cast_to_bool_is_true_for_all_but_zero(result):
    inputs = [
        np.float32([0, -0.0, 0.5, 256, -1e-30, np.inf, np.nan]),
        np.float64([0, 0.5, 1e-300, 256]),
        np.int8([0, 2, -128]),
        np.int16([0, 256, -32768]),
        np.int32([0, 256, 1 << 16]),
        np.int64([0, 256, 1 << 32]),
    ]
    expected = [x.astype(bool).astype(result) for x in inputs]
    assert_computes(lambda *xs: [cast(cast(x, "bool"), result) for x in xs], inputs, expected)
