"""An input that arrives during the run, a few rows at a time."""

from tvm_cmsis_ext.layers.layer import Layer


class InputRows(Layer):
    """Has no operands: its output is input `index` of the graph, which the user's function supplies."""

    index: int
