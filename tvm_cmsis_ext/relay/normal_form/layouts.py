"""Turns quantized NCHW layers into NHWC ones, changing no value.

TVM's ConvertLayout stops at each bias_add, quantize and dequantize, which breaks the chains.
"""

from typing import Any

import tvm
from tvm import relay

from tvm_cmsis_ext.relay.chains import BINARY_OPERATORS
from tvm_cmsis_ext.relay.expressions import describe, operands_of, operator_of, sorted_nodes
from tvm_cmsis_ext.relay.normal_form.rewriting import with_operands

_TO_LAST, _TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
_WIDENING = ("cast", "qnn.dequantize")  # done in either layout, so that only codes are transposed
_CONVOLUTIONS = ("qnn.conv2d", "qnn.conv2d_transpose")
_WINDOWS = (*_CONVOLUTIONS, "nn.max_pool2d", "nn.avg_pool2d", "image.resize2d")
_GLOBAL_POOLS = {
    f"nn.{kind}_{name}": f"nn.{name}"
    for kind in ("global", "adaptive")
    for name in ("avg_pool2d", "max_pool2d")
}
_BROADCASTING = (*BINARY_OPERATORS, "add", "subtract", "multiply")
_REDUCTIONS = ("mean", "max", "sum")
_ALONG_AN_AXIS = (
    "nn.bias_add",
    "nn.prelu",
    "nn.softmax",
    "concatenate",
    "qnn.concatenate",
    "qnn.requantize",
    "qnn.quantize",
    "qnn.dequantize",
)
_ELEMENTWISE = ("cast", "clip", "nn.relu", "nn.leaky_relu", "sigmoid", "tanh", "qnn.hardswish")


def is_channels_first(node: relay.Expr) -> bool:
    attrs = node.attrs if operator_of(node) else None
    layout = getattr(attrs, "data_layout", None) or getattr(attrs, "layout", None)
    return layout == "NCHW" and getattr(attrs, "out_layout", "") in ("", "NCHW")


def with_channels_last(function: relay.Function) -> relay.Function:
    """Takes a typed function. Its parameters and results keep their layout."""
    turner = _Turner()
    for node in sorted_nodes(function.body)[0]:
        turner.add(node)
    if not turner.turned:
        return function
    return relay.Function(function.params, turner.first[function.body], attrs=function.attrs)


class _Turner:
    """Writes each value in both layouts. Only those that are read end up in the function."""

    def __init__(self) -> None:
        self.first: dict[relay.Expr, relay.Expr] = {}  # as the model has it
        self.last: dict[relay.Expr, relay.Expr] = {}  # with its channels last
        self.turned: set[relay.Expr] = set()  # the values that are computed with their channels last

    def add(self, node: relay.Expr) -> None:
        operands = operands_of(node)
        self.first[node] = with_operands(node, [self.first[each] for each in operands])
        follows = any(each in self.turned for each in operands)
        if isinstance(node, relay.Tuple):
            if all(each in self.last for each in operands):
                self.last[node] = relay.Tuple([self.last[each] for each in operands])
                self.turned.update([node] if follows else [])
            return
        if not isinstance(node.checked_type, relay.TensorType) or (rank := len(node.checked_type.shape)) > 4:
            return
        name = operator_of(node)
        turned = self._window(node) if name in (*_WINDOWS, *_GLOBAL_POOLS) else None
        if turned is None and name and (follows or name in _WIDENING) and rank == 4:
            turned = self._follower(node)
        if turned is None:
            padded = relay.expand_dims(self.first[node], 0, 4 - rank) if 0 < rank < 4 else self.first[node]
            self.last[node] = relay.transpose(padded, _TO_LAST) if rank else padded
            return
        self.last[node] = turned
        if follows or name not in _WIDENING:
            self.turned.add(node)
        if name not in _WIDENING or _bits(node) <= _bits(node.args[0]):
            self.first[node] = relay.transpose(turned, _TO_FIRST) if node in self.turned else self.first[node]

    def _window(self, call: relay.Call) -> relay.Expr | None:
        name, attrs, source = call.op.name, call.attrs, call.args[0]
        key = "data_layout" if name in _CONVOLUTIONS else "layout"
        codes = source.args[0] if operator_of(source) in _WIDENING else source
        if not is_channels_first(call) or codes.checked_type.dtype not in ("int8", "int16"):
            return None
        arguments = [self.last[source], *(self.first[each] for each in call.args[1:])]
        changes: dict[str, Any] = {key: "NHWC"} | ({} if name == "image.resize2d" else {"out_layout": ""})
        if name in _GLOBAL_POOLS:
            pool = relay.nn.avg_pool2d if "avg" in name else relay.nn.max_pool2d
            is_global = describe(call).shape[2:] == (1, 1)
            return pool(arguments[0], describe(source).shape[2:], layout="NHWC") if is_global else None
        if name == "qnn.conv2d":  # TVM can compile only these, should the layer be refused
            layout = "HWOI" if 1 < attrs.groups == describe(source).shape[1] else "HWIO"
            arguments[1] = relay.transpose(arguments[1], [attrs.kernel_layout.index(axis) for axis in layout])
            changes["kernel_layout"] = layout
        return with_operands(call, arguments, **changes)

    def _follower(self, call: relay.Call) -> relay.Expr | None:
        """An operator that can work in the layout that its operand comes in."""
        name, attrs, changes = call.op.name, call.attrs, dict[str, Any]()
        images = 2 if name in _BROADCASTING else 1
        if name in _ALONG_AN_AXIS:
            changes["axis"] = _TO_LAST.index(attrs.axis % 4)
        elif name in _REDUCTIONS and attrs.axis:
            changes["axis"] = sorted(_TO_LAST.index(int(axis) % 4) for axis in attrs.axis)
        elif name == "nn.pad":
            changes["pad_width"] = [attrs.pad_width[axis] for axis in _TO_LAST]
        elif name not in (*_ELEMENTWISE, *_BROADCASTING):
            return None
        if name in BINARY_OPERATORS and any(describe(each).shape not in ((), (1,)) for each in call.args[2:]):
            return None  # it is quantized along an axis
        arguments = [(self.last if at < images else self.first)[each] for at, each in enumerate(call.args)]
        return with_operands(call, arguments, **changes)


def _bits(expr: relay.Expr) -> int:
    return tvm.DataType(expr.checked_type.dtype).bits
