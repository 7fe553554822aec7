"""Gathers the steps of a float audio front end into one `Spectrogram`, however the model spells them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TypeGuard

import numpy as np

from tvm_cmsis_ext.layers import (
    Concatenate,
    FloatConv2D,
    FloatElementwise,
    FloatFullyConnected,
    FloatMatMul,
    FloatReduce,
    Gather,
    Graph,
    Layer,
    Pad,
    Slice,
    Tensor,
    Transpose,
)
from tvm_cmsis_ext.layers.floats import FloatWeightedLayer
from tvm_cmsis_ext.layers.formula import Bounds, Formula
from tvm_cmsis_ext.layers.rounding import Rounding
from tvm_cmsis_ext.layers.signal.spectra import SparseDense, Spectrogram, is_mostly_zeros, windowed_dft
from tvm_cmsis_ext.passes.unused import remove_unused_layers
from tvm_cmsis_ext.passes.views import merge_transposes, remove_reshapes

_ALGEBRAIC = {"operand", "constant", "add", "subtract", "multiply", "divide", "negative", "abs", "sqrt"}


def fuse_spectra(graph: Graph) -> Graph:
    """Runs before `fuse_floats`, while each elementwise layer is one operator and no layer has a bias."""
    for rewrite in (_dft_as_transform, _as_sparse, _with_framing, _with_power, _with_bands, _known_positive):
        parts = [rewrite(layer, graph) for layer in graph.layers]
        if any(parts):
            # Of two layers that write a tensor the first stays: a rewrite puts its result ahead of the old.
            first: dict[str, Layer] = {}
            for layer, new in zip(graph.layers, parts, strict=True):
                for each in new or [layer]:
                    first.setdefault(each.output.name, each)
            graph = merge_transposes(remove_unused_layers(replace(graph, layers=tuple(first.values()))))
            graph = remove_reshapes(graph)
    return graph


def _is_plain(layer: Layer) -> TypeGuard[FloatWeightedLayer]:
    return isinstance(layer, FloatWeightedLayer) and not layer.bias.any() and layer.activation == Bounds()


def _dft_as_transform(layer: Layer, graph: Graph) -> list[Layer] | None:
    """Filters that are a windowed DFT become a transform and a choice of its parts. Sines and cosines may
    be layers of their own."""
    if not (geometry := _sliding(layer)):
        return None
    peers = [each for each in graph.consumers[layer.input.name] if _sliding(each) == geometry]
    filters = [each.filters for each in peers if isinstance(each, FloatWeightedLayer)]
    if layer is not peers[0] or not (dft := windowed_dft(np.concatenate(filters))):
        return None
    signals, frames, _, hop, padding = geometry
    source, layers = replace(layer.input, shape=(signals, layer.input.size // signals, 1)), list[Layer]()
    if any(padding):
        padded = source.another("padded", (signals, source.shape[1] + sum(padding), 1))
        layers.append(Pad(inputs=(source,), output=padded, widths=((0, 0), padding, (0, 0)), value=0))
        source = padded
    bins = layer.output.another("bins", (signals, frames, dft.length + 2))
    length, window, rounding = dft.length, dft.window, Rounding.ONNX
    layers.append(
        Spectrogram(inputs=(source,), output=bins, length=length, hop=hop, window=window, rounding=rounding)
    )
    ends = np.cumsum(list(map(len, filters)))
    for peer, parts, signs in zip(peers, np.split(dft.parts, ends), np.split(dft.signs, ends), strict=False):
        layers += _chosen(bins, parts, signs, peer)
    return layers


def _chosen(bins: Tensor, parts: np.ndarray, signs: np.ndarray, filters: Layer) -> list[Layer]:
    """The layers that make the output of `filters` from those `parts` of the bins."""
    output = replace(filters.output, shape=(*bins.shape[:2], len(parts)))
    chosen, product = output.another("parts"), Formula.operand(0) * Formula.operand(1)
    indices = replace(output.another("indices", parts.shape, parts.astype(np.int32)), dtype="int32")
    factors = output.another("signs", signs.shape, signs.astype(np.float32))
    return [
        Gather(inputs=(bins, indices), output=chosen, axis=2),
        FloatElementwise(
            inputs=(chosen, factors),
            output=output,
            label=filters.label,
            formula=product,
            operators=("multiply",),
        ),
    ]


def _sliding(layer: Layer) -> tuple[int, int, int, int, tuple[int, int]] | None:
    """The signals, frames, taps, hop and padding of filters that slide along one channel."""
    if not _is_plain(layer):
        return None
    if isinstance(layer, FloatFullyConnected):
        return layer.input.size // layer.depth, 1, layer.depth, layer.depth, (0, 0)
    if not isinstance(layer, FloatConv2D) or layer.input.channels > 1 or layer.window.dilation != (1, 1):
        return None
    window, along = layer.window, int(layer.input.shape[1] == 1)
    across = layer.input.shape[2 - along], layer.output.shape[2 - along], window.kernel[1 - along]
    if across != (1, 1, 1) or window.padding[1 - along]:
        return None
    padding = window.padding[along], window.padding[along + 2]
    return (
        layer.input.shape[0],
        layer.output.shape[1 + along],
        window.kernel[along],
        window.stride[along],
        padding,
    )


def _as_sparse(layer: Layer, graph: Graph) -> list[Layer] | None:
    """A dense layer, a pointwise convolution or a constant's product, whose matrix is mostly zeros."""
    if isinstance(layer, FloatMatMul) and layer.input.data is not None and layer.inputs[1].data is None:
        matrix, operand = layer.input.data.reshape(-1, layer.depth), layer.inputs[1]
        if len(matrix) != layer.output.shape[-2] or not is_mostly_zeros(matrix):
            return None
        turn = _turned(operand, operand.another("turned", _turned_shape(operand.shape)))
        sums = layer.output.another("turned", _turned_shape(layer.output.shape))
        product = SparseDense(inputs=(turn.output,), output=sums, weights=matrix)
        return [turn, product, _turned(sums, layer.output, layer.label)]
    is_pointwise = (
        isinstance(layer, FloatConv2D) and layer.window == type(layer.window)() and layer.groups == 1
    )
    is_dense = is_pointwise or isinstance(layer, FloatFullyConnected)
    if not (is_dense and _is_plain(layer) and is_mostly_zeros(matrix := layer.filters)):
        return None
    source = replace(layer.input, shape=(*layer.output.shape[:-1], matrix.shape[1]))
    return [
        SparseDense(
            inputs=(source,), output=layer.output, label=layer.label, weights=matrix.astype(np.float32)
        )
    ]


