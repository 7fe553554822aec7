"""Steps on indices that each take a constant become one layer."""

import numpy as np
import pytest

from tvm_cmsis_ext import api

onnx = pytest.importorskip("onnx")

pytestmark = pytest.mark.relax

CHAIN = """<ir_version: 10, opset_import: ["" : 21]>
model (int32[2, 6] x) => (int32[2, 6] y, bool[2, 6] z, int32[2, 6] w)
<int32 three = {3}, int32 shift = {-40}, int32 seven = {7}, int32[6] each = {1, 2, 3, 4, 5, 6}> {
    a = Mul(x, three)
    b = Add(a, shift)
    c = Div(b, seven)
    d = Max(c, shift)
    e = Add(d, each)
    y = Sub(seven, e)
    f = Add(x, seven)
    z = Less(f, three)
    g = Min(x, seven)
    w = Mul(g, g)
}"""


def test_only_steps_with_one_constant_on_the_right_are_joined(tmp_path):
    onnx.save(onnx.parser.parse_model(CHAIN), path := tmp_path / "chain.onnx")
    run = api.run(path, "host", [np.int32(np.arange(12) * 37 - 200).reshape(2, 6)], check=True)
    assert run.check.passed
    assert sorted(len(entry.layer.then) for entry in run.program.schedule) == [0] * 6 + [3]
