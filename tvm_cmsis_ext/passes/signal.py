"""Removes what an audio front end does only to work around TFLM.

Its `Energy` leaves the unused bins undefined, and it cannot slice unsigned numbers. So a model casts the
energies, cuts out those in use, puts zeros around them and casts them back.
"""

from collections.abc import Iterator
from dataclasses import replace

from tvm_cmsis_ext.layers import Concatenate, Fallback, Graph, Layer, Reshape, Slice
from tvm_cmsis_ext.layers.signal import Energy
from tvm_cmsis_ext.passes.rewriting import each_layer


@each_layer
def view_sign_casts(layer: Layer, graph: Graph) -> Iterator[Layer]:
    """A cast between int32 and uint32 changes no bit."""
    is_cast = isinstance(layer, Fallback) and layer.operators == ("astype",)
    if (
        is_cast
        and layer.input.data is None
        and {layer.input.dtype, layer.output.dtype} == {"int32", "uint32"}
    ):
        yield Reshape(inputs=(replace(layer.output, name=layer.input.name),), output=layer.output)


@each_layer
def remove_energy_masks(join: Layer, graph: Graph) -> Iterator[Layer]:
    """Drops the zeros that are put around a cut of energies: our `Energy` writes them itself."""
    if not isinstance(join, Concatenate) or len(join.output.shape) != 1:
        return
    parts = [part for part in join.inputs if part.data is None or part.data.any()]
    cut = graph.producers.get(parts[0].name) if len(parts) == 1 else None
    if not isinstance(cut, Slice) or not isinstance(energy := graph.producers.get(cut.input.name), Energy):
        return
    first = sum(part.size for part in join.inputs[: join.inputs.index(parts[0])])
    kept = range(first, first + parts[0].size)
    is_in_place = cut.input.shape == join.output.shape and list(cut.ranges[0]) == list(kept)
    if is_in_place and kept.start <= energy.start and energy.end <= kept.stop:
        yield Reshape(inputs=(cut.input,), output=join.output)