def _turned_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return *shape[:-2], shape[-1], shape[-2]


def _turned(source: Tensor, output: Tensor, label: str = "") -> Transpose:
    axes = _turned_shape(tuple(range(len(source.shape))))
    return Transpose(inputs=(source,), output=output, axes=axes, label=label)


def _with_framing(layer: Layer, graph: Graph) -> list[Layer] | None:
    """A transform of whole vectors takes in their padding, their window and their cutting from a signal."""
    if not isinstance(layer, Spectrogram) or layer.input.shape[1] > layer.samples:
        return None
    fused, vectors = layer, layer.input.shape[0]
    while graph.sole_consumer(fused.input) and (before := graph.producers.get(fused.input.name)):
        if isinstance(before, Pad) and before.output.channels == fused.samples and not before.value:
            if np.any(np.ravel(before.widths)[:-1]):
                break
            source, window = before.input, fused.window[: before.input.channels]
        elif found := _window_of(before, fused.samples):
            source, window = found[0], fused.window * found[1]
        else:
            break
        source = replace(source, shape=(vectors, len(window), 1))
        fused = replace(fused, inputs=(source,), window=window, hop=len(window))
    return [_on_signal(fused, graph) or fused]


def _window_of(layer: Layer, samples: int) -> tuple[Tensor, np.ndarray] | None:
    """The operand and the constant of a product that weighs each vector of `samples` alike."""
    if not isinstance(layer, FloatElementwise) or layer.operators != ("multiply",):
        return None
    varying = [each for each in layer.inputs if each.data is None]
    if len(varying) != 1 or varying[0].size != layer.output.size or len(set(layer.formula.arguments)) == 1:
        return None
    ones = (np.ones(each.shape) if each.data is None else each.data for each in layer.inputs)
    factors = layer.evaluate(*ones).reshape(-1, samples)
    return (varying[0], factors[0]) if (factors == factors[0]).all() else None


