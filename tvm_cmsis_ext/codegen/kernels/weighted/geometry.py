"""Every weighted layer as a convolution over images."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from tvm_cmsis_ext.codegen.kernels.weighted.formats import Format
from tvm_cmsis_ext.layers import Sides, Window
from tvm_cmsis_ext.layers.weighted import Convolution, Dense


@dataclass(frozen=True)
class Geometry:
    height: int
    width: int
    channels: int
    filters: int
    groups: int
    activation: Format
    output: Format
    window: Window
    row_is: str  # one of the layer's rows is an image "row", an "image", some "pixels", or the "whole"
    zero_point: int = 0  # of the input, and so of the padding
    zeros: float = 0  # the share of the input that is expected at its zero point
    row_pixels: int = 0  # how many, if it is some pixels of a single long row

    @classmethod
    def of(cls, layer: Convolution | Dense) -> "Geometry":
        source, filters = layer.input, layer.output.channels
        has_rows = layer.reach(0) is not None
        if isinstance(layer, Dense):
            window, groups, channels, images, height = Window(), 1, layer.depth, 1, 1
            width = source.size // channels
        else:
            window, groups, (images, height, width, channels) = layer.window, layer.groups, source.shape
        row_is = "whole" if not has_rows else "image" if images > 1 else "row"
        plain = cls(
            height,
            width,
            channels,
            filters,
            groups,
            Format.of(source.dtype),
            Format.of(layer.output.dtype),
            window,
            row_is,
            source.zero_point,
            layer.input_zeros,
        )
        if window == Window():  # each pixel stands alone, so rows and images do not matter
            line = replace(plain, height=1, width=images * height * width)
            row_pixels = line.width // layer.output.rows
            return replace(line, row_is="pixels", row_pixels=row_pixels) if has_rows else line
        return plain._as_sequence() if plain._spans_rows else plain

    @property
    def _spans_rows(self) -> bool:
        """The window covers whole rows, and can only move down."""
        window = self.window
        is_full_width = self.width == window.kernel[1] == window.extent[1] and not window.padding.left
        return is_full_width and self.output_width == 1 and (self.width == 1 or self.groups == 1)

    def _as_sequence(self) -> "Geometry":
        """One long row, whose pixels are the image's rows."""
        window, (top, _, bottom, _) = self.window, self.window.padding
        kernel, stride, dilation = ((1, each[0]) for each in (window.kernel, window.stride, window.dilation))
        along = Window(kernel, stride, dilation, Sides(left=top, right=bottom))
        line = replace(self, height=1, width=self.height, channels=self.width * self.channels, window=along)
        return replace(line, row_is="pixels", row_pixels=1) if self.row_is == "row" else line

    @cached_property
    def output_height(self) -> int:
        return self.window.output_size((self.height, self.width))[0]

    @cached_property
    def output_width(self) -> int:
        return self.window.output_size((self.height, self.width))[1]

    @property
    def group_channels(self) -> int:
        return self.channels // self.groups

    @property
    def group_filters(self) -> int:
        return self.filters // self.groups

    @property
    def column_step(self) -> int:
        """The distance between the input columns that one run of pixels reads."""
        return self.window.dilation[1] if self.window.kernel[1] > 1 else self.window.stride[1]

    @cached_property
    def phases(self) -> int:
        """Under dilation only every so-manyth pixel shares columns, so a run takes those."""
        return self.column_step // math.gcd(self.column_step, self.window.stride[1])

    @cached_property
    def pixel_step(self) -> int:
        """How many of a run's columns lie between two of its pixels."""
        return self.phases * self.window.stride[1] // self.column_step

    @property
    def widest_run(self) -> int:
        return -(-self.output_width // self.phases)

    @property
    def is_one_vector(self) -> bool:
        """There is a single output pixel, and each of its channels reads the whole patch."""
        return self.output_height == self.output_width == self.groups == 1

    @property
    def output_step(self) -> int:
        """The bytes between the outputs of two pixels of a run."""
        return self.phases * self.filters * self.output.bytes

    @property
    def output_line_bytes(self) -> int:
        return self.output_width * self.filters * self.output.bytes

    @property
    def may_read_padding_alone(self) -> bool:
        """Some pixel may have no input column among those it reads."""
        widest, is_dilated = max(self.window.padding[1::2]), self.window.extent[1] > self.window.kernel[1]
        return widest >= (1 if is_dilated else self.window.kernel[1])

    def columns(self, pixels: int) -> int:
        """How many columns a run of `pixels` reads."""
        return (pixels - 1) * self.pixel_step + self.window.kernel[1]

    def bands(self, rows: int, longest: int, tallest: int, parts: int = 1) -> list[tuple[int, int, int]]:
        """The bands of a call on `rows` of the layer's rows, as (pixels, lines, how many).

        If each line is cut into `parts`, they are those of the widest part.
        """
        images = rows if self.row_is == "image" else 1
        height = rows if self.row_is == "row" else self.output_height
        width = rows * self.row_pixels if self.row_is == "pixels" else self.output_width
        return [
            (pixels, lines, images * times * count)
            for lines, times in ((tallest, height // tallest), (height % tallest, 1))
            for pixels, count in runs(-(-width // parts), longest, self.phases)
            if lines and times
        ]

    def run_lengths(self, longest: int, parts: int = 1) -> frozenset[int]:
        """Every length that a run can have, if each line is cut into one or two `parts`."""
        widths = range(self.output_width, self.output_width + 1)
        if self.row_is == "pixels":
            if self.row_pixels == 1:
                return frozenset(range(1, min(longest, self.widest_run) + 1))
            widths = range(self.row_pixels, widths.stop, self.row_pixels)[: parts * (longest + 1)]
        pieces = {(width + part) // parts for width in widths for part in range(parts)}
        return frozenset(length for piece in pieces for length, _ in runs(piece, longest, self.phases))


@lru_cache(maxsize=4096)
def runs(width: int, longest: int, phases: int) -> list[tuple[int, int]]:
    """The runs that cover `width` pixels, as (length, how many)."""
    pixels, longer_phases = divmod(width, phases)
    found = Counter[int]()
    for length, times in ((pixels + 1, longer_phases), (pixels, phases - longer_phases)):
        found[longest] += length // longest * times
        found[length % longest] += times
    return [(length, count) for length, count in found.items() if length and count]
