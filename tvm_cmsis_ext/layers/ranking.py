"""Layers that pick the best of many scores."""

import math

from tvm_cmsis_ext.layers.layer import Layer, rule

RANKED_TYPES = ("float32", "int8", "uint8", "int16", "uint16", "int32", "uint32")


class TopK(Layer):
    """The largest or smallest values along an axis, in order, and their indices. A tie goes to the first."""

    axis: int
    wants_largest: bool = True

    @rule
    def types_can_be_ranked(self) -> str | None:
        """The values are float32, or integers of at most 32 bits."""
        return None if self.input.dtype in RANKED_TYPES else self.input.dtype

    @rule
    def axis_is_long_enough(self) -> str | None:
        """The axis has at least as many values as are wanted, and the indices' type can count them."""
        wanted, length = self.output.shape[self.axis], self.input.shape[self.axis]
        fits = wanted <= length <= self.outputs[1].limits.high + 1
        return None if fits else f"{wanted} of {length}, counted in {self.outputs[1].dtype}"


class Suppress(Layer):
    """Non-maximum suppression: for each image and class, the best boxes that do not overlap.

    The inputs are the boxes, (images, boxes, 4), and their scores, (images, classes, boxes).
    The outputs are a row for each box that is kept, how many there are, and perhaps their scores. A row is
    the image, the class and the box, or the box alone. Rows past the count hold `padding`, and a score of 0.
    """

    most_of_a_class: int
    least_score: float
    most_overlap: float  # intersection over union
    padding: int
    is_centred: bool = False  # a box is its centre and its size, and not two opposite corners

    @rule
    def shapes_agree(self) -> str | None:
        """Each box has 4 values, and a score for each class."""
        boxes, scores = (tensor.shape for tensor in self.inputs)
        return None if len(scores) == 3 and boxes == (*scores[::2], 4) else f"the shapes {boxes} and {scores}"

    @rule
    def thresholds_are_in_range(self) -> str | None:
        """The overlap's threshold lies in [0, 1], and the score's is a number."""
        fits = 0 <= self.most_overlap <= 1 and not math.isnan(self.least_score)
        return None if fits else f"{self.most_overlap} and {self.least_score}"

    @rule
    def types_are_float32(self) -> str | None:
        """The boxes and scores are float32, unless they are quantized."""
        fits = all(tensor.dtype == "float32" or tensor.quantization for tensor in self.inputs)
        return None if fits else ", ".join(tensor.dtype for tensor in self.inputs)
