"""Turns the channels-first layers of a module from TVM's own importers into NHWC ones, changing no value."""

import math
from functools import partial

import tvm
from tvm.relax import Call, Expr, op

from tvm_cmsis_ext.layers import Interval, Quantization
from tvm_cmsis_ext.layers.rounding import Rounding
from tvm_cmsis_ext.relax import qdq
from tvm_cmsis_ext.relax.expressions import bindings_of, dtype_of, is_constant, operator_of, shape_of
from tvm_cmsis_ext.relax.normal_form import transposes
from tvm_cmsis_ext.relax.normal_form.exact import Exact
from tvm_cmsis_ext.relax.normal_form.images import resize_images
from tvm_cmsis_ext.relax.normal_form.tables import FUNCTIONS, recoded
from tvm_cmsis_ext.relax.operands import Constant, quantization_of
from tvm_cmsis_ext.relax.rewriting import (
    axes_of,
    behind,
    channels_last,
    emit,
    integers,
    operands,
    reapply,
    reshape,
    rewrite,
)

_CONVOLUTIONS = {"nn.conv2d": op.nn.conv2d, "nn.conv2d_transpose": op.nn.conv2d_transpose}
_POOLS = {"nn.max_pool2d": op.nn.max_pool2d, "nn.avg_pool2d": op.nn.avg_pool2d}
_SOFTMAXES = {"nn.softmax": op.nn.softmax, "nn.log_softmax": op.nn.log_softmax}


def with_channels_last(mod: tvm.IRModule) -> tvm.IRModule:
    """Puts transposes around each such layer, and sinks them until they cancel. Other modules stay."""
    if not any(map(_is_channels_first, bindings_of(mod["main"]).values())):
        return mod
    on_codes = Exact(Rounding.RELAX).rewritten  # leaves no quantizer between a flatten and its dense layer
    return rewrite(
        mod, _signed, on_codes, turned, transposes.sunk, transposes.as_reshape, _before_its_reshape
    )


def _is_channels_first(call: Expr) -> bool:
    attrs = call.attrs if operator_of(call) else None
    layout = getattr(attrs, "data_layout", None) or getattr(attrs, "layout", None)
    return layout in ("NCHW", "NCW") and getattr(attrs, "out_layout", layout) == layout


def _signed(call: Call) -> Expr | None:
    """A conversion from or to uint8, which ONNX and PyTorch favour, by way of int8."""
    name = operator_of(call)
    if name not in ("quantize", "dequantize") or not (unsigned := quantization_of(call)):
        return None
    if dtype_of(call if name == "quantize" else call.args[0]) != "uint8" or dtype_of(call) == "float16":
        return None
    signed = Quantization(unsigned.scale, unsigned.zero_point + Interval.of_type("int8").low)
    if name == "quantize":
        return recoded(emit(qdq.quantize(call.args[0], signed)), "uint8")
    return qdq.dequantize(recoded(call.args[0], "int8"), signed)


def turned(call: Call) -> Expr | None:
    """A channels-first layer as an NHWC one between transposes."""
    name, attrs = operator_of(call).replace("1d", "2d"), call.attrs
    if name in _SOFTMAXES:
        return channels_last(call.args[0], _SOFTMAXES[name], *axes_of(call))
    if not _is_channels_first(call):
        return None
    if name == "nn.adaptive_avg_pool2d" and max(shape_of(call)[2:]) == 1:
        return op.mean(call.args[0], list(range(2, len(shape_of(call)))), keepdims=True)
    if (
        name == "image.resize2d"
        and attrs.method != "cubic"
        and "crop" not in attrs.coordinate_transformation_mode
    ):
        return channels_last(call.args[0], partial(resize_images, call))
    if name not in _CONVOLUTIONS and name not in _POOLS:
        return None
    is_sequence = len(shape_of(call)) == 3  # which becomes an image of one row

    def pair(values: object, filler: int = 1) -> list[int]:
        return [each for value in integers(values) for each in (filler, value)[not is_sequence :]]

    def image(tensor: Expr) -> Expr:
        shape = shape_of(tensor)
        return reshape(tensor, (*shape[:2], 1, shape[2])) if is_sequence else tensor

    window = {
        "strides": pair(attrs.strides),
        "dilation": pair(attrs.dilation),
        "padding": pair(attrs.padding, 0),
    }
    if name in _POOLS:
        options = {"ceil_mode": bool(attrs.ceil_mode), "count_include_pad": bool(attrs.count_include_pad)}
        layer = partial(_POOLS[name], pool_size=pair(attrs.pool_size), layout="NHWC", **window, **options)
    elif is_sequence and attrs.kernel_layout[-1] != "W":
        return None
    else:
        window |= {"output_padding": pair(attrs.output_padding, 0)} if "transpose" in name else {}
        kernel_layout = attrs.kernel_layout.replace("W", "HW") if is_sequence else attrs.kernel_layout
        layer = partial(
            _CONVOLUTIONS[name], weight=image(call.args[1]), groups=int(attrs.groups), data_layout="NHWC",
            kernel_layout=kernel_layout, out_dtype=attrs.out_dtype, **window,
        )  # fmt: skip
    return reshape(channels_last(image(call.args[0]), layer), shape_of(call))


def _before_its_reshape(call: Call) -> Expr | None:
    """Moves a bias, an activation or a quantize up to the image that a sequence was computed as."""
    if operator_of(call) not in FUNCTIONS and not (operator_of(call) == "quantize" and quantization_of(call)):
        return None
    source, *others = operands(call)
    image, shape = behind(source, "reshape"), shape_of(call)
    if image is None or "float" not in dtype_of(image) or shape_of(source) != shape:
        return None
    if not all(map(Constant.of, others)) or not all(
        _is_by_channel(each, shape, shape_of(image)) for each in others
    ):
        return None
    constants = [
        each if is_constant(each) and not shape_of(each) else reshape(each, (math.prod(shape_of(each)),))
        for each in others
    ]
    return reshape(reapply(call, [image, *constants]), shape)


def _is_by_channel(constant: Expr, shape: tuple[int, ...], image: tuple[int, ...]) -> bool:
    """Whether a constant that broadcasts to `shape` varies only along the channels of the image behind it."""
    size = math.prod(own := shape_of(constant))
    axis = own.index(size) - len(own) if size in own else None
    return size == 1 or (axis is not None and image[-1:] == (size,) and size == math.prod(shape[axis:]))
