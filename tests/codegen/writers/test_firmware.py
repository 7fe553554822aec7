"""The output folder in a user's build: compilers and flags, the header, the hooks, CMake and Zephyr."""

import os
import pickle
import re
import subprocess
import sys
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from bare_metal import DIGITS, EXAMPLE, STRICT, call

from tvm_cmsis_ext import api, passes
from tvm_cmsis_ext.checking.tflm import interpret
from tvm_cmsis_ext.codegen.program import generate
from tvm_cmsis_ext.data import samples
from tvm_cmsis_ext.errors import TargetError
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.targets import elf
from tvm_cmsis_ext.targets.runner import execute
from tvm_cmsis_ext.targets.toolchain import Toolchain
from tvm_cmsis_ext.testing import Network, load_bytes

pytestmark = pytest.mark.relax


@cache
def model():
    """The graph, with inputs and TFLM's outputs. It has most families of kernel, and it streams."""
    net = Network(1)
    x = net.conv(net.convert(net.input((1, 20, 10, 3), "float32"), "int8"), 8, 3, activation="RELU")
    wide = net.depthwise(net.conv(x, 21, activation="RELU6"), activation="RELU6")
    x = net.pool("MAX_POOL_2D", net.binary("ADD", x, net.conv(wide, 8, 3)))
    x = net.pad(net.transpose_conv(x, 3), [(0, 0), (1, 0), (0, 1), (1, 1)])  # their C frames are the largest
    x = net.concatenate([net.unary("TANH", x), net.pool("AVERAGE_POOL_2D", x, 3, 1, "SAME")])
    summary = net.reduce("MEAN", net.binary("MUL", x, x), (1, 2))
    file = net.build(net.softmax(net.dense(summary, 5)), summary)
    graph = passes.optimize(api.inspect(load_bytes(file)))
    inputs = samples.seeded(graph, 2, 0).arrays
    return graph, inputs, interpret(file, inputs)


@cache
def compiled(cpu, name="model", ram="min"):
    return generate(model()[0], Cpu.parse(cpu), name, ram=ram)


@pytest.mark.parametrize("optimization", "0s23")
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("cpu", ["cortex-m55", "cortex-m4", "cortex-m0"])
def test_any_flags_give_the_same_values_within_the_stack_bound(cpu, compiler, optimization, request):
    is_soft = cpu == "cortex-m0" or optimization in "s3"
    flags = [*STRICT, "-std=c99", *["-fno-omit-frame-pointer"] * (optimization != "s")]
    toolchain = Toolchain(
        compiler if compiler == "gcc" else request.getfixturevalue("clang"),
        optimization,
        float_abi="soft" if is_soft else "hard",
        flags=(*flags, *["-mfloat-abi=soft"] * is_soft),  # the harness needs softfp to switch Helium on
    )
    _, inputs, expected = model()
    execution = execute(compiled(cpu), inputs, toolchain)
    np.testing.assert_equal(execution.outputs, expected)
    assert execution.stack_bytes <= compiled(cpu).stack_bytes


def test_float_layers_give_the_same_bits_with_any_flags(clang):
    net = Network(0, "float32")
    program = api.compile(load_bytes(net.build(net.dense(net.conv(net.input((1, 5, 5, 4)), 8, 3), 20))))
    inputs = samples.seeded(program.graph, 2, 0).arrays
    toolchains = [Toolchain("gcc", "0", "soft"), *(Toolchain(cc, flags=STRICT) for cc in ("gcc", clang))]
    assert len({execute(program, inputs, each).outputs[0].tobytes() for each in toolchains}) == 1


