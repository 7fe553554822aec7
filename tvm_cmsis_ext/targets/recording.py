"""Captures what each layer writes during a run."""

import struct
from collections.abc import Sequence

import numpy as np

from tvm_cmsis_ext.codegen.program import Program
from tvm_cmsis_ext.targets.executable import built
from tvm_cmsis_ext.targets.runner import run_samples
from tvm_cmsis_ext.targets.toolchain import Toolchain

_HOOKS = """#include <stdint.h>
void record_layer(uint32_t layer, const void *data, uint32_t offset, uint32_t bytes);
#define {prefix}_LAYER_OUTPUT record_layer
"""
_PIECE_HEADER = struct.Struct("<3I")


def record_layers(
    program: Program, inputs: Sequence[np.ndarray], toolchain: Toolchain | None = None
) -> list[np.ndarray]:
    """The output of each layer of the schedule, with a leading axis of samples."""
    with built(program, toolchain, _HOOKS.format(prefix=program.name.upper())) as executable:
        samples = len(run_samples(executable, inputs).outputs[0])
        pieces = (executable.folder / "layers.bin").read_bytes()
    tensors = [entry.layer.output for entry in program.schedule]
    outputs = [np.zeros((samples, tensor.nbytes), np.uint8) for tensor in tensors]
    filled, position = [0] * len(tensors), 0
    while position < len(pieces):  # a streamed layer's pieces come in turns with other layers'
        layer, offset, size = _PIECE_HEADER.unpack_from(pieces, position)
        position += _PIECE_HEADER.size
        sample = filled[layer] // tensors[layer].nbytes
        outputs[layer][sample, offset : offset + size] = np.frombuffer(pieces, np.uint8, size, position)
        filled[layer] += size
        position += size
    return [raw.view(t.dtype).reshape(samples, *t.shape) for raw, t in zip(outputs, tensors, strict=True)]
