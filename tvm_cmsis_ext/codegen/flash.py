"""The flash that a model's sources take, without compiling them.

Constants and assembly are known. The size of the C is the compiler's choice: these are what gcc takes at -O2.
"""

import re

from tvm_cmsis_ext.codegen.kernels.loop import IN_A_LOOP
from tvm_cmsis_ext.codegen.writers.sources import Sources
from tvm_cmsis_ext.layers import Fallback, Layer, UserFunction
from tvm_cmsis_ext.layers.loop import innermost
from tvm_cmsis_ext.machine.cpu import Isa
from tvm_cmsis_ext.machine.unit import Unit

# For each name or number of a layer's C: if it calls routines, if it computes, and if TVM wrote it.
_PER_CALLING_WORD, _PER_COMPUTING_WORD, _PER_FALLBACK_WORD = 1.2, 1.9, 2.5
_THUMB1_GROWTH = 4 / 3  # it has few registers and short immediates
_PER_CALL, _PER_STEPPED_CALL, _ENTRY_POINTS = 20, 90, 60
_SOFT_FLOAT = 4400  # libgcc's arithmetic, comparisons and conversions


def flash_bytes(sources: Sources) -> int:
    """Of constants and code together. The code of CMSIS-NN and of the maths library is left out."""
    cpu, unit = sources.cpu, sources.unit
    size = _ENTRY_POINTS + sum(values.nbytes + -values.nbytes % 4 for values in unit.constants.values())
    size += sum(routine.estimate(cpu).code_bytes for routine in unit.routines.values())
    in_c = sum(_c_bytes(f.body, unit, isinstance(f.kernel.layer, Fallback)) for f in sources.functions)
    in_c += sum(_c_bytes(helper, unit) for helper in unit.helpers if helper.startswith(IN_A_LOOP))
    size += round(in_c * (_THUMB1_GROWTH if cpu.isa is Isa.THUMB1 else 1))
    calls = (layer for layer in innermost(sources.plan.flow.layers) if isinstance(layer, UserFunction))
    size += sum({each.source or each.function: _user_bytes(each, unit) for each in calls}.values())
    for steps in sources.stages:
        size += _PER_STEPPED_CALL * len(steps.calls) + steps.table_bytes if steps.is_loop else _PER_CALL
    needs_soft_float = not cpu.has_fpu and any(map(_computes_in_float, innermost(sources.plan.flow.layers)))
    return size + _SOFT_FLOAT * needs_soft_float


def _c_bytes(source: str, unit: Unit, is_fallback: bool = False) -> float:
    words = re.findall(r"\w+", re.sub(r"(?s)/\*.*?\*/", "", source))
    if is_fallback:
        return len(words) * _PER_FALLBACK_WORD
    return len(words) * (_PER_COMPUTING_WORD if unit.routines.keys().isdisjoint(words) else _PER_CALLING_WORD)


def _user_bytes(layer: UserFunction, unit: Unit) -> int:
    return round(_c_bytes(layer.source, unit, True)) if layer.flash_bytes is None else layer.flash_bytes


def _computes_in_float(layer: Layer) -> bool:
    """Conversions to and from float are done in integers."""
    is_float = [tensor.dtype.startswith("float") for tensor in (*layer.inputs, layer.output)]
    return any(is_float) if isinstance(layer, Fallback) else bool(layer.inputs) and all(is_float)
