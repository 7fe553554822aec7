"""Chains that are one condition short of a rewrite. Each must still compute what TFLM does."""

from dataclasses import replace

import numpy as np
import pytest

from tvm_cmsis_ext.layers import Quantization
from tvm_cmsis_ext.testing import Network, assert_matches_tflm

pytestmark = pytest.mark.relax
CENTRED = Quantization(2**-5, 0)  # TFLM pads SPACE_TO_BATCH_ND with zero, whatever the zero point


def dilations(net):
    x = net.input((1, 8, 8, 2), "int8", CENTRED)

    def spread(pad=2):
        side = 4 + pad
        return net.move(
            "SPACE_TO_BATCH_ND", x, np.resize(x.sample, (4, side, side, 2)), [2, 2], [[pad, pad]] * 2
        )

    def gathered(y, block=(2, 2), crop=0):
        shape = (4 // np.prod(block), *(np.multiply(y.shape[1:3], block) - crop), y.shape[3])
        return net.move("BATCH_TO_SPACE_ND", y, np.resize(y.sample, shape), list(block), [[crop, 0]] * 2)

    def convolved(y, **form):
        return net.conv(y, 3, 3, **{"padding": "VALID", **form})

    def relabelled(value, **change):
        """The same codes, for other values."""
        other, stored = replace(value.quantization, **change), net.graph.tensors[value.index].quantization
        stored.scale, stored.zeroPoint = [other.scale], [other.zero_point]
        return replace(value, quantization=other)

    for form in ({"stride": 2}, {"dilation": 2}, {"padding": "SAME"}):
        yield gathered(convolved(spread(), **form))
    yield gathered(convolved(spread()), block=(4, 1))
    yield gathered(convolved(spread(pad=0)), crop=1)
    yield gathered(convolved(relabelled(spread(), scale=0.01)))
    yield gathered(convolved(relabelled(spread(pad=0), zero_point=9)))
    yield relabelled(gathered(convolved(spread())), scale=0.01)
    yield gathered(net.unary("TANH", spread()))
    both = spread()
    yield from (gathered(convolved(both)), gathered(convolved(both)))
    yield gathered(net.unary("TANH", convolved(spread())))
    yield gathered(net.unary("RELU6", convolved(net.unary("RELU6", spread()))))
    shown, shared = convolved(spread()), convolved(spread())
    yield from (shown, gathered(shown), gathered(shared), net.unary("TANH", shared))


def tables(net):
    x, wide = net.input((2, 9)), net.input((2, 9), "int16")
    for source, dtype in ((x, "int16"), (wide, "int8"), (x, "int8")):
        real = net.convert(source, "float32")
        grown = net.operator("EXP", [real], net.tensor(np.exp(real.sample), "float32"))
        yield net.convert(grown, dtype)
    yield from (real, grown)  # the table may not take their place
    for name, operand in (("FLOOR", real), ("LOG", grown)):
        yield net.convert(net.operator(name, [operand], net.tensor(real.sample, "float32")), "int8")


def movements(net):
    x = net.input((7, 3), "int8", CENTRED)
    yield from (
        net.requantize(x, "int16", CENTRED),
        net.requantize(x, "int8", replace(CENTRED, zero_point=4)),
    )
    for indices in ([0, 1, 3], [4, 2, 0], [2, 2], [[1, 2], [3, 4]]):
        yield net.operator(
            "GATHER", [x, net.integers(indices)], net.like(x, x.sample[np.array(indices)]), axis=0
        )


@pytest.mark.parametrize("forms", [dilations, tables, movements])
def test_near_misses_keep_their_values(forms):
    net = Network(1)
    assert_matches_tflm(net.build(*forms(net)), tolerance=1e-5 * (forms is tables))
