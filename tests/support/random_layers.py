"""Weighted layers of awkward shapes, each with an input of its own."""

# At, below and above the sizes of tiles, vectors, blocks and unrolled loops.
CHANNELS = (1, 2, 3, 4, 5, 8, 13, 15, 16, 17, 32, 37, 70)
FILTERS = (1, 2, 3, 4, 5, 7, 8, 13, 24)
DEPTHS = (1, 15, 16, 17, 33, 73, 97, 128, 305, 700)
KERNELS = (3, 3, 3, 5, 2, (1, 7), (7, 1), (1, 3), (10, 4))


def random_weighted_layer(net, draw, **options):
    kind = draw.choice(("conv", "conv", "pointwise", "grouped", "depthwise", "depthwise", "dense"))
    options |= {"activation": draw.choice(("NONE", "RELU", "RELU6", "RELU_N1_TO_1"))}
    options["per_channel"] = draw.random() < 0.7
    if kind == "dense":
        x = net.input((*draw.choice(((1,), (1,), (3,), (2, 2))), draw.choice(DEPTHS)))
        return net.dense(x, draw.choice(FILTERS), **options)
    channels = draw.choice(CHANNELS)
    size = draw.choice((1, 1, 1, 2)), draw.choice((1, 2, 5, 8)), draw.choice((1, 2, 3, 7, 12, 19))
    options["stride"] = draw.choice((1, 1, 1, 2, 3, (1, 2), (2, 1)))
    if kind == "pointwise":
        return net.conv(net.input((*size, channels)), draw.choice(FILTERS), **options)
    options |= {"kernel": draw.choice(KERNELS), "dilation": draw.choice((1, 1, 1, 2, (1, 3)))}
    if draw.random() < 0.2:
        options |= {"kernel": 3, "dilation": 1, "padding": [draw.randint(1, 4) for _ in range(4)]}
    if kind == "depthwise":
        return net.depthwise(net.input((*size, channels)), draw.choice((1, 1, 1, 2, 3, 9)), **options)
    groups = draw.choice((2, 3)) if kind == "grouped" else 1
    x = net.input((*size, min(channels, 17) * groups))
    return net.conv(x, draw.choice(FILTERS) * groups, groups=groups, **options)