def _on_signal(layer: Spectrogram, graph: Graph) -> Spectrogram | None:
    """The transform on what its vectors are cut from, if they are frames of that at even hops."""
    for source, places in list(_origins(layer.input, graph).values())[:0:-1]:
        starts = places.reshape(-1, layer.samples)[:, 0]
        hop = int(starts[1]) if len(starts) > 1 else 0
        frames = int(np.argmax(np.append(starts != hop * np.arange(len(starts)), True)))
        if hop < 1 or not frames or source.size % (signals := len(starts) // frames):
            continue
        samples = source.size // signals
        expected = np.add.outer(samples * np.arange(signals), hop * np.arange(frames))
        if np.array_equal(places.ravel(), np.add.outer(expected, np.arange(layer.samples)).ravel()):
            signal = replace(source, shape=(signals, samples, 1))
            output = replace(layer.output, shape=(signals, frames, layer.output.channels))
            return replace(layer, inputs=(signal,), output=output, hop=hop)
    return None


def _origins(tensor: Tensor, graph: Graph) -> dict[str, tuple[Tensor, np.ndarray]]:
    """The tensors that `tensor` is only moved from, the nearest first, and where its values lie in each."""
    found = {tensor.name: (tensor, np.arange(tensor.size))}
    if (mover := graph.producers.get(tensor.name)) and _only_moves(mover):
        parts = {each: _origins(each, graph) for each in mover.inputs if each.data is None}
        for name, (source, _) in next(iter(parts.values()), {}).items():
            if all(name in part for part in parts.values()):
                places = (
                    parts[x][name][1].reshape(x.shape) if x.data is None else x.data for x in mover.inputs
                )
                found[name] = source, mover.evaluate(*places)
    return found


def _only_moves(layer: Layer) -> bool:
    if isinstance(layer, Gather):
        return layer.inputs[1].data is not None
    return isinstance(layer, Slice | Transpose | Concatenate) and all(x.data is None for x in layer.inputs)


def _with_power(layer: Layer, graph: Graph) -> list[Layer] | None:
    """A transform takes in whatever makes the powers of its bins, if nothing else needs the bins.

    Those layers are algebraic, so a random signal tells: another function would not agree on all its values.
    """
    if not isinstance(layer, Spectrogram) or layer.is_power:
        return None
    flat = replace(layer, window=np.ones(layer.samples))
    noise = np.random.default_rng(0).normal(size=layer.input.shape)
    powers = replace(flat, is_power=True).evaluate(noise)
    for last, values, between in reversed(list(_probed(layer.output, flat.evaluate(noise), graph))):
        readers = {reader for tensor in between for reader in graph.consumers[tensor]}
        is_private = all(each is last or each.output.name in between for each in readers)
        if values.size != powers.size or not is_private or not graph.output_names.isdisjoint(between):
            continue
        gain = float(values.sum(dtype=float) / powers.sum())
        fused = replace(layer, is_power=True, window=layer.window * np.float32(abs(gain) ** 0.5))
        output = replace(last.output, shape=powers.shape)
        if gain > 0 and np.allclose(values.ravel(), gain * powers.ravel(), 1e-5, 0):
            return [layer, replace(fused, output=output, label=last.label)]
        if gain > 0 and np.allclose(values.ravel(), gain * powers.swapaxes(1, 2).ravel(), 1e-5, 0):
            fused = replace(fused, output=output.another("powers", powers.shape), label="")
            return [
                layer,
                fused,
                _turned(fused.output, replace(output, shape=_turned_shape(powers.shape)), last.label),
            ]
    return None


def _probed(bins: Tensor, given: np.ndarray, graph: Graph) -> Iterator[tuple[Layer, np.ndarray, set[str]]]:
    """Each algebraic layer that `bins` alone feed, its values, and the tensors that lead to it from them."""
    values, sources = {bins.name: given.astype(np.float32)}, {bins.name: set[str]()}
    for layer in graph.layers:
        names = [each.name for each in layer.inputs if each.data is None]
        if names and all(name in values for name in names) and _is_algebraic(layer):
            operands = ((values[x.name] if x.data is None else x.data).reshape(x.shape) for x in layer.inputs)
            with np.errstate(all="ignore"):
                values[layer.output.name] = layer.evaluate(*operands)
            sources[layer.output.name] = set(names).union(*map(sources.__getitem__, names))
            yield layer, values[layer.output.name], sources[layer.output.name]


def _is_algebraic(layer: Layer) -> bool:
    """Whether it only moves, sums, multiplies or takes roots. A small constant term would go unseen."""
    if isinstance(layer, FloatElementwise):
        nodes = layer.formula.nodes()
        has_constants = any(each.data is not None for each in layer.inputs) or any(
            x.is_constant for x in nodes
        )
        banned = {"add", "subtract"} if has_constants else set()
        return {node.operation for node in nodes} <= _ALGEBRAIC - banned
    if isinstance(layer, FloatReduce):
        return layer.operation == "sum" and layer.activation == Bounds()
    return _only_moves(layer)


def _with_bands(layer: Layer, graph: Graph) -> list[Layer] | None:
    if not isinstance(layer, Spectrogram) or not layer.is_power or layer.bands is not None:
        return None
    bank = graph.sole_consumer(layer.output)
    if not isinstance(bank, SparseDense) or bank.input.channels != layer.output.channels:
        return None
    output = replace(bank.output, shape=(*layer.output.shape[:2], bank.output.channels))
    return [replace(layer, bands=bank.weights, output=output, label=bank.label)]


def _known_positive(layer: Layer, graph: Graph) -> list[Layer] | None:
    """In `log(energy + epsilon)`, spells out that no energy is negative, so the logarithm needs no cases."""
    reader = graph.sole_consumer(layer.output)
    if not isinstance(layer, FloatElementwise) or (_operator_of(layer), _operator_of(reader)) != (
        "add",
        "log",
    ):
        return None
    varying = [each for each in layer.inputs if each.data is None]
    if len(varying) != 1 or varying[0].size != layer.output.size or not _is_energy(varying[0], graph):
        return None
    terms = layer.evaluate(
        *(np.zeros(each.shape) if each.data is None else each.data for each in layer.inputs)
    )
    if np.ptp(terms) or not terms.min() > 0:
        return None
    source, formula = replace(varying[0], shape=layer.output.shape), abs(Formula.operand(0)) + terms.item(0)
    return [replace(layer, inputs=(source,), formula=formula)]


def _is_energy(tensor: Tensor, graph: Graph) -> bool:
    """Whether it holds powers or magnitudes, or sums of them with no negative weight."""
    match layer := graph.producers.get(tensor.name):
        case Spectrogram():
            return layer.is_power and (layer.bands is None or layer.bands.min() >= 0)
        case SparseDense() | Transpose():
            return (isinstance(layer, Transpose) or layer.weights.min() >= 0) and _is_energy(
                layer.input, graph
            )
    return _operator_of(layer) == "sqrt"


def _operator_of(layer: Layer | None) -> str:
    return " ".join(layer.operators) if isinstance(layer, FloatElementwise) else ""
