"""The last step of an SSD detector."""

import numpy as np

from tvm_cmsis_ext.layers.layer import Layer, rule


class Detect(Layer):
    """Decodes boxes from their anchors, and keeps the best that do not overlap.

    The inputs are the encoded boxes, their scores and the anchors. The first two are float32 or codes.
    The outputs are the boxes' corners, their classes, their scores, and how many there are.
    """

    classes: int  # without the background, which comes first if the scores have it
    most: int
    most_of_a_class: int | None  # None if each box competes once, for its best class
    least_score: float
    most_overlap: float  # intersection over union
    divisors: tuple[float, ...]  # of an encoding's y, x, height and width

    @property
    def boxes(self) -> int:
        return self.input.shape[1]

    @rule
    def shapes_agree(self) -> str | None:
        """There is one image. Each anchor has 4 values, an encoding of 4 or more, and a score for each
        class, with or without the background."""
        encodings, scores, anchors = shapes = [tensor.shape for tensor in self.inputs]
        fits = [len(shape) for shape in shapes] == [3, 3, 2] and encodings[2] >= anchors[1] == 4
        fits = fits and encodings[:2] == scores[:2] == (1, anchors[0]) and 0 <= scores[2] - self.classes <= 1
        return None if fits else f"{self.classes} classes and the shapes {shapes}"

    @rule
    def options_are_in_range(self) -> str | None:
        """Counts and scales are positive, thresholds are finite, and the overlap's lies in (0, 1]."""
        counts = self.classes, self.most, self.most if self.most_of_a_class is None else self.most_of_a_class
        fits = min(*counts, *self.divisors) > 0 and 0 < self.most_overlap <= 1
        thresholds = self.least_score, self.most_overlap
        fits = fits and bool(np.isfinite([*thresholds, *self.divisors]).all())
        return None if fits else f"counts {counts}, scales {self.divisors} and thresholds {thresholds}"

    @rule
    def types_are_float32(self) -> str | None:
        """The anchors are float32, and so are the encodings and scores unless they are quantized."""
        *computed, anchors = self.inputs
        fits = anchors.dtype == "float32" and all(t.dtype == "float32" or t.quantization for t in computed)
        return None if fits else ", ".join(tensor.dtype for tensor in self.inputs)
