"""Code for one CPU, built with another's flags or started with its units off: it stops, and says why."""

import re
import subprocess
from functools import cache

import pytest

from tvm_cmsis_ext import api
from tvm_cmsis_ext.data import samples
from tvm_cmsis_ext.errors import TargetError
from tvm_cmsis_ext.targets.boards import BOARDS
from tvm_cmsis_ext.targets.runner import QEMU, execute
from tvm_cmsis_ext.targets.toolchain import Toolchain
from tvm_cmsis_ext.testing import Network, load_bytes

HARD, SOFT = "-mfloat-abi=hard", "-mfloat-abi=soft"
M4 = [f"m4 {HARD}", f"m4 -mfpu=fpv4-sp-d16 {HARD}", "m4 -mfpu=fpv4-sp-d16 -mfloat-abi=softfp"]
M7 = [f"m7 {HARD}", f"m7 -mfpu=fpv5-sp-d16 {HARD}", f"m7 -mfpu=fpv5-d16 {HARD}", f"m7 {SOFT}"]
M33 = [f"m33 {HARD}", f"m33 -mfpu=fpv5-sp-d16 {HARD}", f"m33 {SOFT}"]
M55 = [f"m55 {HARD}", f"m55 -mfpu=fpv5-d16 {HARD}", f"m55 -mfpu=fpv5-sp-d16 {HARD}", f"m55 {SOFT}"]
M55 += ["m55 -mfpu=fpv5-d16 -mfloat-abi=softfp"]
NO_FPU = [f"m55+nofp {HARD}", "m55+nofp -mfloat-abi=softfp"]
INTEGER_HELIUM = [f"m55+nomve.fp {HARD}", f"m55+nomve.fp -mfpu=fpv5-d16 {HARD}"]
# For the float code of each CPU: the flags that build it, and those that lack each extension.
BUILDS = {
    "cortex-m55": {None: M55, "floating-point Helium": INTEGER_HELIUM + NO_FPU, "Helium": M33 + M7[:1]},
    "cortex-m55+nomve.fp": {None: M55 + INTEGER_HELIUM, "an FPU": NO_FPU},
    "cortex-m33": {None: M33 + M7[:3] + M55, "an FPv5": [*M4, f"m4 {SOFT}"], "an FPU": NO_FPU},
    "cortex-m7": {None: M7 + M33 + M55, "an FPv5": M4, "an FPU": NO_FPU, "the DSP": [f"m3 {SOFT}"]},
    "cortex-m4": {None: M4 + M7 + M33[:1] + M55[:1], "an FPU": NO_FPU, "the DSP": [f"m33+nodsp {HARD}"]},
}


@cache
def pool(cpu, dtype="float32"):
    net = Network(0, dtype)
    return api.compile(load_bytes(net.build(net.pool("MAX_POOL_2D", net.input((1, 4, 4, 16))))), cpu)


@pytest.mark.relax
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("cpu", BUILDS)
def test_float_assembly_builds_or_gives_one_error(cpu, compiler, request, tmp_path):
    pool(cpu).write(tmp_path)
    command = ["arm-none-eabi-gcc"] if compiler == "gcc" else [request.getfixturevalue("clang")]
    command += ["--target=arm-none-eabi"] * (compiler == "clang") + ["-mthumb", "-c", "model_kernels.S"]
    for missing, builds in BUILDS[cpu].items():
        for flags in builds:
            words = [*command, *f"-mcpu=cortex-{flags}".split()]
            done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
            if missing is None:
                assert (done.returncode, done.stderr) == (0, ""), flags
            else:
                errors = re.findall(".*error: .*", done.stderr, re.IGNORECASE)
                assert len(errors) == 1 and f"generated for {cpu} and needs {missing}" in errors[0], flags


@pytest.mark.relax
@pytest.mark.parametrize("cpu", BUILDS)
def test_the_assembly_builds_with_no_flags(cpu, tmp_path):
    pool(cpu).write(tmp_path)
    subprocess.run(["arm-none-eabi-gcc", "-c", "model_kernels.S"], cwd=tmp_path, check=True)


def start(program, toolchain=None):
    execute(program, samples.seeded(program.graph, 1, 0)[0], toolchain)


@pytest.mark.relax
def test_init_finds_the_m4_that_the_soft_float_abi_hides(monkeypatch):
    soft = Toolchain(float_abi="soft")
    start(pool("cortex-m7"), soft)
    monkeypatch.setitem(BOARDS, "cortex-m7", BOARDS["cortex-m4"])
    with pytest.raises(TargetError, match="init function returned an error"):
        start(pool("cortex-m7"), soft)


SWITCHED_OFF = """
#include "model.h"
static char arena[MODEL_ARENA_BYTES] __attribute__((aligned(16)));
void reset(void) {
    const int block[] = {0x20026, model_init(arena)}; /* semihosting's exit, with a status */
    __asm volatile("mov r0, 0x20; mov r1, %0; bkpt 0xab" : : "r"(block) : "r0", "r1", "memory");
}
__attribute__((section(".vectors"), used)) static void *const vectors[] = {(void *)0x20008000, reset};
"""


@pytest.mark.parametrize(
    ("cpu", "dtype"), [("cortex-m55", "int8"), pytest.param("cortex-m4", "float32", marks=pytest.mark.relax)]
)
def test_init_finds_a_unit_that_start_up_code_left_off(cpu, dtype, tmp_path):
    program = pool(cpu, dtype)
    program.write(tmp_path)
    (tmp_path / "main.c").write_text(SWITCHED_OFF)
    layout = "-Wl,--section-start=.vectors=0,-Tbss=0x20000000,--entry=reset"
    command = [*Toolchain().compile_command(program.cpu), "-nostartfiles", layout, *tmp_path.glob("*.[cS]")]
    subprocess.run(command, cwd=tmp_path, check=True)
    qemu = [QEMU, "-M", BOARDS[cpu].machine, "-display", "none", "-nic", "none", "-semihosting"]
    assert subprocess.run([*qemu, "-kernel", "a.out"], cwd=tmp_path, timeout=60).returncode == 3
