"""One NNEF operation, as a converter sees it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tvm.relax import Expr

from tvm_cmsis_ext.relax.expressions import shape_of
from tvm_cmsis_ext.relax.rewriting import reshape


@dataclass(frozen=True, eq=False)
class NnefNode:
    operation: str
    inputs: list[Expr]  # in the order of the operation's parameters, a list of tensors spread out
    attributes: Mapping[str, Any]
    output_shapes: list[tuple[int, ...]]
    output_type: str

    def __getitem__(self, name: str) -> Any:
        return self.attributes[name]

    @property
    def data(self) -> Expr:
        return self.inputs[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return shape_of(self.data)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.output_shapes[0]

    @property
    def aligned_inputs(self) -> list[Expr]:
        """The inputs, shaped for numpy's broadcasting: NNEF aligns leading axes, and numpy trailing ones."""
        rank = len(self.output_shape)
        return [reshape(x, (*shape_of(x), *[1] * rank)[:rank]) if shape_of(x) else x for x in self.inputs]


Converter = Callable[[NnefNode], Expr | list[Expr]]
