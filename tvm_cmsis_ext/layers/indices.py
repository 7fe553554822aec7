"""The arithmetic of indices and flags, such as a detector's head does on what it has picked."""

from tvm_cmsis_ext.layers.elementwise import BroadcastingLayer
from tvm_cmsis_ext.layers.layer import rule

DIVISIONS = ("divide", "mod", "floor_divide", "floor_mod")


class IndexArithmetic(BroadcastingLayer):
    """One operation on integers that have no scale, or on flags. Sums and products wrap."""

    operation: str  # as Relax names it
    then: tuple[tuple[str, int], ...] = ()  # more operations on the result, each with a constant

    @rule
    def operands_are_indices(self) -> str | None:
        """The operands are int32, int64 or bool, and not all constants. So is the result. Comparisons and
        choices may take float32, and choices and casts may give it."""
        types, allowed = [tensor.dtype for tensor in self.inputs], {"int32", "int64", "bool"}
        with_floats = allowed | {"float32"}
        takes_floats = self.operation == "where" or self.output.dtype == "bool"
        fits = set(types) <= (with_floats if takes_floats else allowed)
        fits = fits and self.output.dtype in with_floats and any(each.data is None for each in self.inputs)
        return None if fits else ", ".join([*types, self.output.dtype])

    @rule
    def divisors_are_positive(self) -> str | None:
        """A divisor is a positive constant."""
        divisors = self.inputs[-1].data
        fits = self.operation not in DIVISIONS or (divisors is not None and divisors.min() > 0)
        return None if fits else "another divisor"
