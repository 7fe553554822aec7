"""Layers with very large attributes are exact, and their code and stack stay in proportion."""

import pytest

from tvm_cmsis_ext import api
from tvm_cmsis_ext.testing import Network, assert_matches_tflm, assert_outputs

pytestmark = pytest.mark.relax


@pytest.mark.parametrize("cpu", ["cortex-m55", "cortex-m4", "cortex-m0"])
def test_large_windows_and_many_rows_need_no_large_tables(cpu):
    net = Network()
    pooled = net.pool("AVERAGE_POOL_2D", net.input((1, 30, 31, 2)), 29, 4, "SAME")
    resized = net.resize("RESIZE_NEAREST_NEIGHBOR", net.input((1, 4, 1, 2)), (1024, 1))
    run = assert_matches_tflm(net.build(pooled, resized), cpu, count=1)
    assert "model_reciprocals" not in run.program.files["model.c"]
    assert "model_indices" not in run.program.files["model.c"]


def test_a_long_tile_needs_no_table():
    net = Network()
    x = net.input((3, 2))
    codes = net.rng.integers(-128, 128, x.shape, "int8")
    expected = codes[list(range(3)) * 500]
    run = assert_outputs(net.module(net.tile(x, (500, 1))), [codes], [expected])
    assert "model_indices" not in run.program.files["model.c"]


@pytest.mark.parametrize("axis", [1, 2])
def test_many_inputs_are_joined_in_order(axis):
    net = Network()
    x = net.input((1, 70, 70))
    codes = net.rng.integers(-128, 128, x.shape, "int8")
    joined = net.concatenate(net.split(x, 70, axis)[::-1], axis)
    assert_outputs(net.module(joined), [codes], [codes.take(range(69, -1, -1), axis)])


def test_the_stack_hardly_grows_with_the_number_of_inputs():
    def stack(inputs):
        net = Network()
        return api.compile(net.module(net.concatenate([net.input((1, 4, 3))] * inputs))).stack_bytes

    assert stack(1100) < 1.25 * stack(32)
