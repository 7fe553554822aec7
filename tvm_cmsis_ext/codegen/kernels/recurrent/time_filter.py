"""An SVDF's memory, shifted and weighed in one pass.

The memory moves down by one value as a whole. So a filter's new value is first put where the next filter's
oldest lies, which is no longer needed. The last filter has no such place, and is mended afterwards.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from tvm_cmsis_ext.codegen.cursor import Cursor, advancing, scalar_reach, unroll
from tvm_cmsis_ext.codegen.kernels.counted import counted
from tvm_cmsis_ext.codegen.kernels.lanes import Stream, Sweep, write_sweep
from tvm_cmsis_ext.codegen.kernels.lanes.compiler import scalar_load
from tvm_cmsis_ext.codegen.kernels.loops import Count
from tvm_cmsis_ext.codegen.kernels.movement.runs import Runs, write_runs
from tvm_cmsis_ext.codegen.kernels.tuned import TunedKernel, has_assembly
from tvm_cmsis_ext.codegen.templates import render
from tvm_cmsis_ext.layers import TimeFilter
from tvm_cmsis_ext.layers.formula import INT32, Formula
from tvm_cmsis_ext.machine import guesses
from tvm_cmsis_ext.machine.assembly import ACCESS_SUFFIXES, VECTOR_ACCESS_SUFFIXES, Routine
from tvm_cmsis_ext.machine.cpu import Cpu, Isa
from tvm_cmsis_ext.machine.instruction import Register, post
from tvm_cmsis_ext.machine.unit import Unit

_MOST_UNROLLED = 16  # registers full of values


class ShiftingDotProducts(TunedKernel[TimeFilter]):
    takes_row_ranges = False
    overread_bytes = 32

    def __init__(self, layer: TimeFilter, cpu: Cpu) -> None:
        super().__init__(layer, cpu)
        self.scratch_bytes = 4 * layer.output.channels

    def write(self, unit: Unit) -> str:
        layer, (batch, units) = self.layer, self.layer.output.shape
        (filters, length), size = layer.weights.shape, layer.weights.itemsize
        weights = layer.weights.reshape(units, -1).copy()
        bias = layer.bias - layer.inputs[1].zero_point * weights.sum(axis=1, dtype=np.int64)
        weights[-1, -1] = 0
        taps, symbol = weights.shape[1], unit.constant("weights", np.pad(weights.ravel(), (0, 16)))
        runs = Runs(Count(filters - 1), size, length * size, size, size, fills=False)
        total = Formula.operand(0, INT32) + Formula.operand(1, INT32)
        formula = total.requantize(layer.rescale, layer.output.zero_point, layer.output.limits)
        addends = Stream("sums", "int32"), Stream(unit.constant("bias", bias.astype(np.int32)), "int32")
        with unit.repeated(batch):
            if has_assembly(self.isa):
                kind = _HeliumProducts if self.isa is Isa.HELIUM else _DspProducts
                products = unit.call(kind(self.isa, taps, size, units).code, "sums", "memory", symbol)
            else:
                products = ""
                unit.compiled(guesses.TIME_FILTER_PRODUCT, weights.size)
            return render(
                "kernels/recurrent/time_filter.c.j2",
                layer=layer,
                element=f"{layer.weights.dtype.name}_t",
                weights=symbol,
                scatter=write_runs(unit, runs, self.isa, "memory + LENGTH", "input0") if filters > 1 else "",
                products=products,
                finish=write_sweep(
                    unit, Sweep("svdf_output", formula, Stream("output", "int8"), addends, Count(units))
                ),
            )


class _Products:
    """For each unit: moves `taps` values of `size` bytes down by one, and sums them times their weights."""

    register_bytes: int

    def __init__(self, isa: Isa, taps: int, size: int, units: int) -> None:
        parameters = "int32_t *sums", "void *memory", "const void *weights"
        code = self.code = Routine("time_filter", isa, parameters, f"Shifts and weighs {taps} values a unit.")
        sums, memory, weights, left = code.registers(sums="r0", memory="r1", weights="r2", left="r3")
        self.memory, self.weights, self.size = Cursor(code, memory), Cursor(code, weights), size
        self.total = code.register("total", "r12")
        whole, self.rest = divmod(taps * size, self.register_bytes)
        self._start()
        with (
            counted(code, "unit", units, left),
            advancing(dict.fromkeys((self.memory, self.weights), taps * size)),
        ):
            code.mov(self.total, 0)
            for steps in unroll(whole, _MOST_UNROLLED, self._loop) if whole else ():
                for step in steps:
                    self._full(step * self.register_bytes)
            self._last(whole * self.register_bytes)
            code.emit("str", self.total, post(sums, 4))

    @contextmanager
    def _loop(self, times: int, steps: int) -> Iterator[None]:
        turns = self.code.register("turns", "r4")
        cursors = dict.fromkeys((self.memory, self.weights), steps * self.register_bytes)
        with counted(self.code, "taps", times, turns), advancing(cursors, times):
            yield

    def _start(self) -> None:
        pass

    def _full(self, offset: int) -> None:
        raise NotImplementedError

    def _last(self, offset: int) -> None:
        """The values that do not fill a register."""
        raise NotImplementedError


class _HeliumProducts(_Products):
    register_bytes = 16

    def _start(self) -> None:
        if self.rest:
            self.code.mov(self.total, self.rest)
            self.code.vctp_8(self.total)

    def _full(self, offset: int, mask: str = "") -> None:
        code, bits, suffix = self.code, 8 * self.size, VECTOR_ACCESS_SUFFIXES[self.size]
        values, factors = code.registers(values="q0", factors="q1")
        code.emit(f"vldr{suffix}.u{bits}", values, self.memory.at(offset + self.size))
        code.emit(f"vldr{suffix}.u{bits}", factors, self.weights.at(offset))
        target = self.memory.at(offset)
        if mask:
            code.vpstt()
        code.emit(f"vmladava{mask}.s{bits}", self.total, values, factors)
        code.emit(f"vstr{suffix}{mask}.{bits}", values, target)

    def _last(self, offset: int) -> None:
        if self.rest:
            self._full(offset, "t")


class _DspProducts(_Products):
    register_bytes = 4
    reach = scalar_reach(Isa.DSP, 4)

    def _full(self, offset: int) -> None:
        code = self.code
        values, factors = self._moved("ldr", "str", offset)
        if self.size == 1:
            even_values, even_factors = code.registers(even_values="r7", even_factors="r8")
            for even, odd in ((even_values, values), (even_factors, factors)):
                code.sxtb16(even, odd)
                code.sxtb16(odd, odd, "ror #8")
            code.smlad(self.total, even_values, even_factors, self.total)
        code.smlad(self.total, values, factors, self.total)

    def _last(self, offset: int) -> None:
        load, store = scalar_load(f"i{self.size}"), f"str{ACCESS_SUFFIXES[self.size]}"
        for place in range(offset, offset + self.rest, self.size):
            self.code.mla(self.total, *self._moved(load, store, place), self.total)

    def _moved(self, load: str, store: str, offset: int) -> list[Register]:
        values, factors = self.code.registers(values="r5", factors="r6")
        self.code.emit(load, values, self.memory.at(offset + self.size, self.reach))
        self.code.emit(load, factors, self.weights.at(offset, self.reach))
        self.code.emit(store, values, self.memory.at(offset, self.reach))
        return [values, factors]
