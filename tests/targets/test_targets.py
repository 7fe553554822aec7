"""The harness itself: it must run every CPU, and notice each way in which a program can go wrong."""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from itertools import combinations, pairwise

import numpy as np
import pytest
from conftest import ROOT

from tvm_cmsis_ext import api
from tvm_cmsis_ext.codegen.program import generate
from tvm_cmsis_ext.errors import TargetError
from tvm_cmsis_ext.layers import FullyConnected, Graph, Interval, Quantization, Rescale, Tensor
from tvm_cmsis_ext.machine.cpu import ISAS, SUFFIXES, Cpu, Isa
from tvm_cmsis_ext.machine.part import Bank
from tvm_cmsis_ext.planning.placement import PlacedBank
from tvm_cmsis_ext.targets.accesses import execute_watched
from tvm_cmsis_ext.targets.boards import describe_target
from tvm_cmsis_ext.targets.process import call
from tvm_cmsis_ext.targets.profile import profile
from tvm_cmsis_ext.targets.recording import record_layers
from tvm_cmsis_ext.targets.runner import execute
from tvm_cmsis_ext.targets.toolchain import Toolchain

pytestmark = pytest.mark.relax
DIGITS = ROOT / "examples" / "digits" / "digits.tflite"
SAMPLES = np.random.default_rng(0).integers(-128, 128, (3, 1, 16), dtype=np.int8)


def rotations(cpu, count=2):
    """Dense layers of one shape, each of which moves its input's values one place on."""
    tensors = [Tensor(f"t{i}", (1, 16), "int8", Quantization(1.0, 0)) for i in range(count + 1)]
    layers = tuple(
        FullyConnected(
            inputs=(source,),
            output=target,
            weights=np.roll(np.eye(16, dtype=np.int8), 1, axis=0),
            bias=np.zeros(16, np.int32),
            rescale=Rescale(np.array([1 << 30]), np.array([1])),
            activation=Interval(-128, 127),
        )
        for source, target in pairwise(tensors)
    )
    return generate(Graph((tensors[0],), (tensors[-1],), layers), Cpu.parse(cpu))


def handwritten(cpu, run, init="return 0;", arena_bytes=32):
    """A program with these C statements in place of a model's."""
    header = f"""#define MODEL_ARENA_BYTES {arena_bytes}
        int model_init(void *), model_run(void *);
        void *model_input(void *, int), *model_output(void *, int);"""
    source = f"""const unsigned char table[12] = {{1, 2, 3}};
        int model_init(void *memory) {{ {init} }}
        void *model_input(void *memory, int index) {{ return memory; }}
        void *model_output(void *memory, int index) {{ return (char *)memory + 16; }}
        int model_run(void *memory) {{ volatile char *arena = memory; {run}; return 0; }}"""
    return replace(
        rotations("host", 1),
        cpu=Cpu.parse(cpu),
        files={"model.h": header, "model.c": source},
        banks=(PlacedBank(Bank("arena", arena_bytes), 0, arena_bytes),),
    )


def assembly(*lines):
    text = "; ".join(lines)
    return f'__asm volatile("{text}" :: "r"(arena), "r"(table) : "r2", "r3", "memory")'


VARIANTS = ["m55+nomve", "m55+nodsp", "m33+nodsp", "m52+nomve.fp", "m55+nofp", "m4f", "m4+nofp"]


@pytest.mark.parametrize("cpu", [*ISAS, *(f"cortex-{variant}" for variant in VARIANTS)])
def test_every_cpu_runs_many_samples(cpu):
    [output] = execute(rotations(cpu), [SAMPLES]).outputs
    np.testing.assert_array_equal(output, np.roll(SAMPLES, 2, axis=-1))


