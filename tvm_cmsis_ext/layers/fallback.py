"""Operators that no pattern matched."""

from tvm_cmsis_ext.layers.layer import Layer


class Fallback(Layer):
    """Plain C from TVM. Its tensor constants are inputs, so they are written exactly.

    `body` is the statements of a function of `input0`, `input1` and so on, `output` and `scratch`.
    It may use <math.h>.
    """

    operators: tuple[str, ...]
    reason: str
    body: str
    scratch_bytes: int = 0
    stack_bytes: int = 0  # of the arrays that `body` declares
    macs: int = 0  # the products that its convolutions and matrix products add up
