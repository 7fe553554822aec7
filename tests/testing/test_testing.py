"""The helpers in tvm_cmsis_ext.testing."""

import numpy as np
import pytest

from tvm_cmsis_ext import frontend, passes
from tvm_cmsis_ext.checking.tflm import interpret
from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.testing import (
    Network,
    Padding,
    assert_offloaded,
    assert_outputs,
    get_padding,
    random_model,
)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (((10, 7), (3, 4), (1, 1), (2, 1), "SAME"), (0, 1, 1, 2, True)),
        (((10, 7), (3, 4), (1, 1), (2, 1), "VALID"), (0, 0, 0, 0, False)),
        (((8, 8), (3, 3), (2, 3), (1, 1), "SAME"), (2, 3, 2, 3, True)),
        (((8, 8), (1, 2), (1, 1), (1, 1), "SAME"), (0, 0, 0, 1, True)),
        (((8, 8), (1, 2), (1, 1), (4, 2), "SAME"), (0, 0, 0, 0, False)),
    ],
)
def test_get_padding(arguments, expected):
    assert get_padding(*arguments) == Padding(*expected)


def test_get_padding_names_a_bad_mode():
    with pytest.raises(ModelError, match="SAME or VALID"):
        get_padding((8, 8), (3, 3), (1, 1), (1, 1), "FULL")


def test_a_convolution_padded_on_four_sides_is_partitioned():
    net = Network()
    module = net.module(net.conv(net.input((1, 10, 7, 3)), 8, kernel=(3, 4), padding=(1, 2, 3, 4)))
    (convolution,) = passes.optimize(frontend.lower(frontend.partition_for_cmsisnn(module))).layers
    assert convolution.window.padding == (1, 2, 3, 4)


def test_the_assertions_pass_and_fail():
    net = Network()
    y = net.dense(net.input((1, 16)), 8)
    module, inputs = net.module(y), [net.rng.integers(-128, 128, (2, 1, 16), np.int8)]
    (expected,) = interpret(net.build(y), inputs)
    assert_offloaded(module, ["FullyConnected"])
    assert_outputs(module, inputs, [expected])
    with pytest.raises(AssertionError, match="but offloaded"):
        assert_offloaded(module, ["Conv2D"])
    with pytest.raises(AssertionError, match="output 0 on host"):
        assert_outputs(module, inputs, [expected ^ 1])


def test_random_models_repeat_and_are_not_saturated():
    assert random_model(5) == random_model(5) != random_model(6)
    inputs = [np.random.default_rng(0).integers(-128, 128, (8, 1, 9, 9, 3), np.int8)]
    outputs = [interpret(random_model(seed, shape=(1, 9, 9, 3)), inputs)[-1] for seed in range(20)]
    assert np.median([len(np.unique(output)) for output in outputs]) > 30
