"""Conversions that are the same in Relax and Relay, where TVM's converters lack them or differ from TFLM."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tvm_cmsis_ext import layers
from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers.remainder import floored_remainder
from tvm_cmsis_ext.importers.tflite import slices
from tvm_cmsis_ext.importers.tflite.model import CODE_TYPES
from tvm_cmsis_ext.importers.tflite.reading import Reading, reduction_of
from tvm_cmsis_ext.matching import RESIZE_MODES, code_bounds

Expr = Any  # of either IR


def cast(node: Reading) -> Expr:
    return node.cast(node.input(), node.output.dtype)


def floor_div(node: Reading) -> Expr:
    """TFLM divides floats in double precision: 1 // 0.1f is 9."""
    if constants := _constant_operands(node):
        with np.errstate(all="ignore"):
            return node.constant(np.floor(np.divide(*constants, dtype=np.float64)).astype(node.output.dtype))
    if node.output.dtype != "float32":
        return node.op.floor_divide(node.input(0), node.input(1))
    wide = (node.cast(node.input(position), "float64") for position in (0, 1))
    return node.cast(node.op.floor_divide(*wide), "float32")


def floor_mod(node: Reading) -> Expr:
    if constants := _constant_operands(node):
        with np.errstate(all="ignore"):
            return node.constant(np.mod(*constants))
    if node.output.dtype != "float32":
        return node.op.floor_mod(node.input(), node.input(1))
    return floored_remainder(node.op, node.input(), node.input(1), node.scalar(0))


def _constant_operands(node: Reading) -> list[np.ndarray]:
    """Both operands if both are constants: Relay cannot fold a division, and Relax rounds it otherwise."""
    arrays = [values for position in (0, 1) if (values := node.array_of(node.tensor(position))) is not None]
    return arrays if len(arrays) == 2 else []


def select(node: Reading) -> Expr:
    """A condition of one axis picks whole rows in SELECT, and broadcasts in SELECT_V2."""
    condition, rank = node.input(), len(node.shape(1))
    if node.operator.name == "SELECT" and len(node.shape()) == 1 < rank:
        condition = node.op.reshape(condition, (*node.shape(), *[1] * (rank - 1)))
    return node.op.where(condition, node.input(1), node.input(2))


def relu6(node: Reading) -> Expr:
    """TFLM clamps the codes in the input's quantization, whatever the output's is."""
    bounds = (
        code_bounds(0, 6, node.tensor(0).quantization, node.output.dtype) if node.is_quantized else (0, 6)
    )
    return node.op.clip(node.input(), *bounds)


def softmax(node: Reading) -> Expr:
    """TVM ignores beta."""
    beta = node.operator.options("SoftmaxOptions").Beta()
    return node.op.nn.softmax(
        node.real() if beta == 1 else node.op.multiply(node.real(), node.constant(np.array(beta, np.float32)))
    )


def reduced(node: Reading, values: Expr) -> Expr:
    """Applies the node's reduction to its input in some form. TVM refuses an axis that is listed twice."""
    name = node.operator.name.removeprefix("REDUCE_").lower()
    return getattr(node.op, {"all": "min", "any": "max"}.get(name, name))(values, *reduction_of(node))


def arg_extreme(node: Reading) -> Expr:
    """TVM's search starts from the type's finite limit, and gives -1 unless a value beats that."""
    op, source, dtype = node.op, node.input(), node.tensor(0).dtype
    is_max, (axis,) = node.operator.name == "ARG_MAX", node.integers(1)
    search = op.argmax if is_max else op.argmin
    if dtype == "bool":
        source = node.cast(source, "int8")
    found = node.cast(search(source, axis), node.output.dtype)
    if (
        is_max and dtype in (*CODE_TYPES, *node.float_layer_types) and node.array_of(node.tensor(0)) is None
    ):  # a layer takes it
        return found
    zero = node.constant(np.zeros((), node.output.dtype))
    if dtype != "float32":
        return op.maximum(found, zero)
    is_infinite = node.cast(op.equal(source, node.scalar(-np.inf if is_max else np.inf)), "int8")
    return op.where(op.less(found, zero), node.cast(op.argmin(is_infinite, axis), node.output.dtype), found)


def reshape(node: Reading) -> Expr:
    options = node.operator.options("ReshapeOptions")
    if node.has_input(1) and node.array_of(node.tensor(1)) is not None:
        lengths = node.integers(1)
    else:
        lengths = options.NewShapeAsNumpy().tolist() if options.NewShapeLength() else list(node.output.shape)
    return node.op.reshape(node.input(), node.outline().reshape([] if lengths == [0] else lengths).shape)


def shape(node: Reading) -> Expr:
    """TVM leaves it to run time."""
    return node.constant(np.array(node.shape(), node.output.dtype))


