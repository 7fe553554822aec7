"""Layers that move values without changing them."""

from dataclasses import dataclass

from tvm_cmsis_ext.layers.layer import IntegerLayer, Layer


@dataclass(frozen=True, eq=False, kw_only=True)
class Reshape(Layer):
    """The same bytes under another shape."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Pad(Layer):
    """Surrounds the input with the code `value`."""

    widths: tuple[tuple[int, int], ...]  # (before, after) for each axis
    value: int


@dataclass(frozen=True, eq=False, kw_only=True)
class Concatenate(Layer):
    """Joins the inputs along `axis`."""

    axis: int


@dataclass(frozen=True, eq=False, kw_only=True)
class Slice(Layer):
    """Takes the listed indices of each axis. A split is one slice for each part."""

    ranges: tuple[range, ...]  # inside the input; a step may be negative


@dataclass(frozen=True, eq=False, kw_only=True)
class Transpose(Layer):
    """Output axis i is input axis `axes[i]`."""

    axes: tuple[int, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class Tile(Layer):
    """Repeats the input along each axis until it has the output's shape, which is of the same rank."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Resize(IntegerLayer):
    """Resizes NHWC images to the output's height and width, with TFLite's two options."""

    align_corners: bool = False
    half_pixel_centers: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class ResizeNearest(Resize):
    """Nearest-neighbour resizing."""


@dataclass(frozen=True, eq=False, kw_only=True)
class ResizeBilinear(Resize):
    """Bilinear resizing."""
