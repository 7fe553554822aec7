"""Finds dilated convolutions that are spelled SPACE_TO_BATCH_ND, convolution, BATCH_TO_SPACE_ND."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import tflite

from tvm_cmsis_ext.importers.tflite.model import Model, OperatorInfo, TensorInfo

_OPTIONS = {"CONV_2D": "Conv2DOptions", "DEPTHWISE_CONV_2D": "DepthwiseConv2DOptions"}
_RESHAPES = ("EXPAND_DIMS", "RESHAPE", "SQUEEZE")


@dataclass(frozen=True, eq=False)
class DilatedConvolution(OperatorInfo):
    dilation: Sequence[int]
    padding: Sequence[Sequence[int]]  # (before, after) for height and width
    unit_axis: int | None  # where a one-dimensional input gains an axis, which the output loses again


def with_dilations(model: Model) -> list[OperatorInfo]:
    """The model's operators, each such chain replaced by one convolution."""
    readers: dict[TensorInfo | None, list[OperatorInfo]] = defaultdict(list)
    for operator in model.operators:
        for tensor in operator.inputs:
            readers[tensor].append(operator)
    replacements: dict[OperatorInfo, OperatorInfo | None] = {}
    for operator in model.operators:
        chain = [operator]
        while (
            operator.name == "SPACE_TO_BATCH_ND" and len(chain) < 5 and chain[-1].name != "BATCH_TO_SPACE_ND"
        ):
            outputs = chain[-1].outputs
            if len(outputs) != 1 or outputs[0] in model.outputs or len(readers[outputs[0]]) != 1:
                break
            chain += readers[outputs[0]]
        if chain[-1].name == "BATCH_TO_SPACE_ND" and len(chain) > 2 and (merged := _merged(chain)):
            replacements |= dict.fromkeys(chain) | {chain[-1]: merged}
    return [kept for operator in model.operators if (kept := replacements.get(operator, operator))]


def _merged(chain: list[OperatorInfo]) -> DilatedConvolution | None:
    spread, *middle, gather = chain
    convolution, reshapes = middle[len(middle) // 2], middle[::2] if len(middle) == 3 else []
    if len(middle) == 2 or convolution.name not in _OPTIONS or any(r.name not in _RESHAPES for r in reshapes):
        return None
    constants = [tensor.data for end in (spread, gather) for tensor in end.inputs[1:] if tensor]
    source, images, options = (
        spread.inputs[0],
        convolution.inputs[0],
        convolution.options(_OPTIONS[convolution.name]),
    )
    steps = (options.StrideH(), options.StrideW(), options.DilationHFactor(), options.DilationWFactor())
    if len(constants) != 4 or any(values is None for values in constants) or not source or not images:
        return None
    block, pads, gathered_block, crops = (np.ravel(np.asarray(values)) for values in constants)
    if not np.array_equal(block, gathered_block) or not pads.size == crops.size == 2 * block.size:
        return None
    if steps != (1, 1, 1, 1) or options.Padding() != tflite.Padding.VALID or np.any(pads < crops):
        return None
    if not (_alike(source, images) and _alike(convolution.outputs[0], gather.outputs[0])):
        return None
    dilation, padding, unit_axis = block.tolist(), (pads - crops).reshape(-1, 2).tolist(), None
    if reshapes:
        unit_axis = _unit_axis(spread.outputs[0].shape, images.shape)
        if not unit_axis or unit_axis != _unit_axis(middle[2].outputs[0].shape, convolution.outputs[0].shape):
            return None
        dilation.insert(unit_axis - 1, 1)
        padding.insert(unit_axis - 1, [0, 0])
    if len(dilation) != 2:
        return None
    inputs = (source, *convolution.inputs[1:])
    return DilatedConvolution(
        convolution.name, False, inputs, gather.outputs, convolution.table, dilation, padding, unit_axis
    )


def _unit_axis(short: tuple[int, ...], long: tuple[int, ...]) -> int | None:
    return next((axis for axis in (1, 2) if (*short[:axis], 1, *short[axis:]) == long), None)


def _alike(first: TensorInfo, second: TensorInfo) -> bool:
    return np.array_equal(first.scales, second.scales) and np.array_equal(
        first.zero_points, second.zero_points
    )