@pytest.mark.parametrize(
    ("cpu", "flags", "missing"),
    [
        ("cortex-m55", "-mcpu=cortex-m4", "Helium"),
        ("cortex-m55", "-mcpu=cortex-m4 -mfloat-abi=soft", "Helium"),
        ("cortex-m55", "-mcpu=cortex-m55+nomve", "Helium"),
        ("cortex-m4", "-mcpu=cortex-m3 -mfloat-abi=soft", "the DSP extension"),
        ("cortex-m3", "-mcpu=cortex-m0 -mfloat-abi=soft", "Thumb-2"),
    ],
)
def test_a_cpu_without_the_extension_stops_the_build(cpu, flags, missing):
    with pytest.raises(TargetError, match=f"#error .*generated for {cpu} and needs {missing}"):
        execute(compiled(cpu), model()[1], Toolchain(flags=tuple(flags.split())))


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize(
    "flags", ["-mcpu=cortex-m33 -mfloat-abi=soft", "-mcpu=cortex-m33", "-mcpu=cortex-m4"]
)
def test_the_assembly_for_a_wrong_cpu_gives_one_error(compiler, flags, request, tmp_path):
    program = compiled("cortex-m55")
    program.write(tmp_path)
    toolchain = Toolchain(compiler if compiler == "gcc" else request.getfixturevalue("clang"))
    command = [*toolchain.compile_command(program.cpu), *flags.split(), "-c", "model_kernels.S"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    (error,) = re.findall(".*error: .*", done.stderr, re.IGNORECASE)
    assert done.returncode and "generated for cortex-m55 and needs Helium" in error


@pytest.mark.parametrize("source", ["model.c", "model_kernels.S"])
@pytest.mark.parametrize(("compiler", "flag"), [("gcc", "-mfdpic"), ("clang", "-frwpi")])
def test_a_reserved_r9_stops_the_build(compiler, flag, source, request, tmp_path):
    program = compiled("cortex-m4")
    program.write(tmp_path)
    toolchain = Toolchain(compiler if compiler == "gcc" else request.getfixturevalue("clang"))
    command = [*toolchain.compile_command(program.cpu), flag, "-E", source]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode and "model uses r9" in done.stderr


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_the_assembly_marks_its_stack_as_the_c_does(compiler, request, tmp_path):
    program = compiled("cortex-m4")
    program.write(tmp_path)
    toolchain = Toolchain(compiler if compiler == "gcc" else request.getfixturevalue("clang"), "0")
    call(*toolchain.compile_command(program.cpu), "-c", "model.c", "model_kernels.S", cwd=tmp_path)
    c, assembly = (call("arm-none-eabi-readelf", "-SW", path) for path in sorted(tmp_path.glob("*.o")))
    assert (".note.GNU-stack" in c) == (".note.GNU-stack" in assembly)


def test_a_model_named_m_still_links_the_maths_library(tmp_path):
    net = Network(0, "float32")
    api.compile(
        load_bytes(net.build(net.softmax(net.input((1, 5))))), "host", output=tmp_path / "m", name="m"
    )
    (tmp_path / "main.c").write_text(
        '#include "m.h"\n_Alignas(16) char arena[M_ARENA_BYTES];\nint main(void) { return m_run(arena); }\n'
    )
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.13)\nproject(app C)\nadd_subdirectory(m)\n"
        "add_executable(app main.c)\ntarget_link_libraries(app m)\n"
    )
    call("cmake", "-B", "build", cwd=tmp_path)
    call("cmake", "--build", "build", cwd=tmp_path)
    call(tmp_path / "build" / "app")


TWO_MODELS = """
#include <cassert>
#include <cstring>
#include <type_traits>
#include "small.h"
#include "fast.h"

alignas(16) static union { uint8_t small[SMALL_ARENA_BYTES], fast[FAST_ARENA_BYTES]; } arena;
static const int shape[SMALL_INPUT_0_RANK] = SMALL_INPUT_0_SHAPE;
static const float input[SMALL_INPUT_0_ELEMENTS] = {%(input)s};
static const int8_t expected[FAST_OUTPUT_1_ELEMENTS] = {%(expected)s};
static_assert(std::is_same<decltype(small_input_0(&arena)), float *>::value, "");
static_assert(SMALL_INPUT_COUNT == 1 && SMALL_OUTPUT_COUNT == 2 && SMALL_INPUT_0_BYTES == sizeof input, "");
static_assert(SMALL_OUTPUT_0_SCALE == 1.0f / 256 && -SMALL_OUTPUT_0_ZERO_POINT == 128, "");
extern "C" { int begun[SMALL_LAYER_COUNT], ended[SMALL_LAYER_COUNT]; }

int main() {
    const int calls[] = {%(calls)s};
    assert(shape[1] == 20 && shape[3] == 3);
    assert(small_init(nullptr) && small_init(arena.small + 4) && !small_init(&arena) && !fast_init(&arena));
    assert(!small_input(&arena, 1) && !small_output(&arena, -1));
    for (int turn = 0; turn < 2; turn++) {
        memcpy(small_input_0(&arena), input, sizeof input);
        assert(!small_run(&arena) && !memcmp(small_output_1(&arena), expected, sizeof expected));
        memcpy(fast_input_0(&arena), input, sizeof input);
        assert(!fast_run(&arena) && !memcmp(fast_output_1(&arena), expected, sizeof expected));
    }
    for (int i = 0; i < SMALL_LAYER_COUNT; i++) assert(begun[i] == 2 * calls[i] && ended[i] == begun[i]);
}
"""
HOOKS = """
extern int begun[SMALL_LAYER_COUNT], ended[SMALL_LAYER_COUNT];
#define SMALL_LAYER_BEGIN(layer) begun[layer]++
#define SMALL_LAYER_END(layer) ended[layer]++
"""
PROJECT = """
cmake_minimum_required(VERSION 3.13)
project(two CXX)
add_compile_options(-Wall -Wextra -Werror)
add_subdirectory("it's a 模型" small)
add_subdirectory(fast)
target_compile_definitions(small PRIVATE SMALL_CONFIG_HEADER="hooks.h")
add_executable(two main.cpp)
target_link_libraries(two small fast)
"""


