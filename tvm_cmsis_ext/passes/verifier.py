"""What must hold of a graph after every pass. A compile stops at a fault, so that it gives no wrong code."""

from collections.abc import Iterable, Iterator

from tvm_cmsis_ext.layers import Graph, Tensor
from tvm_cmsis_ext.passes.rewriting import Pass


def verified(rewrite: Pass, before: Graph) -> Graph:
    """The result of a pass, if it is sound and has the same inputs and outputs."""
    after = rewrite(before)
    faults = list(_faults_of(after))
    if _interface(after) != _interface(before):
        faults.append("the inputs or outputs changed")
    if faults:
        raise AssertionError(f"after {rewrite.__name__}: {'; '.join(faults)}")
    return after


def _interface(graph: Graph) -> list[list[object]]:
    return [[(tensor.shape, tensor.dtype) for tensor in ports] for ports in (graph.inputs, graph.outputs)]


def _faults_of(graph: Graph) -> Iterator[str]:
    written: dict[str, int] = {}

    def write(tensors: Iterable[Tensor]) -> Iterator[str]:
        for tensor in tensors:
            if tensor.name in written:
                yield f"{tensor.name} is written twice"
            written[tensor.name] = tensor.nbytes

    def read(tensors: Iterable[Tensor]) -> Iterator[str]:
        for tensor in tensors:
            if tensor.data is None and written.get(tensor.name) != tensor.nbytes:
                yield f"{tensor.name} is read as {tensor.nbytes} bytes, but has {written.get(tensor.name)}"

    yield from write(graph.sources)
    for layer in graph.layers:
        yield from read(layer.inputs)
        yield from write(layer.outputs)
    yield from read([*graph.outputs, *(state.next for state in graph.states)])
    for state in graph.states:
        if not state.tensor.nbytes == state.next.nbytes == state.initial.nbytes:
            yield f"the values of {state.tensor.name} differ in size"
