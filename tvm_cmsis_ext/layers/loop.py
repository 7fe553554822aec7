"""A graph that runs a fixed number of times."""

from collections.abc import Iterable, Iterator

from tvm_cmsis_ext.layers.graph import Graph
from tvm_cmsis_ext.layers.layer import Layer, rule
from tvm_cmsis_ext.layers.tensor import Tensor
from tvm_cmsis_ext.layers.window import Reach


class Loop(Layer):
    """Runs `body` once for each step, carrying the body's states from one step to the next.

    The inputs are a sequence for each input of the body, and then each state's first value. The outputs are
    a sequence for each output of the body, and then each state's last value.
    """

    body: Graph
    steps: int

    @property
    def first_values(self) -> tuple[Tensor, ...]:
        return self.inputs[len(self.body.inputs) :]

    @property
    def written_sequences(self) -> tuple[Tensor, ...]:
        return self.outputs[: len(self.body.outputs)]

    @property
    def last_values(self) -> tuple[Tensor, ...]:
        return self.outputs[len(self.body.outputs) :]

    @property
    def macs(self) -> int:
        return self.steps * sum(layer.macs for layer in self.body.layers)

    @property
    def overwrites(self) -> dict[int, int]:
        body = self.body
        return {len(body.outputs) + state: len(body.inputs) + state for state in range(len(body.states))}

    def reach(self, index: int) -> Reach | None:
        are_sequences = index < len(self.body.inputs) and self.body.outputs
        return (
            Reach() if are_sequences and self.inputs[index].rows == self.output.rows == self.steps else None
        )

    @rule
    def tensors_suit_the_body(self) -> str | None:
        """A sequence has one value of the body's tensor for each step, and a state keeps its size."""
        body, states = self.body, [state.next.nbytes for state in self.body.states]
        for outer, inner in ((self.inputs, body.inputs), (self.outputs, body.outputs)):
            if [each.nbytes for each in outer] != [self.steps * each.nbytes for each in inner] + states:
                return ", ".join(str(each.shape) for each in outer)
        return None


def innermost(layers: Iterable[Layer]) -> Iterator[Layer]:
    """The layers, with the body's in place of each loop."""
    for layer in layers:
        yield from innermost(layer.body.layers) if isinstance(layer, Loop) else [layer]
