"""--format loadable: one firmware runs any model at any address, and refuses each kind of bad file."""

import ctypes
import struct
import subprocess
import zlib
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from bare_metal import EXAMPLE, STRICT, boot, call, link_flags
from variable_models import wake_word

from tvm_cmsis_ext import api
from tvm_cmsis_ext.checking.tflm import interpret
from tvm_cmsis_ext.data import samples
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.packages.loadable import Feature, Loadable
from tvm_cmsis_ext.packages.relocatable import soft_float
from tvm_cmsis_ext.targets.toolchain import SANITIZERS, Toolchain
from tvm_cmsis_ext.testing import Network, load_bytes

pytestmark = pytest.mark.relax
HERE = Path(__file__).parent
VERSION_1 = (HERE / "version_1.bin").read_bytes()  # a dense layer for an M0: never regenerate it
OK, MISALIGNED, NOT_A_MODEL, OTHER_VERSION, CUT_SHORT, DAMAGED, MALFORMED, WRONG_CPU, ARENA, STACK = range(10)
SLOT = 0x21200000


def image():
    net = Network(1)
    x = net.depthwise(net.conv(net.input((1, 12, 10, 3)), 16, 3, activation="RELU"))
    return net.build(net.softmax(net.dense(net.pool("MAX_POOL_2D", x), 5)), net.reduce("MEAN", x, (1, 2)))


def floats():
    net = Network(2, "float32")
    return net.build(net.softmax(net.dense(net.pool("MAX_POOL_2D", net.input((1, 4, 4, 8))), 6)))


@cache
def loadable(model, cpu, self_test=False):
    return api.compile(load_bytes(model()), cpu, format="loadable", self_test=self_test)


def write_loader(folder):
    for name, text in Loadable(Cpu.parse("cortex-m0")).loader().items():
        (folder / name).write_text(text)


@pytest.fixture(scope="module")
def firmware(tmp_path_factory):
    """Runs a file on one firmware, which is built once for an M0 and so starts on every board."""
    folder = tmp_path_factory.mktemp("firmware")
    write_loader(folder)
    sources = HERE / "loading_firmware.c", EXAMPLE / "startup.c", "tvm_cmsis_loader.c"
    command = Toolchain(flags=STRICT).compile_command(Cpu.parse("cortex-m0"))
    call(*command, "-I.", *link_flags(folder), *sources, cwd=folder)

    def run(file, core="cortex-m55", address=SLOT, inputs=b"", count=0):
        for name, data in {
            "model.bin": file,
            "in.bin": inputs,
            "job.txt": b"%x %d" % (address, count),
        }.items():
            (folder / name).write_bytes(data)
        status, *words = boot(folder / "a.out", core).split()
        return (int(status), *words), b"" if int(status) else (folder / "out.bin").read_bytes()

    return run


@pytest.mark.parametrize(
    ("model", "cpu", "board", "address"),
    [
        (image, "cortex-m55", "cortex-m55", 0x60000020),  # external memory
        (image, "cortex-m55", "cortex-m55", 0x00010000),  # ITCM
        (image, "cortex-m4", "cortex-m55", 0x21300060),
        (image, "cortex-m4", "cortex-m4", 0x00100020),
        (image, "cortex-m0", "cortex-m3", 0x20200000),
        pytest.param(wake_word, "cortex-m3", "cortex-m4", SLOT, marks=pytest.mark.relax),
        pytest.param(floats, "cortex-m55", "cortex-m55", SLOT + 32, marks=pytest.mark.relax),
        pytest.param(floats, "cortex-m4", "cortex-m4", SLOT + 64, marks=pytest.mark.relax),
        pytest.param(floats, "cortex-m0", "cortex-m3", SLOT + 96, marks=pytest.mark.relax),
    ],
)
def test_one_firmware_runs_any_model_at_any_address(firmware, model, cpu, board, address):
    program = loadable(model, cpu)
    inputs = samples.seeded(program.graph, 4, 0).arrays
    raw = samples.to_raw(inputs, program.graph.inputs)
    printed, written = firmware(program.package["model.bin"], board, address, raw, 4)
    assert printed[:2] == (OK, "-2")
    outputs = samples.from_raw(written, program.graph.outputs)
    for found, expected in zip(outputs, interpret(model(), inputs), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4 if model is floats else 0)


def test_the_header_describes_each_tensor_and_the_self_test_runs(firmware):
    program = loadable(image, "cortex-m55", self_test=True)
    (x,), (_, mean) = program.graph.inputs, program.graph.outputs
    assert firmware(program.package["model.bin"])[0] == (
        OK,
        "0",
        f"11:2:{x.zero_point}:{int(x.scale * 65536)},1,12,10,3",
        "11:0:-128:256,1,6,5,5",
        f"11:0:{mean.zero_point}:{int(mean.scale * 65536)},{','.join(map(str, mean.shape))}",
    )


def test_a_version_1_file_still_runs(firmware):
    inputs = np.arange(-128, 128, 8, np.int8).reshape(4, 1, 8)
    printed, written = firmware(VERSION_1, "cortex-m3", inputs=inputs.tobytes(), count=4)
    assert printed[0] == OK and written.hex() == "0b7c7fc50b4277e90c07120c0dcdae2f"  # TFLM's


