"""Every guess at what gcc -O2 makes of our C. Assembly needs none: it is priced from its instructions.

Most are counts of instructions, which `Core.compiled` turns into cycles. scripts/record.py holds the
kernels that use them to their profiles.
"""

from typing import NamedTuple


class Guess(NamedTuple):
    thumb2: float
    thumb1: float  # with few registers, no long multiply and no divide


# Around the layers
RUN_FRAME = Guess(7, 7)  # to enter and leave the model's `run`
SEALED_WORD = Guess(10, 10)  # to hash a word of the state, before the run and after
RUN_BYTES, SEALED_RUN_BYTES = 20, 90  # of its code beside the calls, without a state and with one
STRADDLED_FILLS = 1.5  # more than the bytes of a run's code need, as it lies in a few pieces
LAYER_FRAME = Guess(8, 13)  # to call a layer's function, enter it and leave it
STEP_TURN = Guess(11, 11)  # to see whether a layer has rows in a step, and to call it
STEP_POINTER = Guess(5, 5)  # to find one of its tensors in that step
SHARING = Guess(75, 95)  # to offer half of a call to the second core, and to see that it is done
COPY_CALL = Guess(12, 12)
MEMMOVE_BYTE = Guess(5, 5)
READ_ROWS = Guess(6, 6)  # what the user's function takes is not the model's

# The library's arithmetic
SOFT_FLOAT = Guess(40, 88)  # an addition or a multiplication, on average, without an FPU
SOFT_SUM = Guess(44, 70)
SOFT_PRODUCT = Guess(36, 106)
SOFT_COMPARISON = Guess(20, 38)
SOFT_CONVERSION = Guess(20, 52)
SOFT_QUOTIENT = Guess(110, 300)
SOFT_DOUBLE = Guess(65, 230)  # an addition or a multiplication
LIBRARY_SHARE = 0.27  # of a routine's bytes, that usual values run
MEMSET_BYTES = 168  # of newlib's, which a run fetches though it is not the model's flash
ZERO_OPERAND = 0.45  # the share of a soft product and its sum that a factor of zero saves
HIGH_PRODUCT = Guess(4, 20)  # `high_multiply`
WIDE_PRODUCT = Guess(1, 18)  # of two words, in 64 bits
BIT_LENGTH = Guess(2, 26)

# Sweeps
HARD_FLOAT = Guess(2, 2)
FLOAT_FUNCTION = Guess(25, 29)  # float operations, in exp and its like
FLOAT_ROOT = Guess(9, 9)  # float operations
SELECTION = Guess(2, 2)  # a minimum, a maximum or a lookup
CLAMP = Guess(4, 4)
QUOTIENT = Guess(6, 100)
SWEEP_TURN = Guess(3, 3)  # to store, and to loop
POOLED_SPAN = Guess(4, 4)  # to find the corner of some like windows
CLIPPED_SIDE = Guess(7, 8)  # to see how far padding clips them at the top, at the bottom, or along a row
MASKED_VECTOR = Guess(30, 30)
MASKED_VALUE = Guess(2, 2)

# Weighted layers
BANDED_CALL = Guess(25, 32)
BAND = Guess(14, 14)
PADDED_BAND = Guess(30, 30)
PAIR_BAND = Guess(60, 60)  # of a DSP depthwise layer
PAIR_FILL = Guess(16, 16)  # for each of its rows that is padded at the sides
ROW_CALL = Guess(12, 12)  # of a routine, from a loop over rows or tiles
WINOGRAD_LOOP_BYTES = 100
# The bytes of a layer's C. Too many of these kernels are weighed for each to be written and measured.
IN_PLACE_BYTES, STAGED_BYTES, PADDED_BYTES = 30, 70, 220
PORTABLE_PRODUCT = Guess(6, 8)
PORTABLE_CELL = Guess(8, 12)  # to find a cell of a window, or to see that it is padding
PORTABLE_CARRY = Guess(1, 5)  # more for each product, if the sum has 64 bits
PORTABLE_FINISH = Guess(25, 40)
PARTIAL_SUM = Guess(5, 5)  # to add one to its 64-bit total
CMSIS_NN_PRODUCT = Guess(1, 1)  # the library's code is not known here
CMSIS_NN_FINISH = Guess(20, 20)

# Recurrent layers
RING_ROW = Guess(6, 6)  # to step round the ring

# Movement
RUN = Guess(2, 3.5)
RUN_UNIT = Guess(2, 3)  # a byte, halfword or word of a run
TABLE_TURN = Guess(8, 10)  # to loop over a table of offsets, and to add one to each pointer
NEIGHBOURS = Guess(6, 7)  # to find the two places that a resize blends
GATHERED_INDEX = Guess(6, 6)

