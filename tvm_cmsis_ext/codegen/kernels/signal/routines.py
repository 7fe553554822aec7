"""The loops of a front end that visit every sample or bin, in Helium and DSP assembly."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from tvm_cmsis_ext.codegen.kernels.counted import counted
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.cpu import Isa
from tvm_cmsis_ext.machine.instruction import Register, at, post

SAMPLES_A_TURN, BINS_A_TURN = 8, 4  # 16 bytes: one vector, or four words


@contextmanager
def looped(code: Routine, stem: str, turns: int) -> Iterator[None]:
    """An innermost loop, scheduled for the core. It takes lr."""
    with counted(code, stem, turns), code.reorderable():
        yield


def _loaded_words(code: Routine, source: Register) -> list[Register]:
    words = code.numbered("pair", ("r4", "r5", "r6", "r7"))
    for word in words:
        code.ldr(word, post(source, 4))
    return words


def loudness(isa: Isa, count: int) -> Routine:
    parameters = "int32_t *peak", "const int16_t *samples"
    code = Routine(
        "loudness", isa, parameters, f"A number with the bit length of the largest of {count} magnitudes."
    )
    result, source, peak, negated, zero = code.registers(
        result="r0", source="r1", peak="r2", negated="r3", zero="r12"
    )
    code.mov(peak, 0)
    if isa is Isa.HELIUM:
        samples, peaks = code.registers(samples="q0", peaks="q1")
        code.vdup_16(peaks, peak)
        with looped(code, "samples", count // SAMPLES_A_TURN):
            code.vldrh_u16(samples, post(source, 16))
            code.vmaxa_s16(peaks, samples)
        code.vmaxv_u16(peak, peaks)
    else:
        code.mov(zero, 0)
        with looped(code, "samples", count // SAMPLES_A_TURN):
            for pair in _loaded_words(code, source):
                code.ssub16(negated, zero, pair)
                code.sel(pair, negated, pair)
                code.orr(peak, peak, pair)
        code.orr(peak, peak, peak, "lsr #16")
        code.uxth(peak, peak)
    code.emit("str", peak, at(result))
    return code


def amplify(isa: Isa, count: int) -> Routine:
    parameters = "int16_t *output", "const int16_t *samples", "int shift"
    code = Routine("amplify", isa, parameters, f"Shifts {count} samples left.")
    target, source, shift, spilled = code.registers(target="r0", source="r1", shift="r2", spilled="r3")
    if isa is Isa.HELIUM:
        samples = code.register("samples", "q0")
        with looped(code, "samples", count // SAMPLES_A_TURN):
            code.vldrh_u16(samples, post(source, 16))
            code.vshl_u16(samples, shift)
            code.vstrh_16(samples, post(target, 16))
        return code
    code.comment("The bits that a pair's lower sample would shift into its upper one.")
    code.mov(spilled, 1 << 16)
    code.lsl(spilled, spilled, shift)
    code.sub(spilled, spilled, 1 << 16)
    with looped(code, "samples", count // SAMPLES_A_TURN):
        for pair in _loaded_words(code, source):
            code.lsl(pair, pair, shift)
            code.bic(pair, pair, spilled)
            code.emit("str", pair, post(target, 4))
    return code


def squares(isa: Isa, count: int) -> Routine:
    parameters = "uint32_t *energies", "const int16_t *bins"
    code = Routine("energy", isa, parameters, f"The squared magnitudes of {count} bins.")
    target, source = code.registers(target="r0", source="r1")
    with looped(code, "bins", count // BINS_A_TURN):
        if isa is Isa.HELIUM:
            bins, real, imaginary = code.registers(bins="q0", real="q1", imaginary="q2")
            code.vldrh_u16(bins, post(source, 16))
            code.vmullb_s16(real, bins, bins)
            code.vmullt_s16(imaginary, bins, bins)
            code.vadd_i32(real, real, imaginary)
            code.vstrw_32(real, post(target, 16))
        else:
            for pair in _loaded_words(code, source):
                code.smuad(pair, pair, pair)
                code.emit("str", pair, post(target, 4))
    return code


def band_sums(widths: np.ndarray) -> Routine:
    """A filter bank in Helium. `bands` lists the first bin and the width of each."""
    parameters = "uint64_t *sums", "const uint32_t *bins", "const uint16_t *bands", "const uint16_t *weights"
    code = Routine("filter_bank", Isa.HELIUM, parameters, f"Weighs the bins of {len(widths)} bands.")
    sums, bins, bands, weights = code.registers(sums="r0", bins="r1", bands="r2", weights="r3")
    low, high, left, width = code.registers(low="r4", high="r5", left="r12", width="r7")
    bin_, weight, energies, factors = code.registers(bin="r8", weight="r6", energies="q0", factors="q1")
    with counted(code, "band", len(widths), left):
        code.ldrh(bin_, post(bands, 2))
        code.ldrh(width, post(bands, 2))
        code.movs(low, 0)
        code.movs(high, 0)
        code.add(bin_, bins, bin_, "lsl #2")
        code.mov(weight, weights)
        code.add(weights, weights, width, "lsl #1")
        with code.tail_predicated_loop("bins", width, 32, times=round(np.ceil(widths / BINS_A_TURN).mean())):
            code.vldrw_u32(energies, post(bin_, 16))
            code.vldrh_u32(factors, post(weight, 8))
            code.vmlaldava_u32(low, high, energies, factors)
        code.strd(low, high, post(sums, 8))
    return code