@pytest.mark.parametrize("core", [core for core in ISAS if core != "host"])
def test_a_cpu_has_the_extensions_that_gcc_gives_it(core):
    suffixes = [f"+{name}" for name, suffix in SUFFIXES.items() if core in suffix.cores]
    for chosen in [(), *combinations(suffixes, 1), *combinations(suffixes, 2)]:
        cpu = Cpu.parse(core + "".join(chosen))
        text = call(*Toolchain(float_abi="softfp").link_command(cpu), "-dM", "-E", "-xc", "-")
        macros = dict(re.findall(r"#define __ARM_(\w+) (.*)", text))
        assert cpu.has_fpu == ("FP" in macros), cpu
        assert cpu.has_float_helium == (macros.get("FEATURE_MVE") == "3"), cpu
        assert (cpu.isa is Isa.HELIUM) == ("FEATURE_MVE" in macros), cpu
        assert (cpu.isa in (Isa.HELIUM, Isa.DSP)) == ("FEATURE_DSP" in macros), cpu


def test_a_stand_in_board_is_named():
    assert "cortex-m3 stands in for the cortex-m0" in describe_target(Cpu.parse("cortex-m0"))
    assert "cortex-m55 stands in for the cortex-m85" in describe_target(Cpu.parse("cortex-m85"))
    assert describe_target(Cpu.parse("cortex-m55")) == "Corstone-300 (QEMU mps3-an547)"


def test_the_arena_starts_full_of_garbage():
    [output] = execute(handwritten("host", ""), [SAMPLES]).outputs
    assert len(np.unique(output[0])) > 8


@pytest.mark.parametrize(
    ("cpu", "run", "message"),
    [
        ("host", "arena[32] = 0", "wrote outside its arena"),
        ("cortex-m4", "arena[-1] = 0", "wrote outside its arena"),
        ("cortex-m4", "return 1", "run function returned an error"),
        ("cortex-m55", "__builtin_trap()", "CPU fault in model_run: an undefined instruction"),
        ("cortex-m0", assembly("add r2, %0, #1", "ldr r2, [r2]"), "CPU fault in model_run: an unaligned"),
        ("cortex-m23", assembly("add r2, %0, #1", "ldr r2, [r2]"), "CPU fault in model_run: an unaligned"),
        ("host", "__builtin_trap()", "the model stopped"),
        ("cortex-m4", "no such thing", "(?s)arm-none-eabi-gcc failed.*error"),
    ],
)
def test_a_failure_is_named(cpu, run, message):
    with pytest.raises(TargetError, match=message):
        execute(handwritten(cpu, run), [SAMPLES])


def test_a_failed_init_is_named():
    with pytest.raises(TargetError, match="init function"):
        execute(handwritten("host", "", init="return 2;"), [SAMPLES])


def test_a_hang_is_stopped():
    with pytest.raises(TargetError, match="hangs"):
        execute(handwritten("cortex-m55", "for (;;)"), [SAMPLES], timeout=0.5)


def test_a_model_too_big_for_the_board_is_refused():
    with pytest.raises(TargetError, match=r"too big for MPS2 AN386.*RAM.*--ram min"):
        execute(handwritten("cortex-m4", "", arena_bytes=5 << 20), [SAMPLES])


