"""Rewrites of float layers: above all, merging elementwise ones with each other and into the layer before."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tvm_cmsis_ext.layers import Dequantize, FloatConv2D, FloatElementwise, Graph, Layer, Tile
from tvm_cmsis_ext.layers.floats import ClampedLayer, FloatLayer, FloatWeightedLayer
from tvm_cmsis_ext.layers.formula import Bounds, Formula
from tvm_cmsis_ext.layers.unquantized import ToFloatLayer
from tvm_cmsis_ext.passes.rewriting import each_layer

_MOST_OPERATIONS = 12
_LEAST_NORMAL = 2.0**-126  # Helium flushes smaller floats to zero
_MOST_REPEATS = 4  # beyond it, each input channel makes a good convolution of its own


def fuse_floats(graph: Graph) -> Graph:
    layers: dict[str, Layer] = {}  # by output
    readers = Counter({name: len(each) for name, each in graph.consumers.items()})
    readers.update(graph.output_names)

    def absorbing(layer: Layer) -> Layer:
        for tensor in layer.inputs if isinstance(layer, FloatElementwise) else ():
            before = layers.get(tensor.name) if readers[tensor.name] == 1 else None
            if before and isinstance(layer, FloatElementwise) and (fused := _fused(before, layer)):
                readers.subtract({each.name for each in before.inputs} & {each.name for each in layer.inputs})
                del layers[tensor.name]
                return absorbing(fused)
        return layer

    for layer in graph.layers:
        layers[layer.output.name] = absorbing(_dequantized_in_float(layer, graph))
    return replace(graph, layers=tuple(layers.values()))


def _dequantized_in_float(layer: Layer, graph: Graph) -> Layer:
    """int16 has no table. Where float layers follow, the float unit is in use, and can convert it."""
    if not isinstance(layer, Dequantize) or layer.input.dtype != "int16" or layer.input.scale < _LEAST_NORMAL:
        return layer
    if not any(isinstance(reader, FloatLayer) for reader in graph.consumers.get(layer.output.name, ())):
        return layer
    codes, code = replace(layer.input, shape=layer.output.shape), Formula.operand(0)
    formula = (code - codes.zero_point if codes.zero_point else code) * codes.scale
    return FloatElementwise(
        inputs=(codes,), output=layer.output, label=layer.label, formula=formula, operators=("dequantize",)
    )


@each_layer
def repeat_depthwise_inputs(layer: Layer, graph: Graph) -> Iterator[Layer]:
    """Gives each filter of a small depth multiplier a channel of its own, as the depthwise tiles need."""
    if not isinstance(layer, FloatConv2D) or not layer.is_depthwise or layer.input.data is not None:
        return
    shape, multiplier = layer.input.shape, layer.output.channels // layer.input.channels
    if 1 < multiplier <= _MOST_REPEATS:
        repeated = layer.input.another("repeated", (*shape, multiplier))
        yield Tile(inputs=(replace(layer.input, shape=(*shape, 1)),), output=repeated, label=layer.label)
        yield replace(layer, inputs=(replace(repeated, shape=(*shape[:3], layer.output.channels)),))


def _fused(first: Layer, second: FloatElementwise) -> Layer | None:
    if first.output.size != second.output.size:
        return None
    if isinstance(first, FloatElementwise):
        return _composed(first, second)
    if not isinstance(first, ClampedLayer):
        return None
    renamed = replace(first, output=replace(first.output, name=second.output.name), label=second.label)
    return _with_epilogue(renamed, second, second.formula, first.output.name)


def _composed(first: FloatElementwise, second: FloatElementwise) -> Layer | None:
    if len(second.inputs) == 1:  # it can take any shape
        second = replace(
            second, inputs=(first.output,), output=replace(second.output, shape=first.output.shape)
        )
    between = [tensor for tensor in second.inputs if tensor.name == first.output.name]
    inputs = list(dict.fromkeys(tensor for tensor in first.inputs + second.inputs if tensor not in between))
    operators = first.operators + second.operators
    if between != [first.output] or len(inputs) > second.MOST_INPUTS or len(operators) > _MOST_OPERATIONS:
        return None
    values = {tensor: Formula.operand(index) for index, tensor in enumerate(inputs)}
    values[first.output] = first.formula.of_operands([values[tensor] for tensor in first.inputs])
    formula = second.formula.of_operands([values[tensor] for tensor in second.inputs])
    return replace(second, inputs=tuple(inputs), formula=formula, operators=operators)


def _with_epilogue(
    layer: ClampedLayer, after: FloatElementwise, node: Formula, name: str
) -> ClampedLayer | None:
    """`layer`, made to compute `node` of the formula `after` it, which reads its result as `name`."""
    if not node.arguments:
        return layer if not node.is_constant and after.inputs[node.value].name == name else None
    known = [_by_channel(layer, after, argument) for argument in node.arguments]
    unknown = [index for index, values in enumerate(known) if values is None]
    earlier = _with_epilogue(layer, after, node.arguments[unknown[0]], name) if len(unknown) == 1 else None
    if earlier and node.operation == "clamp":
        bounds = Bounds(*(bound.value for bound in node.arguments[1:]))
        return replace(earlier, activation=earlier.activation.then(bounds))
    if (
        not isinstance(earlier, FloatWeightedLayer | ToFloatLayer)
        or earlier.activation != Bounds()
        or len(known) != 2
    ):
        return None
    values = next(values for values in known if values is not None)
    with np.errstate(all="ignore"):
        match node.operation, unknown[0]:
            case "add", _:
                return _affine(earlier, np.ones(1), values)
            case "subtract", 0:
                return _affine(earlier, np.ones(1), -values)
            case "multiply", _:
                return _affine(earlier, values, np.zeros(1))
            case "divide", 0:
                return _affine(earlier, 1 / values.astype(np.float64), np.zeros(1))
    return None


def _by_channel(layer: Layer, after: FloatElementwise, node: Formula) -> np.ndarray | None:
    """The values of a constant that differs only from one of the layer's channels to the next."""
    if node.is_constant:
        return np.array([node.value])
    tensor = None if node.arguments else after.inputs[node.value]
    if tensor is None or tensor.data is None or tensor.size != layer.output.channels:
        return None
    shape = (1,) * (len(after.output.shape) - len(tensor.shape)) + tensor.shape
    axis = int(np.argmax(shape))
    return (
        tensor.data.ravel()
        if shape[axis:] == after.output.shape[axis:] and shape[axis] == tensor.size
        else None
    )


def _affine(
    layer: FloatWeightedLayer | ToFloatLayer, gains: np.ndarray, offsets: np.ndarray
) -> ClampedLayer | None:
    """The layer times `gains` plus `offsets`; None if its weights would lose precision, as halves do."""
    if isinstance(layer, ToFloatLayer):
        fused = replace(layer, gains=layer.gains * gains, bias=layer.bias * gains + offsets)
        return fused if np.isfinite([fused.gains, fused.bias]).all() else None
    exact = (layer.weights.T * gains.astype(np.float64)).T
    weights, bias = exact.astype(layer.weights.dtype), (layer.bias * gains + offsets).astype(np.float32)
    is_faithful = np.isfinite(weights).all() and np.allclose(weights, exact, 2**-23, 2**-126)
    return replace(layer, weights=np.ascontiguousarray(weights), bias=bias) if is_faithful else None
