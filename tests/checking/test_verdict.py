"""A check that could not have failed says so."""

import numpy as np
import pytest

from tvm_cmsis_ext import api
from tvm_cmsis_ext.reports import summary, text
from tvm_cmsis_ext.testing import Network


@pytest.mark.parametrize(("second", "constant"), [(-100, (0,)), (100, ())])
def test_outputs_that_never_varied_are_named(second, constant, tmp_path):
    net = Network(0)
    (tmp_path / "model.tflite").write_bytes(net.build(net.dense(net.input((1, 8)), 4)))
    inputs = np.array([[-100] * 8, [second] * 8], np.int8)
    run = api.run(tmp_path / "model.tflite", "host", inputs, check=True)
    assert run.check.passed and run.check.constant_outputs == constant
    assert ("output 0 never varied" in text.run(summary.of_run(run))) == bool(constant)