@pytest.mark.parametrize(("cpu", "package"), [("cortex-m55", "gcc-arm-none-eabi"), ("host", "gcc")])
def test_a_missing_tool_comes_with_its_install_command(cpu, package, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(TargetError, match=f"was not found.*apt-get install {package}"):
        execute(rotations(cpu), [SAMPLES])


def test_awkward_paths_reach_the_tools_as_they_are(monkeypatch, tmp_path):
    folder = tmp_path / "a b,c='d\" $(é);"
    folder.mkdir()
    (folder / "extra.h").write_text("int seven(void);")
    source = "int seven(void) { return 7; }"
    compiler = Toolchain().link_command(Cpu.parse("cortex-m4"))
    subprocess.run(
        [*compiler, "-xc", "-c", "-", "-o", folder / "extra.o"], input=source, text=True, check=True
    )
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    program = handwritten("cortex-m4", '\n#include "extra.h"\narena[16] = seven()')
    execution, _ = profile(program, [SAMPLES], Toolchain(includes=(folder,), libraries=(folder / "extra.o",)))
    assert execution.outputs[0][0, 0, 0] == 7


def test_the_stack_is_measured():
    program = handwritten("cortex-m4", "volatile char deep[1000]; deep[0] = 0")
    assert 1000 <= execute(program, [SAMPLES]).stack_bytes <= 1016


@pytest.mark.parametrize("cpu", ["cortex-m55", "cortex-m3"])
def test_layers_that_share_code_are_charged_apart(cpu):
    _, costs = profile(rotations(cpu, 3), [SAMPLES])
    first, *others = costs.layers
    for cost in others:
        assert cost.instructions == pytest.approx(first.instructions, abs=12)
        assert cost.flash_bytes < first.flash_bytes / 2
    assert first.cycles > 40 > costs.rest.instructions


def test_cores_are_priced_by_their_own_timings():
    """Ten rounds more of a load, a subtraction and a taken branch."""

    def cycles(cpu, rounds):
        loop = assembly(".syntax unified", f"movs r3, #{rounds}", "1: ldr r2, [%0]", "subs r3, #1", "bne 1b")
        return profile(handwritten(cpu, loop), [SAMPLES[:1]])[1].cycles

    for cpu, expected in {"cortex-m0": 6, "cortex-m0plus": 5, "cortex-m7": 2}.items():
        assert cycles(cpu, 20) - cycles(cpu, 10) == 10 * expected


@pytest.mark.parametrize("cpu", ["cortex-m55", "cortex-m7", "cortex-m4", "cortex-m0"])
def test_the_profile_agrees_with_the_yardstick(cpu, shared, tmp_path):
    if cpu in ("cortex-m55", "cortex-m7") and not shutil.which("llvm-mca-19"):
        pytest.skip("the yardstick prices this core with llvm-mca-19")
    run = api.run(DIGITS, cpu, samples=2, ram="min")
    run.program.write(tmp_path / "code")
    np.savez(tmp_path / "vectors.npz", input_0=run.inputs[0], output_0=run.outputs[0])
    command = [sys.executable, "-B", shared / "yardstick/yardstick.py", "code", "vectors.npz", "--cpu", cpu]
    done = subprocess.run([*command, "--board"], cwd=tmp_path, stdout=subprocess.PIPE, check=True)
    theirs = json.loads(done.stdout)
    assert theirs["wrong_values"] == 0
    assert run.profile.instructions == pytest.approx(theirs["instructions"], rel=0.002)
    assert run.profile.cycles == pytest.approx(theirs["cycles"], rel=0.15)
    assert sum(run.profile.stalls) == pytest.approx(sum(theirs["stalls"].values()), rel=0.15)
    assert run.profile.flash_bytes == pytest.approx(theirs["flash"], abs=64)
    assert run.profile.ram_bytes == pytest.approx(theirs["ram"], abs=16)


def test_each_layer_is_recorded():
    recorded = record_layers(rotations("cortex-m55"), [SAMPLES])
    np.testing.assert_array_equal(recorded, [np.roll(SAMPLES, turns, axis=-1) for turns in (1, 2)])


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["ldr r2, [%0, #29]"], "reads 4 bytes at offset 29 of an arena of 32"),
        (["vldrb.8 q0, [%0, #17]"], "reads 1 bytes at offset 32 of an arena of 32"),
        (["vmov.i8 q0, #0xA5", "vstrw.32 q0, [%0, #-16]"], "writes 4 bytes at offset -16"),
        (["vldrw.32 q0, [%1]"], "reads 4 bytes at offset 12 of table, a constant of 12"),
        (["strb r2, [%1]"], "writes 1 bytes at offset 0 of table"),
        (["push {r2}", "mov r2, sp", "pop {r3}", "ldr r3, [r2]"], "reads 4 bytes below the stack pointer"),
        (["sub sp, #16", "mov r2, sp", "add sp, #8", "str r3, [r2, #4]", "add sp, #8"], "below the stack"),
    ],
)
def test_a_stray_access_is_caught(lines, message):
    with pytest.raises(TargetError, match=f"model_run .*{re.escape(message)}"):
        execute_watched(handwritten("cortex-m55", assembly(*lines)), [SAMPLES])


