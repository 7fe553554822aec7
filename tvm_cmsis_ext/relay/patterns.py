"""The pattern table. A check reads the match into a layer, and so asks that layer's rules."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from tvm import relay
from tvm.relay.dataflow_pattern import DFPattern
from tvm.relay.op.contrib.register import register_pattern_table

from tvm_cmsis_ext import layers
from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.layers import Layer
from tvm_cmsis_ext.matching import Requirement
from tvm_cmsis_ext.relay import arithmetic, movement
from tvm_cmsis_ext.relay.chains import REAL_PRODUCTS, Chain, Match
from tvm_cmsis_ext.relay.expressions import describe, describe_all, operands_of, operator_of

COMPILER = "cmsis-nn"
CODE_TYPES = ("int8", "uint8", "int16")

Entry = tuple[str, DFPattern, Callable[[relay.Expr], bool]]


@dataclass(frozen=True)
class Composite:
    name: str
    chain: Chain
    read: Callable[[Match], Layer]

    def refusal(self, root: relay.Expr) -> str:
        """Why the chain that ends at `root` is not offloaded; empty if it is."""
        match = Match(self.chain.calls(root), describe(root), describe_all)
        try:
            types = match.input.dtype, match.output.dtype
            Requirement.CODES.check(types[0] in CODE_TYPES, " to ".join(types))
            self.read(match)
        except ModelError as error:
            return str(error)
        return ""

    def entry(self) -> Entry:
        return self.name, self.chain.pattern(), lambda root: not self.refusal(root)


def _composite(name: str, chain: str, read: Callable[..., Layer], *kind: type[Layer]) -> Composite:
    return Composite(f"{COMPILER}.{name}", Chain(chain), partial(read, *kind))


def _in_float(operators: str) -> str:
    return f"qnn.dequantize {operators} qnn.quantize"


def _reshape(match: Match) -> Layer:
    return match.layer(layers.Reshape)


_REQUANTIZED = "nn.bias_add? qnn.requantize clip?"
_CONVERSIONS = {"cast", "qnn.dequantize", "qnn.quantize"}  # in many chains, and the subject of none

# Earlier entries win, so a chain stands before any part of it.
COMPOSITES = (
    _composite("qnn_conv2d", f"nn.pad qnn.conv2d {_REQUANTIZED}", arithmetic.read_convolution),
    _composite("qnn_conv2d", f"qnn.conv2d {_REQUANTIZED}", arithmetic.read_convolution),
    _composite("qnn_fully_connected", f"qnn.dense {_REQUANTIZED}", arithmetic.read_fully_connected),
    _composite("qnn_avg_pool2d", "cast nn.avg_pool2d cast clip?", arithmetic.read_pool, layers.AveragePool),
    _composite("qnn_max_pool2d", "nn.max_pool2d clip?", arithmetic.read_pool, layers.MaxPool),
    _composite("qnn_mul", "qnn.mul clip?", arithmetic.read_binary, layers.Multiply),
    _composite("qnn_add", "qnn.add clip?", arithmetic.read_binary, layers.Add),
    _composite("qnn_softmax", _in_float("multiply? nn.softmax"), arithmetic.read_softmax),
    _composite(
        "qnn_conv2d_transpose", f"qnn.conv2d_transpose {_REQUANTIZED}", arithmetic.read_transposed_convolution
    ),
    _composite("qnn_subtract", "qnn.subtract clip?", arithmetic.read_binary, layers.Subtract),
    _composite("minimum", "minimum clip?", arithmetic.read_binary, layers.Minimum),
    _composite("maximum", "maximum clip?", arithmetic.read_binary, layers.Maximum),
    _composite("qnn_mean", "cast mean qnn.requantize", arithmetic.read_mean),
    _composite("max", "max", arithmetic.read_reduce_max),
    _composite("argmax", "argmax cast?", arithmetic.read_arg_max),
    _composite("qnn_relu", _in_float("nn.relu"), arithmetic.read_unary, layers.Relu),
    _composite("qnn_leaky_relu", _in_float("nn.leaky_relu"), arithmetic.read_leaky_relu),
    _composite("qnn_prelu", _in_float("nn.prelu"), arithmetic.read_prelu),
    _composite("qnn_batch_matmul", _in_float("nn.batch_matmul"), arithmetic.read_batch_matmul),
    _composite("qnn_sigmoid", _in_float("sigmoid"), arithmetic.read_unary, layers.Logistic),
    _composite("qnn_tanh", _in_float("tanh"), arithmetic.read_unary, layers.Tanh),
    _composite("qnn_hardswish", "qnn.hardswish", arithmetic.read_unary, layers.HardSwish),
    _composite("qnn_requantize", "qnn.requantize", arithmetic.read_unary, layers.Requantize),
    _composite("qnn_resize2d", _in_float("image.resize2d"), arithmetic.read_resize_bilinear),
    _composite("resize2d", "image.resize2d", movement.read_resize_nearest),
    _composite("qnn_concatenate", "qnn.concatenate", movement.read_concatenate),
    _composite("concatenate", "concatenate", movement.read_concatenate),
    _composite("pad", "nn.pad", movement.read_pad),
    _composite("transpose", "transpose", movement.read_transpose),
    _composite("tile", "tile", movement.read_tile),
    _composite("strided_slice", "strided_slice", movement.read_slice),
    *(_composite("reshape", operator, _reshape) for operator in movement.RESHAPES),
)

# These are left to TVM, which fuses them into an unmatched neighbour. One that has none becomes a layer.
CONNECTORS: dict[str, Callable[[Match], Layer]] = {
    "clip": arithmetic.read_clip,
    "qnn.quantize": partial(arithmetic.read_unary, layers.Quantize),
    "qnn.dequantize": partial(arithmetic.read_unary, layers.Dequantize),
    **dict.fromkeys(movement.RESHAPES, _reshape),
}


@register_pattern_table(COMPILER)
def pattern_table() -> list[Entry]:
    """The (name, pattern, check) entries that `relay.transform.MergeComposite` takes."""
    return [composite.entry() for composite in COMPOSITES]


def refusals(nodes: Sequence[relay.Expr]) -> dict[relay.Call, str]:
    """Why no composite takes each call among typed, sorted nodes; empty where one could."""
    verdicts: dict[relay.Call, str] = {}
    reader = {operand: node for node in nodes for operand in operands_of(node)}
    for node in reversed(nodes):
        if not operator_of(node) or node in verdicts:
            continue
        tried = [(each.refusal(node), calls) for each in COMPOSITES if (calls := each.chain.calls(node))]
        reason, calls = min(tried or [(_no_pattern(node, reader), [node])], key=lambda each: bool(each[0]))
        factors = [call.args[1] for call in calls if call.op.name in REAL_PRODUCTS and not reason]
        verdicts.update(dict.fromkeys((*calls, *factors), reason))
    return verdicts


def _no_pattern(call: relay.Call, reader: Mapping[relay.Expr, relay.Expr]) -> str:
    """Names what the nearest chain lacks around `call`, if there is one."""
    name = call.op.name
    is_dequantized = any(operator_of(each) == "qnn.dequantize" for each in call.args)
    if call.args and "float" in describe_all(call.args[0])[0].dtype and not is_dequantized:
        return "It works on floats, and only quantized operators are offloaded."
    if chain := _shortest_chain_with(name):
        return f"{name} is offloaded only in the sequence {chain}. Found {chain.gap(call, reader)}."
    quantized = f"qnn.{name.removeprefix('nn.').replace('multiply', 'mul')}"
    if is_dequantized and _shortest_chain_with(quantized):
        return f"In Relay, {name} is offloaded only when written as {quantized}. Found it on floats."
    if name.startswith("qnn.") and (real := _shortest_chain_with(name[4:]) or _shortest_chain_with(name[1:])):
        return f"{name} is offloaded only when written as the sequence {real}."
    return f"There is no integer kernel for {name}."


def _shortest_chain_with(operator: str) -> Chain | None:
    chains = (each.chain for each in COMPOSITES if operator in each.chain.required - _CONVERSIONS)
    return min(chains, key=lambda chain: len(chain.required), default=None)