def test_two_models_share_an_arena_in_a_cpp_program_with_hooks(tmp_path):
    small, (_, inputs, expected) = compiled("host", "small"), model()
    small.write(tmp_path / "it's a 模型")
    compiled("host", "fast", 10**6).write(tmp_path / "fast")
    lists = {
        "input": [f"{value.hex()}f" for value in inputs[0][0].ravel().tolist()],
        "expected": expected[1][0].ravel(),
        "calls": [entry.calls for entry in small.schedule],
    }
    (tmp_path / "main.cpp").write_text(TWO_MODELS % {k: ", ".join(map(str, v)) for k, v in lists.items()})
    (tmp_path / "it's a 模型" / "hooks.h").write_text(HOOKS)
    (tmp_path / "CMakeLists.txt").write_text(PROJECT, encoding="utf-8")
    call("cmake", "-B", "build", cwd=tmp_path)
    call("cmake", "--build", "build", cwd=tmp_path)
    call(tmp_path / "build" / "two")


def test_the_bare_metal_example_runs_its_code_from_itcm_and_its_weights_from_external_flash(tmp_path):
    program = api.compile(DIGITS, output=tmp_path / "digits", name="digits")
    call("cmake", "-S", EXAMPLE, "-B", tmp_path, "--toolchain", "cortex-m55.cmake")
    assert "The digit is 7" in call("cmake", "--build", tmp_path, "--target", "run")
    sections = call("arm-none-eabi-size", "-A", tmp_path / "firmware.elf").split()
    assert int(sections[sections.index(".weights") + 1]) >= program.constant_bytes
    symbols = [each for each in elf.symbols(tmp_path / "firmware.elf") if each.name.startswith("digits_")]
    cold = {f"digits_{name}" for name in ("init", "input", "output", "run")}
    megabytes = {(each.kind, each.address >> 20) for each in symbols if each.name not in cold}
    assert megabytes == {("t", 0), ("r", 0x280)}


ZEPHYR = """
set(ZEPHYR_CURRENT_MODULE_DIR kws)
function(zephyr_library_named name)
  message(STATUS "library ${name}")
endfunction()
function(zephyr_library_sources)
  message(STATUS "sources ${ARGN}")
endfunction()
function(zephyr_include_directories)
  message(STATUS "includes ${ARGN}")
endfunction()
include(kws/CMakeLists.txt)
"""


def test_under_zephyr_the_folder_uses_zephyrs_functions(tmp_path):
    compiled("cortex-m55", "kws").write(tmp_path / "kws")
    (tmp_path / "zephyr.cmake").write_text(ZEPHYR)
    printed = call("cmake", "-P", "zephyr.cmake", cwd=tmp_path)
    assert printed == "-- library kws\n-- sources kws.c;kws_kernels.S\n-- includes .\n"
    assert "build:\n  cmake: .\n" in (tmp_path / "kws" / "zephyr" / "module.yml").read_text()


def test_hostile_labels_stay_text():
    graph, inputs, expected = model()
    labels = [
        "*/ #error x /*",
        'a"\n#error y\r',
        "ends in \\",
        "??/",
        "模型\u202e\0\ud800",
        "*\\\n/",
        "x" * 9999,
    ]
    layers = [replace(layer, label=labels[i % len(labels)]) for i, layer in enumerate(graph.layers)]
    graph = replace(graph, layers=tuple(layers), input_labels=labels[:1], output_labels=labels[1:3])
    program = generate(graph, Cpu.parse("host"))
    assert all(text.isascii() for text in program.files.values())
    execution = execute(program, inputs, Toolchain(optimization="0", flags=(*STRICT, "-trigraphs")))
    np.testing.assert_equal(execution.outputs, expected)


REGENERATE = """
import pickle, sys
from tvm_cmsis_ext.codegen.program import generate
sys.stdout.buffer.write(pickle.dumps(generate(*pickle.load(sys.stdin.buffer), ram="min").files))
"""


@pytest.mark.parametrize("cpu", ["cortex-m55", "cortex-m4"])
def test_another_process_generates_the_same_bytes(cpu):
    done = subprocess.run(
        [sys.executable, "-c", REGENERATE],
        input=pickle.dumps((model()[0], Cpu.parse(cpu))),
        env=os.environ | {"PYTHONHASHSEED": "7", "LC_ALL": "C"},
        capture_output=True,
        check=True,
    )
    assert pickle.loads(done.stdout) == compiled(cpu).files
