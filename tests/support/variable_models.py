"""TFLite models that keep their state in variables."""

import numpy as np

from tvm_cmsis_ext.testing import Network


def read(net, name, like, shape=None):
    sample = np.resize(like.sample, shape or like.shape)
    return net.operator("READ_VARIABLE", [net.variable(name)], net.like(like, sample))


def assign(net, name, value):
    net.operator("ASSIGN_VARIABLE", [net.variable(name), value])


def with_history(net, name, x, rows):
    window = net.concatenate([read(net, name, x, (1, rows, *x.shape[2:])), x], axis=1)
    assign(net, name, net.slice(window, np.s_[:, -rows:, :, :]))
    return window


def wake_word():
    net = Network(1)
    with net.subgraph() as start:
        assign(net, "second", net.stored(net.rng.integers(-128, 128, (1, 4, 1, 7), np.int8)))
    net.operator("CALL_ONCE", [], initSubgraphIndex=start)
    x = net.conv(with_history(net, "first", net.input((1, 2, 1, 8)), 3), 7, (5, 1), padding="VALID")
    return net.build(net.depthwise(with_history(net, "second", x, 4), 1, (5, 1), padding="VALID"))