def squeeze(node: Reading) -> Expr:
    """TVM needs the axes listed."""
    axes = tuple(node.operator.chosen_options.get("squeezeDims", ()))
    return node.op.reshape(node.input(), node.outline().squeeze(axes or None).shape)


def gather(node: Reading) -> Expr:
    return picked(node, 0, 1, range(len(node.shape()))[node.operator.options("GatherOptions").Axis()])


def picked(node: Reading, source: int, indices: int, axis: int = 0) -> Expr:
    """`source` and `indices` are positions of inputs. No index may leave the tensor."""
    known, shape = node.array_of(node.tensor(indices)), node.shape(source)
    if known is not None and not np.all((known >= 0) & (known < shape[axis])):
        raise ModelError(f"its indices reach outside its input of shape {shape}")
    return node.op.take(node.input(source), node.input(indices), axis, mode="clip")


def broadcast(node: Reading) -> Expr:
    return node.op.broadcast_to(node.input(), node.integers(1))


def mirror_pad(node: Reading) -> Expr:
    mode = "symmetric" if node.operator.options("MirrorPadOptions").Mode() else "reflect"
    padded = node.input()
    for axis, (length, widths) in enumerate(zip(node.shape(), node.array(1).tolist(), strict=True)):
        if not 0 <= min(widths) <= max(widths) <= length:
            raise ModelError(f"it cannot mirror {widths} cells of an axis of {length}")
        if any(widths):
            padded = _taken(node, padded, np.pad(np.arange(length), widths, mode), axis)  # type: ignore[call-overload]
    return padded


def resize_nearest(node: Reading) -> Expr:
    """A layer takes most forms. For the rest, TVM's places round otherwise than TFLM's."""
    options, size = node.operator.options("ResizeNearestNeighborOptions"), node.integers(1)
    corners, centers = options.AlignCorners(), options.HalfPixelCenters()
    is_layer = (
        node.output.dtype in ("int8", "int16", *node.float_layer_types)
        and node.array_of(node.tensor(0)) is None
    )
    if is_layer and not (corners and centers):
        mode = _resize_mode("nearest_neighbor", options)
        return node.op.image.resize2d(node.input(), size, None, "NHWC", *mode)
    (batch, *_, channels), dtype = node.shape(rank=4), node.output.dtype
    places = layers.ResizeNearest(
        inputs=(layers.Tensor("", node.shape(), dtype),),
        output=layers.Tensor("", (batch, *size, channels), dtype),
        align_corners=corners,
        half_pixel_centers=centers,
    )
    return _taken(node, _taken(node, node.input(), places.sources(1), 1), places.sources(2), 2)


def resize_bilinear(node: Reading) -> Expr:
    options, size = node.operator.options("ResizeBilinearOptions"), node.integers(1)
    mode = _resize_mode("linear", options)
    if node.is_quantized:  # TFLM interpolates the codes as they are
        images = node.dequantized(node.input(), node.output.quantization)
        return node.quantized(node.op.image.resize2d(images, size, None, "NHWC", *mode))
    if not options.AlignCorners() or 1 not in size:
        return node.op.image.resize2d(node.input(), size, None, "NHWC", *mode)
    # TVM divides by one less than the length. The first of two aligned rows is the same row.
    resized = node.op.image.resize2d(node.input(), [max(length, 2) for length in size], None, "NHWC", *mode)
    for axis in (axis for axis, length in enumerate(size, 1) if length == 1):
        resized = _taken(node, resized, np.zeros(1), axis)
    return resized


def _resize_mode(method: str, options: Any) -> tuple[str, str, str]:
    for mode, flags in RESIZE_MODES.items():
        if (mode[0], *flags) == (method, options.AlignCorners(), options.HalfPixelCenters()):
            return mode
    raise ModelError("it cannot have both align_corners and half_pixel_centers")


def _taken(node: Reading, values: Expr, indices: np.ndarray, axis: int) -> Expr:
    """Under its default mode, TVM prints a warning about wild indices."""
    return node.op.take(values, node.constant(indices.astype(np.int32)), axis, mode="clip")


FORMULAS: dict[str, Callable[[Reading], Expr]] = {
    **slices.CONVERSIONS,
    "RELU6": relu6,
    "SOFTMAX": softmax,
    "SHAPE": shape,
    "SQUEEZE": squeeze,
    "GATHER": gather,
    "RESIZE_BILINEAR": resize_bilinear,
    "CAST": cast,
    "FLOOR_DIV": floor_div,
    "FLOOR_MOD": floor_mod,
    "SELECT": select,
    "SELECT_V2": select,
    "REDUCE_PROD": lambda node: reduced(node, node.input()),
    "ARG_MAX": arg_extreme,
    "ARG_MIN": arg_extreme,
    "RESHAPE": reshape,
    "BROADCAST_TO": broadcast,
    "MIRROR_PAD": mirror_pad,
    "RESIZE_NEAREST_NEIGHBOR": resize_nearest,
}
