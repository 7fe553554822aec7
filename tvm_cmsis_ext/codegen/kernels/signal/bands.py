"""The product of a float vector and a matrix that is mostly zeros.

In assembly, four neighbouring outputs are summed side by side, so no sum goes across lanes. The one with the
most weights sets their count of steps. Where each output's weights lie together, as a mel band's do, the
steps need no indices.
"""

from typing import NamedTuple

import numpy as np

from tvm_cmsis_ext.codegen.kernels.counted import counted
from tvm_cmsis_ext.codegen.kernels.signal.kernel import table
from tvm_cmsis_ext.codegen.templates import render
from tvm_cmsis_ext.machine import guesses
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.cpu import Isa
from tvm_cmsis_ext.machine.instruction import LR, Past, Register, at, post
from tvm_cmsis_ext.machine.unit import Unit

_LANES = 4
_MOST_GAPS = 1.5  # steps without indices, for each step with them: an index takes half the flash of a weight
_PARAMETERS = "float *sums", "const float *values", "const uint16_t *plan", "const float *weights"


class _Group(NamedTuple):
    first: int  # output
    columns: np.ndarray  # by step and lane
    weights: np.ndarray


def weighed_sums(unit: Unit, matrix: np.ndarray, sums: str, values: str) -> str:
    """The statements that give `sums` the product of an (outputs, depth) matrix and `values`."""
    if not unit.cpu.has_fpu:
        return _in_c(unit, matrix, sums, values)
    banded, scattered = _groups(matrix, True), _groups(matrix, False)
    steps = [sum(len(group.columns) for group in groups) for groups in (banded, scattered)]
    is_banded = steps[0] <= _MOST_GAPS * steps[1]
    groups = banded if is_banded else scattered
    plan = [
        [4 * group.first, len(group.columns), *4 * group.columns[: 1 if is_banded else None].ravel()]
        for group in groups
    ]
    write = _in_helium if unit.cpu.has_float_helium else _on_fpu
    routine = write(len(groups), steps[not is_banded] / len(groups), is_banded)
    weights = np.concatenate([group.weights for group in groups]).astype(np.float32)
    tables = unit.constant("band_plan", np.concatenate(plan).astype("u2")), unit.constant("bands", weights)
    return unit.call(routine, sums, values, *tables)


def _groups(matrix: np.ndarray, is_banded: bool) -> list[_Group]:
    """The last group overlaps the one before it, if that is what fills its lanes."""
    groups, (outputs, depth) = [], matrix.shape
    for first in np.arange(0, outputs, _LANES).clip(max=outputs - _LANES).tolist():
        rows = matrix[first : first + _LANES]
        if is_banded:
            starts, widths = (rows != 0).argmax(axis=1), [len(np.trim_zeros(row)) for row in rows]
            columns = starts.clip(max=depth - max(*widths, 1))[:, None] + np.arange(max(*widths, 1))
        else:
            columns = np.argsort(rows == 0, kind="stable")[:, : max(*np.count_nonzero(rows, axis=1), 1)]
        groups.append(_Group(first, columns.T, np.take_along_axis(rows, columns, axis=1).T))
    return groups


def _start(isa: Isa, groups: int) -> tuple[Routine, list[Register]]:
    code = Routine("bands", isa, _PARAMETERS, f"Weighs values into {groups} groups of {_LANES} sums.")
    return code, code.registers(sums="r0", values="r1", plan="r2", weights="r3", left="r12", target="r4")


def _in_helium(groups: int, steps: float, is_banded: bool) -> Routine:
    code, (sums, values, plan, weights, left, target) = _start(Isa.HELIUM, groups)
    source, total, offsets, terms, factors = code.registers(
        source="r5", total="q0", offsets="q1", terms="q2", factors="q3"
    )
    with counted(code, "group", groups, left):
        with code.reorderable():
            code.ldrh(target, post(plan, 2))
            code.ldrh(LR, post(plan, 2))
            if is_banded:
                code.vldrh_u32(offsets, post(plan, 2 * _LANES))
            code.vmov_i32(total, 0)
            code.add(target, target, sums)
            code.mov(source, values)
        with code.hardware_loop("step", LR, times=steps):
            if not is_banded:
                code.vldrh_u32(offsets, post(plan, 2 * _LANES))
            code.vldrw_u32(terms, at(source, offsets))
            if is_banded:
                code.adds(source, source, 4)
            code.vldrw_u32(factors, post(weights, 16))
            code.vfma_f32(total, terms, factors)
        code.vstrw_32(total, at(target))
    return code


def _on_fpu(groups: int, steps: float, is_banded: bool) -> Routine:
    code, (sums, values, plan, weights, left, target) = _start(Isa.DSP, groups)
    sources, zero = code.numbered("source", ("r5", "r6", "r7", "r8")), code.register("zero", "r9")
    totals, terms, factors = (
        code.numbered(stem, [f"s{_LANES * bank + lane}" for lane in range(_LANES)])
        for bank, stem in enumerate(("total", "term", "factor"))
    )

    def find_sources() -> None:
        for source in sources:
            code.ldrh(source, post(plan, 2))
        for source in sources:
            code.add(source, source, values)

    code.mov(zero, 0)
    with counted(code, "group", groups, left):
        code.ldrh(target, post(plan, 2))
        code.ldrh(LR, post(plan, 2))
        if is_banded:
            find_sources()
        for total in totals:
            code.vmov(total, zero)
        with code.countdown("step", LR, times=steps), code.reorderable():
            if not is_banded:
                find_sources()
            code.vldmia(Past(weights), factors)
            for total, term, factor, source in zip(totals, terms, factors, sources, strict=True):
                code.vldmia(Past(source), [term])
                code.vmul_f32(term, term, factor)
                code.vadd_f32(total, total, term)
        code.add(target, target, sums)
        code.vstmia(target, totals)
    return code


def _in_c(unit: Unit, matrix: np.ndarray, sums: str, values: str) -> str:
    rows, columns = np.nonzero(matrix)
    unit.compiled(guesses.BAND_WEIGHT, len(rows))
    unit.compiled(guesses.SOFT_FLOAT, 2 * len(rows) * (unit.cpu.isa is not Isa.HOST))
    return render(
        "kernels/signal/bands.c.j2",
        outputs=len(matrix),
        sums=sums,
        values=values,
        counts=table(unit, "band_counts", np.count_nonzero(matrix, axis=1)),
        columns=table(unit, "band_columns", columns),
        weights=unit.constant("bands", matrix[rows, columns].astype(np.float32)),
    )
