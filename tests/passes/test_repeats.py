"""Work and weights that a model repeats are done and stored once, and TFLM's outputs stay."""

import numpy as np
import pytest

from tvm_cmsis_ext.testing import Network, assert_matches_tflm

pytestmark = pytest.mark.relax


def test_a_repeated_layer_and_its_repeated_readers_run_once():
    net = Network()
    x = net.input((1, 6, 6, 4))
    first, second = (net.pool("MAX_POOL_2D", net.unary("TANH", x)) for _ in range(2))
    other = net.pool("AVERAGE_POOL_2D", net.unary("TANH", x))
    run = assert_matches_tflm(net.build(net.binary("MUL", first, second), other), "host")
    kinds = sorted(type(entry.layer).__name__ for entry in run.program.schedule)
    assert kinds == ["AveragePool", "Lookup", "Lookup", "MaxPool"]  # a square is a table too


@pytest.mark.parametrize("cpu", ["cortex-m55", "cortex-m4", "cortex-m0"])
def test_dense_layers_with_the_same_weights_store_them_once(cpu):
    net = Network()
    codes, x = net.rng.integers(-127, 128, (62, 62)), net.input((1, 62))
    steps = []
    for step in range(8):
        options = {"per_channel": step % 2 == 0, "activation": ("NONE", "NONE", "RELU")[step % 3]}
        steps.append(x := net.dense(x, 62, codes=codes, bias=step < 4, **options))
    run = assert_matches_tflm(net.build(*steps), cpu)
    assert all(entry.kernel.name.endswith("_shared") for entry in run.program.schedule)
    assert run.program.constant_bytes < 2.2 * np.size(codes)
