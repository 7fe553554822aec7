"""The Helium scheduler overlaps pipes, and moves nothing that must stay."""

from tvm_cmsis_ext.codegen.assembly import Routine, post
from tvm_cmsis_ext.codegen.pipeline import overlapped
from tvm_cmsis_ext.targets.cpu import Isa


def scheduled(emit):
    code = Routine("test", Isa.HELIUM, (), "")
    with overlapped(code):
        emit(code, *code.registers(pointer="r0", first="q0", second="q1"))
    return [line.mnemonic.split(".")[0] for line in code.lines]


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