def with_word(index, value, file=VERSION_1):
    """A file with one word of its header changed, and the checksum that the specification gives."""
    rest = file[16 : 4 * index] + struct.pack("<I", value) + file[4 * index + 4 :]
    return file[:12] + struct.pack("<I", zlib.crc32(rest)) + rest


FAULTS = {
    "erased": (b"\xff" * 1000, NOT_A_MODEL),
    "a later version": (VERSION_1[:4] + b"\2" + VERSION_1[5:], OTHER_VERSION),
    "empty": (b"", CUT_SHORT),
    "a byte short": (VERSION_1[:-1], CUT_SHORT),
    "a weight changed": (VERSION_1[:-1] + bytes([VERSION_1[-1] ^ 1]), DAMAGED),
    "run outside the file": (with_word(14, len(VERSION_1) + 1 | 1), MALFORMED),
    "an unknown feature": (with_word(4, 1 << 20), WRONG_CPU),
    "a large arena": (with_word(5, 16385), ARENA),
    "a deep stack": (with_word(7, 2049), STACK),
    "in a larger slot": (VERSION_1 + b"\xff" * 99, OK),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_has_its_own_error(firmware, fault):
    file, status = FAULTS[fault]
    assert firmware(file, "cortex-m3")[0][0] == status


def test_a_misaligned_file_is_refused(firmware):
    assert firmware(VERSION_1, "cortex-m3", SLOT + 16)[0] == (MISALIGNED,)


@pytest.mark.parametrize(
    ("model", "cpu", "board"),
    [
        (image, "cortex-m55", "cortex-m4"),
        (image, "cortex-m4", "cortex-m3"),
        pytest.param(floats, "cortex-m7", "cortex-m4", marks=pytest.mark.relax),
    ],
)
def test_a_file_for_a_richer_core_is_refused(firmware, model, cpu, board):
    assert firmware(loadable(model, cpu).package["model.bin"], board)[0] == (WRONG_CPU,)


def test_only_a_float_model_needs_the_fpu():
    def features(model, cpu):
        return Feature(struct.unpack_from("<I", loadable(model, cpu).package["model.bin"], 16)[0])

    dsp = Feature.DIVIDE | Feature.THUMB2 | Feature.DSP
    helium = dsp | Feature.ARMV8_1 | Feature.HELIUM
    assert [features(image, f"cortex-m{core}") for core in (0, 4, 55)] == [0, dsp, helium]
    assert [features(floats, f"cortex-m{core}") for core in (0, 4, 7, 55)] == [
        0,
        dsp | Feature.FPU,
        dsp | Feature.FPU | Feature.FPV5,
        helium | Feature.FPU | Feature.FPV5 | Feature.FLOAT_HELIUM,
    ]


def test_the_parser_is_fuzzed_under_the_sanitizers(tmp_path):
    write_loader(tmp_path)
    call("cc", "-std=c99", "-pedantic", *STRICT, "-c", "tvm_cmsis_loader.c", cwd=tmp_path)
    call("cc", "-O1", *SANITIZERS, "-I.", HERE / "fuzz_loader.c", cwd=tmp_path)
    done = subprocess.run(tmp_path / "a.out", input=VERSION_1, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert all(map(int, done.stdout.split())), "every status is reached"


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_our_products_and_quotients_are_those_of_the_hardware(dtype, tmp_path):
    f, word = {"float32": ("f", "uint32"), "float64": ("d", "uint64")}[dtype]
    (tmp_path / "all.c").write_text(
        f"{soft_float()} void all(const {word}_t *a, const {word}_t *b, {word}_t *c, int count) {{"
        f"for (; count--; a++, b++) *c++ = __aeabi_{f}mul(*a, *b), *c++ = __aeabi_{f}div(*a, *b); }}"
    )
    call("cc", "-O1", *STRICT, "-shared", "-fPIC", "all.c", "-o", "all.so", cwd=tmp_path)
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    edges = [
        0,
        0.5,
        1,
        1.5,
        2,
        3,
        1 + limits.eps,
        limits.max,
        limits.tiny,
        limits.smallest_subnormal,
        np.inf,
        np.nan,
    ]
    bits = rng.integers(0, 2**limits.bits, 300, word)
    sparse = bits & ~np.array(2 ** (limits.nmant // 2) - 1, word)  # their products have ties
    subnormal = bits[:100] >> rng.integers(limits.nexp, limits.bits, 100, word)
    values = np.concatenate(
        [np.array(edges, dtype), -np.array(edges, dtype), *(x.view(dtype) for x in (bits, sparse, subnormal))]
    )
    a, b = (each.ravel() for each in np.meshgrid(values, values))
    found = np.empty((a.size, 2), dtype)
    ctypes.CDLL(tmp_path / "all.so").all(a.ctypes, b.ctypes, found.ctypes, a.size)
    with np.errstate(all="ignore"):
        expected = np.stack([a * b, a / b], axis=1)
    assert np.all((found.view(word) == expected.view(word)) | (np.isnan(found) & np.isnan(expected)))
