"""Layers that move a few unbroken blocks of bytes."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from tvm_cmsis_ext.codegen.row_copy import counted_copy
from tvm_cmsis_ext.layers import Duplicate, History
from tvm_cmsis_ext.machine.kernel import Kernel
from tvm_cmsis_ext.machine.unit import Unit


class _Block(NamedTuple):
    """Counted in values."""

    target: int
    input: int
    source: int
    size: int


class Blocks(Kernel[Duplicate | History]):
    takes_row_ranges = False

    @property
    def name(self) -> str:  # type: ignore[override]
        return "shift_history" if isinstance(self.layer, History) else "copy_whole"

    def write(self, unit: Unit) -> str:
        grain, itemsize, blocks = self._grain(), self.layer.output.itemsize, list(self._blocks())
        copy = counted_copy(unit, grain, sum(block.size for block in blocks) * itemsize // grain, len(blocks))
        return "\n".join(
            f"{copy}(output + {target}, input{position} + {source}, {size * itemsize});".replace(" + 0,", ",")
            for target, position, source, size in blocks
        )

    def _blocks(self) -> Iterator[_Block]:
        whole, new = self.layer.output.size, self.layer.inputs[-1].size
        if isinstance(self.layer, History):
            yield _Block(0, 0, new, whole - new)
        yield _Block(whole - new, len(self.layer.inputs) - 1, 0, new)

    def _grain(self) -> int:
        """The bytes of which every offset and size is a multiple."""
        return math.gcd(*(tensor.nbytes for tensor in self.layer.inputs))
