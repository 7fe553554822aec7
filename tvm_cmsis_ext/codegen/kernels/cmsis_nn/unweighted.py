"""Pools, add, multiply, softmax and pad as calls."""

from tvm_cmsis_ext.codegen.kernels.cmsis_nn.call import (
    Array,
    Buffer,
    Declined,
    LibraryCall,
    Struct,
    dims,
    limits,
    require_short_axes,
    suffix,
    tile,
)
from tvm_cmsis_ext.layers import Add, AveragePool, BinaryLayer, Multiply, Pad, Pool, Rescale, Softmax
from tvm_cmsis_ext.layers.functions import softmax_tables
from tvm_cmsis_ext.machine.cpu import Cpu, Isa


def pool(layer: Pool, cpu: Cpu) -> LibraryCall:
    window, channels = layer.window, layer.input.channels
    require_short_axes(layer, window)
    fields = {"stride": tile(window.stride), "padding": tile(window.padding)}
    parameters = Struct("pool_params", {**fields, "activation": limits(*layer.activation)})
    source, filters, output = dims(*layer.input.shape), dims(1, *window.kernel, 1), dims(*layer.output.shape)
    arguments = [parameters, source, "input0", filters, output, "output"]
    if not isinstance(layer, AveragePool):
        return LibraryCall(layer, cpu, f"arm_max_pool_{suffix(layer)}", ["NULL", *arguments])
    if not layer.is_tflm:
        raise Declined("CMSIS-NN rounds an average as TFLM does, and this model's format does not.")
    function, size = f"arm_avgpool_{suffix(layer)}", 4 * channels if cpu.isa is Isa.DSP else 0
    buffer = Buffer(size, f"{function}_get_buffer_size", (layer.output.shape[2], channels))
    return LibraryCall(layer, cpu, function, arguments, buffer)


def add(layer: Add, cpu: Cpu) -> LibraryCall:
    first, second, output = layer.rescales
    operands = (-layer.inputs[0].zero_point, *_pair(first), -layer.inputs[1].zero_point, *_pair(second))
    return _elementwise(layer, cpu, "add", (*operands, layer.headroom), output)


def multiply(layer: Multiply, cpu: Cpu) -> LibraryCall:
    offsets = tuple(-operand.zero_point for operand in layer.inputs)
    return _elementwise(layer, cpu, "mul", offsets, Rescale.of(layer.product_ratio))


def _elementwise(
    layer: BinaryLayer, cpu: Cpu, operator: str, operands: tuple[int, ...], rescale: Rescale
) -> LibraryCall:
    if any(operand.size != layer.output.size for operand in layer.inputs):
        raise Declined("CMSIS-NN's add and multiply do not broadcast.")
    output = ("output", layer.output.zero_point, *_pair(rescale), *layer.activation, layer.output.size)
    return LibraryCall(
        layer, cpu, f"arm_elementwise_{operator}_{suffix(layer)}", ["input0", "input1", *operands, *output]
    )


def softmax(layer: Softmax, cpu: Cpu) -> LibraryCall:
    depth = layer.input.channels
    arguments = ["input0", layer.input.size // depth, depth, *_pair(layer.rescale)]
    if layer.input.dtype == "int16":
        if depth == 1:
            raise Declined("arm_softmax_s16 overflows on a row of one value.")
        exponentials, reciprocals = softmax_tables()
        tables = {
            "exp_lut": Array("exponentials", exponentials),
            "one_by_one_lut": Array("reciprocals", reciprocals),
        }
        return LibraryCall(
            layer, cpu, "arm_softmax_s16", [*arguments, Struct("softmax_lut_s16", tables), "output"]
        )
    function = "arm_softmax_s8" if layer.output.dtype == "int8" else "arm_softmax_s8_s16"
    call = LibraryCall(layer, cpu, function, [*arguments, -layer.radius, "output"])
    call.returns_status = False
    return call


def pad(layer: Pad, cpu: Cpu) -> LibraryCall:
    missing = 4 - len(layer.widths)
    if layer.input.dtype != "int8" or missing < 0:
        raise Declined("CMSIS-NN pads only int8 tensors of up to four axes.")
    before, after = zip(*[(0, 0)] * missing, *layer.widths, strict=True)
    shapes = dims(*[1] * missing, *layer.input.shape), dims(*before), dims(*after)
    return LibraryCall(layer, cpu, "arm_pad_s8", ["input0", "output", layer.value, *shapes])


def _pair(rescale: Rescale) -> tuple[int, int]:
    return int(rescale.multipliers[0]), int(rescale.shifts[0])
