"""Every guess at what gcc -O2 makes of our C. Assembly needs none: it is priced from its instructions.

Each is a count of instructions, which `Core.compiled` turns into cycles. scripts/record.py holds the
kernels that use them to their profiles.
"""

from typing import NamedTuple


class Guess(NamedTuple):
    thumb2: float
    thumb1: float  # with few registers, no long multiply and no divide


# Around the layers
LAYER_FRAME = Guess(10, 10)  # to call a layer's function, enter it and leave it
STEP_TURN = Guess(11, 11)  # to see whether a layer has rows in a step, and to call it
STEP_POINTER = Guess(5, 5)  # to find one of its tensors in that step
SHARING = Guess(75, 95)  # to offer half of a call to the second core, and to see that it is done
COPY_CALL = Guess(12, 12)
MEMMOVE_BYTE = Guess(5, 5)
READ_ROWS = Guess(6, 6)  # what the user's function takes is not the model's

# The library's arithmetic
SOFT_FLOAT = Guess(40, 80)  # an addition or a multiplication, without an FPU
HIGH_PRODUCT = Guess(4, 20)  # `doubling_high_multiply`
WIDE_PRODUCT = Guess(1, 18)  # of two words, in 64 bits
BIT_LENGTH = Guess(2, 16)

# Sweeps
HARD_FLOAT = Guess(2, 2)
FLOAT_FUNCTION = Guess(25, 25)  # float operations, in exp and its like
SELECTION = Guess(2, 2)  # a minimum, a maximum or a lookup
CLAMP = Guess(4, 4)
QUOTIENT = Guess(6, 60)
SWEEP_TURN = Guess(3, 3)  # to store, and to loop
POOLED_WORD = Guess(12, 12)  # a cell of four int8 channels
POOLED_SPAN = Guess(12, 12)  # to find the corner and the size of some like windows
ARG_MAX_VALUE = Guess(5, 5)
SOFTMAX_PAIR = Guess(10, 10)
MASKED_VECTOR = Guess(30, 30)
MASKED_VALUE = Guess(2, 2)
GROUP_STATISTICS = Guess(91, 235)
CHANNEL_LINE = Guess(24, 56)  # to fold a group's statistics into a gain and an offset

# Weighted layers
BANDED_CALL = Guess(40, 40)
BAND = Guess(14, 14)
PADDED_BAND = Guess(30, 30)
PAIR_BAND = Guess(60, 60)  # of a DSP depthwise layer
PAIR_FILL = Guess(16, 16)  # for each of its rows that is padded at the sides
WINOGRAD_CALL = Guess(12, 12)
BANDED_BYTES, WINOGRAD_LOOP_BYTES = 300, 100  # of code: too many of these kernels are weighed to write each
PORTABLE_PRODUCT = Guess(6, 6)
PORTABLE_FINISH = Guess(30, 30)
PARTIAL_SUM = Guess(5, 5)  # to add one to its 64-bit total
CMSIS_NN_PRODUCT = Guess(1, 1)  # the library's code is not known here
CMSIS_NN_FINISH = Guess(20, 20)

# Products of activations, and recurrent layers
MATMUL_PRODUCT = Guess(4, 4)
MATMUL_WIDE_FINISH = Guess(25, 25)
TIME_FILTER_PRODUCT = Guess(8, 8)
RING_ROW = Guess(6, 6)  # to step round the ring

# Movement
RUN = Guess(4, 4)
RUN_UNIT = Guess(3, 3)  # a byte, halfword or word of a run
GATHERED_INDEX = Guess(8, 8)
RUNNING_SUM = Guess(6, 6)  # without its finish

# Detection, for a typical image
DETECTION_SCORE = Guess(5, 5)
DETECTION_BOX = Guess(12, 12)
RANKED_SCORE = Guess(9, 11)
HEAP_LEVEL = Guess(16, 22)  # to move a key of 32 bits down by one
INDEX = Guess(8, 12)
INDEX_BY_LIBRARY = Guess(70, 150)  # to divide one, or make it a float
DETECTION = Guess(3000, 3000)

# Signal operators, for each value, without their wide products and bit lengths
SCALED_SAMPLE = Guess(14, 14)
SQUARED_BIN = Guess(8, 8)
CLEARED_BIN = Guess(3, 3)
BAND_SUM = Guess(10, 10)
BAND_WEIGHT = Guess(6, 6)
SQUARE_ROOT = Guess(72, 260)
DENOISED_BAND = Guess(24, 24)
CONTROLLED_GAIN = Guess(32, 32)
LOGARITHM = Guess(30, 30)
OVERLAPPED_SAMPLE = Guess(8, 8)
TRANSFORM = Guess(25, 40)  # to step to a frame, and to make its first and last bin
INT16_POINT = Guess(28, 28)  # in one round of a Fourier transform
INT32_POINT = Guess(50, 250)
FLOAT_POINT = Guess(14, 14)

# What TVM wrote
FALLBACK_VALUE = Guess(16, 16)
FALLBACK_PRODUCT = Guess(6, 6)
