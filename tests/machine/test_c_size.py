"""What some C is said to need of libgcc, against what gcc links for it."""

import pytest

from tvm_cmsis_ext.machine.c_folding import folded
from tvm_cmsis_ext.machine.c_size import c_bytes, library_bytes
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.targets import elf
from tvm_cmsis_ext.targets.process import call
from tvm_cmsis_ext.targets.toolchain import Toolchain

HELPERS = """
static inline float squared(float x) { return x * x; }
static inline float never_called(float x) { return x / (x - 1.0f); }
"""


@pytest.mark.parametrize(
    ("cpu", "statement"),
    [
        ("cortex-m0", "reals[i] = reals[i + 8];"),
        ("cortex-m0", "reals[i] = squared(reals[2 * i + 1]);"),
        ("cortex-m0", "codes[i] = (int)(reals[i] > 3.0f ? reals[i] / reals[8] : 0.0f);"),
        ("cortex-m0", "codes[i] = codes[i] / 10 + codes[8] / 16;"),
        ("cortex-m3", "reals[i] = (float)codes[i] - reals[i] + reals[8];"),
        ("cortex-m4", "reals[i] = (float)((double)reals[i] * 0.3);"),
        ("cortex-m7", "reals[i] = (float)((double)reals[i] * 0.3);"),
    ],
)
def test_the_estimate_is_near_what_is_linked(cpu, statement, tmp_path):
    target = Cpu.parse(cpu)
    loop = f"    for (int i = 0; i < count; i++) {statement}"
    source = f"{HELPERS}void work(float *reals, int *codes, int count) {{\n{loop}\n}}\n"
    (tmp_path / "work.c").write_text(source)
    flags = "-nostartfiles", "-fno-builtin", "-Wl,--gc-sections,--entry=work"
    call(*Toolchain().compile_command(target), *flags, "work.c", "-o", "work.elf", cwd=tmp_path)
    estimate = c_bytes("work();", source, target) + library_bytes("work();", source, target)
    assert estimate == pytest.approx(elf.footprint(tmp_path / "work.elf").flash_bytes, rel=0.15, abs=60)


@pytest.mark.parametrize(
    ("body", "left"),
    [
        ("const int step = 2 * rows + 1;\nwork(step - first * 1);", "work(7 - first);"),
        ("if (rows > 4) {\n    work(0);\n}\nif (rows) work(clamp(rows, 0, 2));", "if (3) work(2);"),
        ("for (int y = 0; y < rows; y += 4) work(y);", "work(0);"),
        ("work(x - 1 + rows * 2 * y);", "work(x - 1 + 6 * y);"),
        ("int left = 2;\nwhile (left > 0) left >>= 1;", "while (left > 0) left >>= 1;"),
        ("int found = 0;\nlook(&found);\nif (found) work(1);", "if (found) work(1);"),
    ],
)
def test_constants_are_folded_and_variables_are_not(body, left):
    assert folded(body, {"rows": "3"}).splitlines()[-1].strip() == left


def test_a_users_c_may_be_recursive_and_spell_numbers_in_any_way():
    source = """
static inline int depth(int n) { return n ? depth(n / 10UL) + 1 : 0; }
void work(int *codes) {
    #pragma GCC unroll 2
    for (;;) codes[0] = depth(codes[1] / 1e3f) % 010;
    #pragma GCC unroll 0
    for (int i = 0; i < 4; i++) codes[i] = 1 / 0;
}
"""
    assert 0 < c_bytes("work();", source, Cpu.parse("cortex-m0")) < 500
