"""The layers in the order that they run, and the lifetime of each buffer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from tvm_cmsis_ext.layers import Graph, Layer, Tensor
from tvm_cmsis_ext.machine.kernel import Kernel
from tvm_cmsis_ext.planning.nesting import Nesting, NoCopy
from tvm_cmsis_ext.planning.packing import aligned
from tvm_cmsis_ext.planning.rows import stepping_kernels, takes_batches
from tvm_cmsis_ext.planning.state import STATE_BUFFER, readers_first, state_offsets


@dataclass(eq=False)
class Buffer:
    """The bytes of one tensor, and of any that lie inside it."""

    name: str
    nbytes: int
    born: int  # the first layer that writes it; -1 if the caller does
    dies: int  # the last layer that uses it; the number of layers if the caller reads it
    is_shared: bool = False  # other tensors lie inside it, so it is always whole and never overlapped
    is_scratch: bool = False  # it holds no tensor, and its name says what it is for

    @property
    def size(self) -> int:
        return aligned(self.nbytes)


class Flow:
    """One order of a graph's layers, with one nesting of its tensors. Layers count in that order."""

    def __init__(
        self, graph: Graph, order: Sequence[Layer], kernels: Mapping[Layer, list[Kernel]], nesting: Nesting
    ) -> None:
        order = readers_first(graph, order)
        nesting = Nesting((layer for layer in graph.layers if layer in nesting.idle_layers), graph.states)
        self.graph, self.layers, self.nesting = graph, order, nesting
        self.state_bytes = state_offsets(graph.states)[1]
        self.kernels: list[list[Kernel]] = [
            [NoCopy(layer, kernels[layer][0].cpu)] if layer in nesting.idle_layers else kernels[layer]
            for layer in order
        ]
        self.stepping_kernels = [
            [] if self._runs_alone(ways[0].layer) else stepping_kernels(ways) for ways in self.kernels
        ]
        self.takes_batches = [any(map(takes_batches, ways[:1])) for ways in self.stepping_kernels]
        self.buffers = self._lifetimes()

        changes = [0] * (len(order) + 2)
        for buffer in self.buffers.values():
            changes[buffer.born + 1] += buffer.size
            changes[buffer.dies + 1] -= buffer.size
        self.bytes_before = list(accumulate(changes))  # of the buffers that are alive as each layer starts

    def _runs_alone(self, layer: Layer) -> bool:
        """Layers that took turns with the writer of a state might still be reading its old value."""
        written = {tensor.name for tensor in layer.outputs}
        changed = (state.tensor.name for state in self.graph.states if state.next.name in written)
        return any(reader is not layer for name in changed for reader in self.graph.consumers[name])

    def _lifetimes(self) -> dict[str, Buffer]:
        buffers: dict[str, Buffer] = {}
        shared = self.nesting.shared_buffers
        state = [Tensor(STATE_BUFFER, (self.state_bytes,), "uint8")] if self.state_bytes else []
        uses = [
            (*self.graph.whole_inputs, *state),
            *((*layer.inputs, *layer.outputs) for layer in self.layers),
            (*self.graph.outputs, *state),
        ]
        for time, tensors in enumerate(uses, start=-1):
            for tensor in (tensor for tensor in tensors if tensor.data is None):
                name = self.nesting.home(tensor.name).buffer
                buffer = buffers.setdefault(name, Buffer(name, 0, time, time, name in shared))
                buffer.nbytes, buffer.dies = max(buffer.nbytes, tensor.nbytes), max(time, 0)
        return buffers

    def buffer(self, tensor: Tensor) -> Buffer:
        return self.buffers[self.nesting.home(tensor.name).buffer]

    def operands(self, index: int) -> list[tuple[int, Tensor, Buffer]]:
        """The inputs of a layer that lie in the arena, each with its position and its buffer."""
        inputs = enumerate(self.layers[index].inputs)
        return [(position, tensor, self.buffer(tensor)) for position, tensor in inputs if tensor.data is None]

    def accumulates(self, index: int) -> bool:
        """Whether there is a layer at `index` that reduces its input's rows as they come."""
        return index < len(self.layers) and any(
            kernel.accumulates_rows for kernel in self.stepping_kernels[index]
        )

    def whole_bytes(self, index: int) -> int:
        """What is alive during a layer if every tensor is whole and none overlaps another."""
        outputs = set(map(self.buffer, self.layers[index].outputs))
        return self.bytes_before[index] + sum(output.size for output in outputs if output.born == index)
