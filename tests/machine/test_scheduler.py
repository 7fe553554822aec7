"""The scheduler overlaps pipes, and moves nothing that must stay."""

import random
from contextlib import nullcontext

import numpy as np
import pytest

from tvm_cmsis_ext.codegen import program
from tvm_cmsis_ext.layers import Graph, Layer, Tensor
from tvm_cmsis_ext.machine import listing
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.core import CORES
from tvm_cmsis_ext.machine.cpu import Cpu, Isa
from tvm_cmsis_ext.machine.instruction import Lane, at, post
from tvm_cmsis_ext.machine.kernel import Kernel
from tvm_cmsis_ext.targets.runner import execute

pytestmark = pytest.mark.relax


def scheduled(emit):
    code = Routine("test", Isa.HELIUM, (), "")
    with code.reorderable():
        emit(code, *code.registers(pointer="r0", first="q0", second="q1"))
    lines = listing.spelled(listing.scheduled(code.lines, CORES["cortex-m55"]))
    return [line.split()[0].split(".")[0] for line in lines]


def test_independent_chains_interleave():
    def emit(code, pointer, first, second):
        for vector in (first, second):
            code.vadd_i32(vector, vector, vector)
        for vector in (first, second):
            code.vmul_i32(vector, vector, vector)

    assert scheduled(emit) == ["vadd", "vmul", "vadd", "vmul"]


def test_a_register_is_not_loaded_before_its_last_reader():
    def emit(code, pointer, first, second):
        code.vadd_i32(second, second, second)
        code.vadd_i32(second, second, first)
        code.vldrb_s8(first, post(pointer, 16))

    assert scheduled(emit) == ["vadd", "vadd", "vldrb"]


def test_nothing_enters_a_predicated_block():
    def emit(code, pointer, first, second):
        code.vpstt()
        code.vstrbt_8(first, post(pointer, 16))
        code.vstrbt_8(first, post(pointer, 16))
        code.vmul_i32(second, second, second)

    assert scheduled(emit) == ["vpstt", "vstrbt", "vstrbt", "vmul"]


def random_block(code, draw, words, vectors, pointer, slot):
    """Few registers, so that most instructions depend on one another."""
    for _ in range(60):
        a, b, c, d = draw.sample(words, 4)
        p, q, r = draw.sample(vectors, 3)
        even, odd = draw.choice((words[:2], words[2:4]))
        scalar = [
            [(draw.choice(("add", "orrs", "eors", "adcs", "sbc", "subs", "lsls", "sadd16", "sel")), a, b, c)],
            [(draw.choice(("adds", "eor", "orrs", "muls", "mov", "mvns", "sxtb16", "cmp")), a, b)],
            [(draw.choice(("smlad", "smlabt", "mla", "smull", "smlal", "smmlar")), a, b, c, d)],
            [draw.choice((("movt", a, 77), ("bfi", a, b, 3, 9), ("ssat", a, 12, b), ("pkhbt", a, b, c)))],
            [draw.choice((("ldr", a, post(pointer, 4)), ("ldrd", a, b, at(pointer, 8))))],
            [(draw.choice(("str", "ldr")), a, slot)],
            [("ite", "cs"), ("addcs", a, b, c), ("movcc", d, a)],
        ]
        vector = [
            [("vmov", a, b, Lane(p, 2), Lane(p, 0))],
            [("vmov", Lane(p, 3), Lane(p, 1), a, b)],
            [draw.choice((("vmov.32", a, Lane(p, 1)), ("vmov.32", Lane(p, 2), a), ("vdup.16", p, a)))],
            [(draw.choice(("vadd.i32", "vmul.i16", "veor", "vqrdmulh.s32")), p, q, r)],
            [(draw.choice(("vmla.s32", "vadd.i8", "vqrdmlash.s32")), p, q, a)],
            [(draw.choice(("vmladav.s8", "vmladava.s16")), even, p, q)],
            [
                draw.choice(
                    (("vmlaldava.s16", even, odd, p, q), ("vidup.u8", p, even, 1), ("lsll", even, odd, 3))
                )
            ],
            [draw.choice((("vqmovnt.s32", p, q), ("vldrw.u32", p, post(pointer, 4))))],
            [("vcmp.s8", "lt", p, q), ("vpste",), ("vaddt.i8", r, p, q), ("vsube.i8", r, r, p)],
        ]
        for instruction in draw.choice(scalar + vector * (code.isa is Isa.HELIUM)):
            code.emit(*instruction)


class RandomBlock(Kernel):
    """Loads registers from its input, runs a block, and stores them all."""

    name, takes_row_ranges = "random_block", False

    def __init__(self, layer, cpu):
        super().__init__(layer, cpu)
        isa = cpu.isa
        seed, is_reordered = divmod(int(layer.output.name), 2)
        code = self.code = Routine("block", isa, ("void *output", "const void *input"), "")
        output, pointer = code.registers(output="r0", input="r1")
        words = code.numbered("word", ("r2", "r3", "r4", "r5", "r6"))
        vectors = code.numbered("vector", ("q0", "q1", "q2", "q3"))
        held = vectors if isa is Isa.HELIUM else []
        code.ldm(pointer, words)
        for vector in held:
            code.vldrw_u32(vector, post(pointer, 16))
        code.emit("str", words[0], slot := code.slot())
        code.ssub16(words[0], words[1], words[2])  # these two define every flag
        code.cmp(words[3], words[4])
        with code.reorderable() if is_reordered else nullcontext():
            random_block(code, random.Random(seed), words, vectors, pointer, slot)
        for vector in held:
            code.vstrw_32(vector, post(output, 16))
        code.stm(output, words)

    def cycles(self, rows):
        return 0

    def write(self, unit):
        return f"memset(output, 0, 84);\n{unit.routine(self.code)}(output, input0);"


@pytest.mark.parametrize("cpu", ["cortex-m55", "cortex-m7", "cortex-m4"])
def test_a_reordered_block_computes_the_same_registers(cpu, monkeypatch):
    source, blocks = Tensor("input", (128,), "int32"), 80
    layers = [Layer(inputs=(source,), output=Tensor(str(n), (21,), "int32")) for n in range(2 * blocks)]
    monkeypatch.setattr(program, "kernels_for", lambda layer, cpu, _: [RandomBlock(layer, cpu)])
    built = program.generate(
        Graph((source,), tuple(each.output for each in layers), tuple(layers)), Cpu.parse(cpu)
    )
    assert built.files["model_kernels.S"].count(".thumb_func") > blocks + 30, "many blocks are reordered"

    values = np.random.default_rng(0).integers(-(2**31), 2**31, (4, 128), np.int32)
    outputs = execute(built, [values]).outputs
    np.testing.assert_array_equal(outputs[1::2], outputs[::2])
