"""--format library: the header is plain C99, and the archive links with gcc, and with clang and lld."""

import shutil
from pathlib import Path

import pytest
from bare_metal import DIGITS, EXAMPLE, STRICT, boot, call, link_flags

from tvm_cmsis_ext import api
from tvm_cmsis_ext.targets.toolchain import Toolchain

pytestmark = pytest.mark.relax

MAIN = EXAMPLE / "main.c", EXAMPLE / "startup.c"


def library(folder, cpu, float_abi=None, **options):
    toolchain = Toolchain(optimization="s", float_abi=float_abi)
    return api.compile(DIGITS, cpu, folder, name="digits", format="library", toolchain=toolchain, **options)


@pytest.mark.parametrize(
    ("cpu", "float_abi"), [("cortex-m55", "hard"), ("cortex-m4", "soft"), ("cortex-m0", None)]
)
def test_gcc_links_it_and_it_needs_nothing_that_only_gcc_has(cpu, float_abi, tmp_path):
    program = library(tmp_path, cpu, float_abi)
    assert f"-mfloat-abi={float_abi or 'soft'}. */" in (tmp_path / "digits.h").read_text()
    command = Toolchain(float_abi=float_abi, flags=STRICT).compile_command(program.cpu)
    call(*command, "-I.", *link_flags(tmp_path), *MAIN, "libdigits.a", cwd=tmp_path)
    assert "The digit is 7" in boot(tmp_path / "a.out", cpu)
    attributes = call("arm-none-eabi-readelf", "-A", tmp_path / "libdigits.a")
    assert "enum_size" not in attributes and "wchar_t" not in attributes
    needed = call("arm-none-eabi-nm", "-uj", tmp_path / "libdigits.a").split()
    assert all(name.startswith(("digits", "mem", "__aeabi_")) for name in needed)


def test_clang_and_lld_link_it(clang, tmp_path):
    lld = shutil.which(clang.replace("clang", "ld.lld")) or pytest.skip("needs lld")
    program = library(tmp_path, "cortex-m55")
    call(*Toolchain(clang, flags=STRICT).compile_command(program.cpu), "-I.", "-c", *MAIN, cwd=tmp_path)
    gcc = Toolchain().link_command(program.cpu)
    system = [Path(call(*gcc, f"-print-file-name=lib{name}.a").strip()) for name in ("c", "rdimon", "gcc")]
    call(
        lld,
        "--gc-sections",
        "-T",
        EXAMPLE / "corstone-300.ld",
        "main.o",
        "startup.o",
        "libdigits.a",
        *system,
        cwd=tmp_path,
    )
    assert "The digit is 7" in boot(tmp_path / "a.out", "cortex-m55")


def test_the_header_is_plain_c99_and_the_bytes_are_the_same_each_time(tmp_path):
    program = library(tmp_path, "cortex-m4", self_test=True)
    no_extensions = "-D__attribute__=@", "-D__asm__=@", "-D__asm=@", "-ffreestanding"
    call(
        "arm-none-eabi-gcc",
        "-std=c99",
        "-pedantic",
        *STRICT,
        *no_extensions,
        "-fsyntax-only",
        tmp_path / "digits.h",
    )
    assert "digits_self_test" in call("arm-none-eabi-nm", tmp_path / "libdigits.a")
    assert library(None, "cortex-m4", self_test=True).package == program.package
