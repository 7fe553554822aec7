"""Layers for what a model does only in every so-manyth run."""

from tvm_cmsis_ext.layers.layer import Layer


class CountRun(Layer):
    """One more than its int32 input, or 0 when that makes a whole period."""

    period: int

    @property
    def overwrites(self) -> dict[int, int]:
        return {0: 0}


class WhenDue(Layer):
    """From a count, a new value and an old one: the new value if the count is 0, or else the old."""

    @property
    def overwrites(self) -> dict[int, int]:
        return {0: 2}