@pytest.mark.parametrize(
    ("access", "offset", "alignment"),
    [
        ("vldrw.32 q0, [r2]", 2, 4),
        ("vstrw.32 q0, [r2]", 1, 4),
        ("vldrh.s32 q0, [r2]", 1, 2),
        ("vstrh.16 q0, [r2]", 3, 2),
        ("vctp.32 r2; vpst; vldrwt.32 q0, [r2]", 2, 4),
        ("vmov.i32 q1, #0; vldrw.32 q0, [r2, q1]", 2, 4),
        ("vld20.16 {q0, q1}, [r2]", 1, 2),
        ("vldr s0, [r2]", 2, 4),
        ("ldrd r2, r3, [r2]", 2, 4),
        ("ldm r2, {r2, r3}", 2, 4),
    ],
)
def test_an_access_that_silicon_needs_aligned_is_caught(access, offset, alignment):
    program = handwritten("cortex-m55", assembly(f"add r2, %0, #{offset}", access), arena_bytes=64)
    with pytest.raises(TargetError, match=f"model_run.*(needs aligned to {alignment}|an unaligned access)"):
        execute_watched(program, [SAMPLES])


def test_accesses_that_need_less_alignment_are_allowed():
    odd = ["add r2, %0, #1", "ldr r3, [r2]", "strh r3, [r2]", "vldrb.s32 q0, [r2]", "vstrb.8 q0, [r2]"]
    even = ["add r2, %0, #2", "vldrh.s32 q0, [r2]", "vstrh.16 q0, [r2]", "vld20.16 {q0, q1}, [r2]"]
    program = handwritten("cortex-m55", f"{assembly(*odd, *even)}; arena[16] = 5", arena_bytes=64)
    assert execute_watched(program, [SAMPLES]).outputs[0][0, 0, 0] == 5


def test_a_model_without_constants_is_watched():
    execution = execute_watched(handwritten("cortex-m4", "arena[16] = 5"), [SAMPLES])
    assert execution.outputs[0][0, 0, 0] == 5


def test_accesses_up_to_each_edge_are_allowed():
    edges = assembly(
        *["vldrb.8 q0, [%0, #16]", "movs r2, #12", "vctp.8 r2", "vpst", "vldrbt.8 q1, [%1]"],
        *["vpush {d8-d9}", "sub sp, #16", "mov r2, sp", "vstrw.32 q1, [r2]", "add sp, #16", "vpop {d8-d9}"],
    )
    execution = execute_watched(handwritten("cortex-m55", f"{edges}; arena[16] = 5"), [SAMPLES])
    assert execution.outputs[0][0, 0, 0] == 5


@pytest.mark.parametrize(
    ("run", "message"),
    [
        ("arena[0] = arena[32]", "AddressSanitizer"),
        ("volatile int most = 0x7FFFFFFF; most++", "runtime error"),
    ],
)
def test_the_sanitizers_are_on(run, message):
    with pytest.raises(TargetError, match=message):
        execute(handwritten("host", run), [SAMPLES], Toolchain(sanitize=True))


@pytest.mark.parametrize("cpu", ["cortex-m55", "cortex-m0", "host"])
def test_the_chosen_compiler_and_level_build_the_model(cpu, clang):
    run = "\n#if defined __clang__ && defined __OPTIMIZE_SIZE__\narena[16] = 42;\n#endif\n"
    execution = execute(handwritten(cpu, run), [SAMPLES], Toolchain(clang, "s", float_abi="soft"))
    assert execution.outputs[0][0, 0, 0] == 42
