"""What must hold of a graph before and after every pass."""


def verified(rewrite):
    def checked(before):
        after = rewrite(before)
        faults = list(faults_of(after))
        if interface(after) != interface(before):
            faults.append("the inputs or outputs changed")
        assert not faults, f"after {rewrite.__name__}: {'; '.join(faults)}"
        return after

    return checked


def interface(graph):
    return [[(tensor.shape, tensor.dtype) for tensor in ports] for ports in (graph.inputs, graph.outputs)]


def faults_of(graph):
    written = {tensor.name: tensor.nbytes for tensor in graph.sources}

    def unwritten(tensors):
        for tensor in tensors:
            if tensor.data is None and written.get(tensor.name) != tensor.nbytes:
                yield f"{tensor.name} is read as {tensor.nbytes} bytes, but has {written.get(tensor.name)}"

    for layer in graph.layers:
        yield from unwritten(layer.inputs)
        for output in layer.outputs:
            if output.name in written:
                yield f"{output.name} is written twice"
            written[output.name] = output.nbytes
    yield from unwritten([*graph.outputs, *(state.next for state in graph.states)])
    for state in graph.states:
        if not state.tensor.nbytes == state.next.nbytes == state.initial.nbytes:
            yield f"the values of {state.tensor.name} differ in size"
