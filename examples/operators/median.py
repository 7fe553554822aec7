"""A running median along a signal, which a C function computes."""

from pathlib import Path

import numpy as np

from tvm_cmsis_ext import custom_operator


def reference(node):
    windows = np.lib.stride_tricks.sliding_window_view(node.inputs[0], node.options["width"], axis=-1)
    return np.sort(windows)[..., node.options["width"] // 2]


@custom_operator("com.example::Median", reference)
def median(node):
    (signals, length), width = node.shape(), node.options["width"]
    return node.call(
        "running_median",
        [((signals, length - width + 1), "float32")],
        source=Path(__file__).with_name("median.c"),
        arguments=[signals, length, width],
        scratch_bytes=4 * width,
        stack_bytes=96,
    )
