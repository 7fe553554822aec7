"""A custom operator that a C function of the user's computes."""

import re

from tvm_cmsis_ext.layers.layer import Layer, rule


class UserFunction(Layer):
    """Calls `void function(const T *input0, ..., T *output0, ..., void *scratch, arguments...)`."""

    function: str
    stack_bytes: int  # of the function and all that it calls, by the user's word
    source: str = ""  # C that defines it; without any, the firmware's own build must
    arguments: tuple[int | float, ...] = ()  # each an int32_t or a float
    scratch_bytes: int = 0
    flash_bytes: int | None = None  # by default, estimated from the source
    cycles: int | None = None  # by default, guessed from the size of its tensors

    @rule
    def function_has_a_c_name(self) -> str | None:
        """The function's name is an identifier of C."""
        return None if re.fullmatch(r"[A-Za-z_]\w*", self.function, re.ASCII) else repr(self.function)

    @rule
    def arguments_are_numbers(self) -> str | None:
        """Each argument is a float or an integer of 32 bits."""
        for each in self.arguments:
            if not (isinstance(each, float) or (isinstance(each, int) and -(2**31) <= each < 2**31)):
                return repr(each)
        return None

    @rule
    def sizes_are_known(self) -> str | None:
        """Sizes and cycles are whole numbers from 0, and a function without a source has `flash_bytes`."""
        sizes = self.stack_bytes, self.scratch_bytes, self.flash_bytes or 0, self.cycles or 0
        wrong = (repr(size) for size in sizes if not isinstance(size, int) or size < 0)
        return next(wrong, None if self.source or self.flash_bytes is not None else "neither")
