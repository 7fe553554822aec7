"""Brings what TVM's ONNX and PyTorch importers give into the form that the patterns read: int8, in NHWC."""

import tvm
from tvm.relay import transform

from tvm_cmsis_ext.relay.expressions import sorted_nodes
from tvm_cmsis_ext.relay.normal_form.integers import with_integer_layers
from tvm_cmsis_ext.relay.normal_form.layouts import is_channels_first, with_channels_last
from tvm_cmsis_ext.relay.normal_form.signs import with_signed_codes


def normalize(mod: tvm.IRModule) -> tvm.IRModule:
    """Takes a typed module. One with no NCHW layer stays as it is."""
    if any(map(is_channels_first, sorted_nodes(mod["main"].body)[0])):
        for step in (with_integer_layers, with_signed_codes, with_channels_last):
            mod["main"] = step(mod["main"])
            mod = transform.InferType()(transform.FoldConstant()(transform.InferType()(mod)))
    return mod
