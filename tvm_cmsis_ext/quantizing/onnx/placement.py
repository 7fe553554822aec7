"""Which tensors of an ONNX model get a quantizer.

The compiler makes one layer of all that lies between two quantizers, and a table of any function of one
tensor. So only the operands and results of real layers are rounded: each other quantizer would add noise,
and often a layer.
"""

from dataclasses import replace
from itertools import permutations

from tvm_cmsis_ext.quantizing.curves import curves_of, with_open_curves
from tvm_cmsis_ext.quantizing.network import MOVES, Network, Operator, Role

_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_CLAMPS = ("Relu", "Clip")
_CLAMPED = (*_PRODUCTS, "Add", "Sub", "Mul", "BatchNormalization")
_AFFINE = (Role.SUM, Role.PRODUCT)
_NORMALIZATIONS = ("InstanceNormalization", "GroupNormalization", "LayerNormalization", "RMSNormalization")
_STATISTICS = ("Reciprocal", "Sqrt", "Add", "ReduceMean", "Pow", "Mul")


def with_quantizers(network: Network) -> Network:
    inner, constants = set(), set()
    for operator in network.operators:
        inner |= {
            *_taken_in(operator, network),
            *_inside_normalization(operator, network),
            *_before_loop(operator, network),
        }
    for operator in network.operators:
        if inner.isdisjoint(operator.inputs) and network.activations(operator.outputs):
            constants |= {name for name in _data_of(operator, network) if network.is_float(name)}
    network = replace(network, rounded=frozenset({*network.activations(network.tensors), *constants} - inner))
    return with_open_curves(network, list(curves_of(network)), takes_sums=False)


def _data_of(operator: Operator, network: Network) -> tuple[str, ...]:
    """The operands that a layer reads as codes. A value for each channel stays exact, as its weights."""
    if operator.role in MOVES:
        return operator.inputs[:1]
    if operator.role in _AFFINE:
        return () if _is_by_channel(operator, network) else operator.inputs
    if operator.kind in _PRODUCTS and not operator.filter:
        return operator.inputs[:2]
    return operator.inputs if operator.role is Role.JOIN or operator.kind.startswith("Scatter") else ()


def _taken_in(operator: Operator, network: Network) -> list[str]:
    """If the layer before it takes the operator in: the tensors between the two."""
    if len(between := network.activations(operator.inputs)) != 1:
        return []
    while network.sole_reader(between[-1]) and (writer := network.writers.get(between[-1])):
        if operator.kind in _CLAMPS and (writer.role is Role.VIEW or writer.kind == "Transpose"):
            between += network.activations(writer.inputs[:1]) or [""]
        elif operator.kind in _CLAMPS:
            return between if writer.kind in _CLAMPED else []
        else:
            return between if _continues(operator, writer, network) else []
    return []


def _before_loop(operator: Operator, network: Network) -> list[str]:
    """A loop's body says how what it reads is rounded, so a layer writes that directly."""
    found = []
    for name in operator.inputs if operator.loop else ():
        between = [name]
        while network.sole_reader(between[-1]) and (writer := network.writers.get(between[-1])):
            if writer.role is not Role.VIEW:
                found += between if writer.filter else []
                break
            between.append(writer.inputs[0])
    return found


def _continues(operator: Operator, writer: Operator, network: Network) -> bool:
    """Whether an operator is a factor or term for each channel, of a product or of another such."""
    first = writer
    while first.kind not in _CLAMPS and (earlier := _taken_in(first, network)):
        first = network.writers[earlier[-1]]
    if operator.kind == "BatchNormalization":
        return first.filter is not None and first.kind != "MatMul"
    if operator.role not in _AFFINE:
        return False
    if first.filter:
        return _is_by_channel(operator, network, first.axis)
    if first.kind in _PRODUCTS:  # no bias or weights can take it, but the output's scale can
        factors = [values for name in operator.inputs if (values := network.constant(name)) is not None]
        return operator.role is Role.PRODUCT and factors[0].size == 1 and factors[0].item() > 0
    return first.role in _AFFINE and _is_by_channel(first, network) and _is_by_channel(operator, network)


def _is_by_channel(operator: Operator, network: Network, axis: int = 1) -> bool:
    """Whether an operator has a constant operand, which varies along that axis of the result alone."""
    rank = len(network.tensors[operator.outputs[0]].shape)
    return any(
        values.size == 1
        or values.size == ((1,) * (rank - values.ndim) + values.shape + (1,) * (axis > 0))[axis]
        for values in map(network.constant, operator.inputs)
        if values is not None
    )


def _inside_normalization(operator: Operator, network: Network) -> list[str]:
    """For an operator that normalizes: its statistics, and all before its last gain or offset."""
    inner = [] if operator.kind in _NORMALIZATIONS else _statistics(operator, network)
    if not inner and operator.kind not in _NORMALIZATIONS:
        return []
    name, passed, axis = operator.outputs[0], [], 1 if operator.kind in _NORMALIZATIONS[:2] else -1
    while (reader := network.sole_reader(name)) and reader.kind in ("Reshape", "Add", "Mul"):
        passed.append(name)
        if reader.kind != "Reshape":
            if not _is_by_channel(reader, network, axis):
                break
            inner += passed
        name = reader.outputs[0]
    return inner


def _statistics(operator: Operator, network: Network) -> list[str]:
    """The tensors between x and an operator that divides x, or x less its mean, by its root mean square."""
    if operator.kind not in ("Mul", "Div"):
        return []
    for deviations, name in permutations(network.activations(operator.inputs), 2):
        chain = []
        while name != deviations and (writer := network.writers.get(name)) and writer.kind in _STATISTICS:
            if len(sources := set(network.activations(writer.inputs))) != 1:
                break
            chain.append(writer)
            name = sources.pop()
        if name != deviations or not {"Sqrt", "ReduceMean"} <= {each.kind for each in chain}:
            continue
        centring = network.writers.get(deviations)
        mean = centring and centring.kind == "Sub" and network.writers.get(centring.inputs[1])
        if centring and mean and mean.kind == "ReduceMean" and mean.inputs[0] == centring.inputs[0]:
            chain += [centring, mean]
        return [each.outputs[0] for each in chain]
    return []
