"""Every weighted layer as a convolution over images."""

from dataclasses import dataclass

import numpy as np

from tvm_cmsis_ext.layers import Conv2D, FullyConnected, Window


@dataclass(frozen=True, eq=False)
class Geometry:
    images: int
    height: int
    width: int
    channels: int
    window: Window
    weights: np.ndarray  # OHWI, less their zero point
    row_is: str  # what one of the layer's rows is here: an image "row", an "image", or the "whole"

    @classmethod
    def of(cls, layer: Conv2D | FullyConnected) -> "Geometry":
        has_rows = layer.reach(0) is not None
        if isinstance(layer, FullyConnected):
            height = layer.output.rows if has_rows else 1
            width = layer.input.size // layer.depth // height
            weights = layer.filters.reshape(-1, 1, 1, layer.depth)
            return cls(1, height, width, layer.depth, Window(), weights, "row" if has_rows else "whole")
        images, height, width, channels = layer.input.shape
        row_is = "whole" if not has_rows else "image" if images > 1 else "row"
        weights = layer.filters.reshape(layer.weights.shape)
        return cls(images, height, width, channels, layer.window, weights, row_is)

    @property
    def output_height(self) -> int:
        return self.window.output_size((self.height, self.width))[0]

    @property
    def output_width(self) -> int:
        return self.window.output_size((self.height, self.width))[1]

    @property
    def output_channels(self) -> int:
        return len(self.weights)

    @property
    def group_channels(self) -> int:
        return self.weights.shape[3]

    @property
    def groups(self) -> int:
        return self.channels // self.group_channels

    @property
    def group_filters(self) -> int:
        return self.output_channels // self.groups

    def image_rows(self, rows: int) -> int:
        """The output image rows that a call on `rows` of the layer's rows computes."""
        return {"row": rows, "image": rows * self.output_height, "whole": self.output_height}[self.row_is]
