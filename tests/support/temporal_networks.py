"""Seeded networks over a window of frames, and what the runtime makes of each window."""

import numpy as np

from tvm_cmsis_ext.testing import Network


def random_temporal(seed, dtype="int8", time_axis=1):
    """Returns the builder and its outputs. The input is NHWC, with time along `time_axis`."""
    net = Network(seed=seed, dtype=dtype)
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    def oriented(time, other):
        return (time, other) if time_axis == 1 else (other, time)

    def along_time(part):
        return [slice(None), *oriented(part, slice(None)), slice(None)]

    def filtered(x, keeps_length):
        taps, dilation = pick(1, 2, 3, 4), pick(1, 1, 2, 3)
        stride = 1 if keeps_length or dilation > 1 else pick(1, 1, 2)
        span = (taps - 1) * dilation
        causal = (*oriented(span, 0), 0, 0)
        padding = pick("SAME", causal, *["VALID"] * 2 * (not keeps_length and span < x.shape[time_axis] - 4))
        across = pick(1, 3) if padding == "SAME" else 1
        window = oriented(taps, across), oriented(stride, 1), oriented(dilation, 1), padding
        if rng.random() < 0.4:
            return net.depthwise(x, 1, *window)
        return net.conv(
            x, x.shape[3] if keeps_length else pick(3, 4, 8), *window, activation=pick("NONE", "RELU")
        )

    def pooled(x):
        name = pick("MAX_POOL_2D", "AVERAGE_POOL_2D")
        return net.pool(name, x, oriented(pick(2, 3), 1), oriented(pick(1, 2), 1), pick("SAME", "VALID"))

    def gated(x):
        return net.binary("MUL", x, net.reduce("MEAN", x, [pick(1, 2)], keep=True))

    steps = [
        *[lambda x: filtered(x, False)] * 5,
        *[lambda x: net.binary("ADD", x, filtered(x, True))] * 3,
        lambda x: net.concatenate([x, filtered(x, True)]),
        lambda x: net.concatenate([x, net.slice(x, along_time(slice(0, 2)))], time_axis),
        lambda x: net.slice(x, along_time(slice(pick(0, 1, 2), pick(None, -1), pick(1, 1, 2)))),
        lambda x: net.pad(x, [(0, 0), *oriented((pick(0, 3), 1), (0, 0)), (0, 0)]),
        lambda x: net.unary("LEAKY_RELU", x, alpha=0.3),
        lambda x: net.dense(x, 4),
        pooled,
        gated,
    ]
    x = net.input((1, *oriented(int(rng.integers(20, 40)), pick(1, 1, 3)), pick(1, 3, 4)))
    for _ in range(rng.integers(2, 7)):
        x = pick(*steps)(x) if x.shape[time_axis] > 5 else x
    heads = [
        lambda: net.dense(net.slice(x, along_time(slice(-1, None))), 5, flatten=True),
        lambda: net.slice(x, along_time(slice(-3, None))),
        lambda: net.dense(x, 5, flatten=True),
        lambda: net.reduce("MEAN", x, [1, 2]),
        lambda: net.pool("AVERAGE_POOL_2D", x, x.shape[1:3]),
        lambda: x,
    ]
    return net, [heads[index]() for index in rng.choice(len(heads), pick(1, 1, 2), replace=False)]
