"""The support rules for what a match may hold and a layer cannot express."""

from enum import Enum

from tvm_cmsis_ext.errors import Unsupported


class Requirement(Enum):
    DATA_LAYOUT = "Images are NHWC."
    KERNEL_LAYOUT = "The kernel layout is an ordering of O, H, W and I."
    GROUPS = "The number of groups agrees with the weights."
    CONSTANT_WEIGHTS = "Weights and biases are constants."
    CONSTANT_QUANTIZATION = "Scales and zero points are constants."
    PER_TENSOR = "Activations have one scale and one zero point."
    WEIGHT_SCALES = "Weights have one finite scale, or one for each output channel."
    WEIGHT_ZERO_POINT = "All output channels share the weights' zero point."
    BIAS_SHAPE = "The bias has one value, or one for each output channel."
    CEIL_MODE = "A pool's ceil_mode does not change its output size."
    COUNT_INCLUDE_PAD = "An average pool leaves padded cells out of its count."

    def broken_by(self, found: object) -> Unsupported:
        return Unsupported(f"{self.value} Found {found}.")

    def check(self, holds: object, found: object) -> None:
        if not holds:
            raise self.broken_by(found)