# Detection and ranking
DETECTION_SCORE = Guess(7, 8)
DETECTION_BOX = Guess(12, 12)
RANKED_SCORE = Guess(9, 11)
HEAP_LEVEL = Guess(14, 22)  # to move a key of 32 bits down by one
KEPT_BOX = Guess(70, 90)  # to take one from the heap, and to store it, without its arithmetic
SOFT_BOX_OPERATION = Guess(30, 55)  # half of them only compare
CORNER_FLOATS, DECODING_DOUBLES, EXPONENTIAL_DOUBLES = 10, 9, 40  # operations
DECODING_BYTES, EXPONENTIAL_BYTES = 1300, 1700  # of code, that a small cache fetches again for each box
MISSING_FLOATS, OVERLAPPING_FLOATS = 3, 14  # operations, to compare two boxes that lie apart or do not

# Signal operators, for each value, without their wide products and bit lengths
SCALED_SAMPLE = Guess(14, 14)
SQUARED_BIN = Guess(9, 9)
CLEARED_BIN = Guess(3, 3)
BAND_SUM = Guess(10, 10)
BAND_WEIGHT = Guess(5.5, 7)
SQUARE_ROOT = Guess(58, 225)
DENOISED_BAND = Guess(24, 24)
CONTROLLED_GAIN = Guess(32, 32)
LOGARITHM = Guess(23, 24)
TRANSFORM = Guess(25, 40)  # to step to a frame, and to make its first and last bin
INT16_POINT = Guess(28, 34)  # in one round of a Fourier transform
INT32_POINT = Guess(50, 250)
FLOAT_POINT = Guess(14, 14)

# What TVM or the user wrote
USER_VALUE = Guess(16, 16)  # of a user's function that gives no cycles
UNCOUNTED_TURNS = 4  # of a loop that the data ends
# For c_time.py: the instructions to enter a loop, and of its turn, a test, any other operator and a call
C_INSTRUCTIONS = {
    "entry": Guess(4, 4),
    "loop": Guess(2.5, 2.5),
    "branch": Guess(2, 2),
    "operator": Guess(0.7, 0.7),
    "call": Guess(2, 6),
}
SOFT_OPERATIONS = {
    "add": SOFT_SUM,
    "subtract": SOFT_SUM,
    "multiply": SOFT_PRODUCT,
    "divide": SOFT_QUOTIENT,
    "compare": SOFT_COMPARISON,
}
ROUNDING = Guess(25, 30)  # floorf and its like, on a core with no instruction for them

INSTRUCTION_BYTES = Guess(3, 2)  # on average
EMPTY_MODEL_BYTES = 12  # entry points that only return, which a profile does not count
# The bytes of code for each thing that c_size.py counts, by least squares over the functions of some 340
# models. As too little is the worse error, all have a fifth added but the function, the checks and the port.
C_BYTES = {
    "call": Guess(8.2, 9),
    "argument": Guess(2, 1.8),
    "loop around the library": Guess(0, 17.4),
    "real": Guess(7.1, 0),
    "soft float": Guess(0, 7.9),
    "soft double": Guess(14.2, 10.8),
    "arena check": Guess(13.7, 18.2),
    "unit check": Guess(13.2, 0),
    "port": Guess(7.4, 11.8),
    "stepped tensor": Guess(2.4, 7.7),
    "loop": Guess(15.5, 13.1),
    "varying loop": Guess(8.4, 10.3),
    "branch": Guess(3.6, 3.6),
    "choice": Guess(7.7, 8.4),
    "product": Guess(2.4, 2.9),
    "scaling": Guess(4, 0),
    "access": Guess(5.4, 2.6),
    "operator": Guess(0.4, 2.2),
    "wide cast": Guess(18, 17.5),
    "computed index": Guess(9.1, 6.2),
    "constant": Guess(3.7, 9.2),
    "large constant": Guess(5.4, 8.2),
    "array": Guess(0, 5.2),
    "function": Guess(2.2, 1.7),
    "layer": Guess(10.3, 10.8),
    "tensor": Guess(3.1, 3.5),
    "stacked argument": Guess(7.7, 9),
}

# The bytes of libgcc's and newlib's routines, as gcc 12 links them
LIBRARY_BYTES = {
    "float add": Guess(540, 772),
    "float subtract": Guess(540, 804),
    "float multiply": Guess(360, 636),
    "float divide": Guess(320, 704),
    "float compare": Guess(240, 512),
    "float to integer": Guess(72, 64),
    "to float": Guess(540, 152),
    "double add": Guess(890, 1790),
    "double subtract": Guess(890, 1800),
    "double multiply": Guess(600, 1420),
    "double divide": Guess(470, 1940),
    "double compare": Guess(270, 720),
    "double to integer": Guess(80, 120),
    "to double": Guess(890, 240),
    "double to float": Guess(160, 280),
    "divide": Guess(0, 470),
    "unsigned divide": Guess(0, 280),
    "wide multiply": Guess(0, 90),
    "wide divide": Guess(880, 800),
    "__builtin_clz": Guess(0, 60),
    "roundf": Guess(76, 72),
    "rounding": Guess(140, 140),
}
