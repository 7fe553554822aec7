"""The Signal operators against TFLM, in the shapes and on the cores that the table's own test leaves out."""

import json

import numpy as np
import pytest
import signal_cases as cases
from tflite_cases import Bench

from tvm_cmsis_ext import api
from tvm_cmsis_ext.checking import tflm
from tvm_cmsis_ext.cli import main
from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.targets.runner import execute
from tvm_cmsis_ext.targets.toolchain import Toolchain

pytestmark = pytest.mark.relax

# A case, the type of its input, and its arguments.
TUNED = [
    (cases.window, "int16"),
    *((cases.auto_scale, "int16", count) for count in (5, 21, 32)),
    *(
        (cases.rfft, "int16", *sizes)
        for sizes in ((32, 32), (64, 21), (256, 201), (512, 480), (8192, 7001, 1))
    ),
    *((cases.irfft, "int16", length) for length in (32, 256)),
    (cases.energy, "int16"),
    *((cases.filter_bank, "uint32", lowest) for lowest in (0, -32768)),
    (cases.square_root, "uint64"),
    (cases.spectral_subtraction, "uint32", True),
    (cases.pcan, "uint32", 20),
    (cases.log, "uint32", 64, 0),
    (cases.framer, "int16"),
    (cases.framer, "int16", 8, 2, True),
    (cases.stacker, "int16"),
    (cases.rfft, "float32", 60, 60),
]
PORTABLE = [
    *((cases.rfft, dtype, length, length) for dtype in ("int16", "int32") for length in (4, 6, 10, 400)),
    *((cases.irfft, dtype, length) for dtype in ("int16", "float32") for length in (4, 18, 100)),
    *((cases.framer, "int16", *form) for form in ((2, 3), (3, 3, True), (4, 3, True), (20, 2), (6, 3))),
    *((cases.delay, "int16", length) for length in (0, 2, 5)),
    *((cases.stacker, "int16", *form) for form in ((0, 0, 1), (2, 0, 1), (0, 2, 1), (1, 1, 3))),
    *((cases.overlap_add, "int16", 6, step) for step in (3, 4, 6)),
    (cases.energy, "int16", 23, 3, 18),
]


def built(trials):
    net, outputs = Bench(), []
    for case, dtype, *arguments in trials:
        net.start("", dtype, dtype, dtype == "int16")
        outputs += [(f"{case.__name__} {dtype} {arguments}", each) for each in case(net, *arguments)]
    return net, *zip(*outputs, strict=True)


def mismatches(trials, cpu):
    net, names, outputs = built(trials)
    toolchain = Toolchain(flags=("-Wall", "-Wextra", "-Werror"), sanitize=cpu == "host")
    run = api.run(net.module(*outputs), cpu, net.feeds, toolchain=toolchain, profile=False)
    results = zip(names, run.outputs, tflm.interpret(net.build(*outputs), net.feeds), strict=True)
    return [name for name, ours, theirs in results if not np.array_equal(ours.ravel(), theirs.ravel())]


@pytest.mark.parametrize("cpu", ["cortex-m55", "cortex-m4", "cortex-m0"])
def test_each_core_matches_tflm(cpu):
    assert mismatches(TUNED, cpu) == []


def test_an_unoptimised_transform_keeps_to_the_stack_bound():
    net, _, outputs = built([(cases.rfft, "int32")])
    program = api.compile(net.module(*outputs), cpu="cortex-m0")
    execution = execute(program, [feed[:1] for feed in net.feeds], Toolchain(optimization="0"))
    assert execution.stack_bytes <= program.stack_bytes


def test_odd_lengths_and_steps_match_tflm():
    assert mismatches(PORTABLE, "host") == []


@pytest.mark.parametrize(
    ("trial", "message"),
    [
        ((cases.rfft, "int16", 28, 28), "SignalRfft.*no prime factor above 5. Found 28"),
        ((cases.rfft, "int16", 16, 17), "no longer than the transform"),
        ((cases.energy, "int16", 8, 2, 9), "Found 2 to 9 of 8"),
        ((cases.window, "int16", (4,), 32), "shift is from 0 to 31"),
        ((cases.framer, "int16", 2, 3, True), "step of 3 exceeds its frames"),
        ((cases.stacker, "int16", 0, 1, 3), "a step of 3 for 2 frames"),
        ((cases.delay, "int16", -1), "delay_length is -1"),
        ((cases.delay, "int16", "long"), "lacks the integer option delay_length"),
        ((cases.overlap_add, "int16", 4, 5), "at most a frame's length"),
    ],
)
def test_settings_that_tflm_would_crash_on_are_refused(trial, message):
    net, _, outputs = built([trial])
    with pytest.raises(ModelError, match=message):
        net.module(*outputs)


def front_end(kept=(3, 30)):
    """From a stream of samples to features, with the energies masked as TFLM's own front end does."""
    net = Bench()
    net.start("", "int16", "int16", False)

    def then(name, inputs, *results, **options):
        return cases.added(net, name, inputs, *results, **options)

    def plain(name, inputs, size, dtype, **options):
        return net.operator(name, inputs, net.tensor(np.ones(size), dtype), **options)

    x = cases.of_any_size(net, (20,), each_run=True)
    frame, _ = then(
        "Framer", [x], ((1, 60), "int16"), ((), "bool"), frame_size=60, frame_step=20, prefill=False
    )
    (x,) = then("Window", [frame, np.int16(4096 * np.hanning(60))], ((1, 60), "int16"), shift=12)
    x = plain("RESHAPE", [x, net.integers([60])], 60, "int16")
    x, shift = then("FftAutoScale", [x], ((60,), "int16"), ((), "int32"))
    (x,) = then("Rfft", [x], ((66,), "int16"), T=cases.type_code(net), fft_length=64)
    (x,) = then("Energy", [x], ((33,), "uint32"), start_index=3, end_index=30)
    bounds = map(net.integers, ([kept[0]], [kept[1]], [1]))
    x = plain("STRIDED_SLICE", [plain("CAST", [x], 33, "int32"), *bounds], kept[1] - kept[0], "int32")
    before, after = (net.stored(np.zeros(size, np.int32)) for size in (kept[0], 33 - kept[1]))
    x = plain("CAST", [plain("CONCATENATION", [before, x, after], 33, "int32", axis=0)], 33, "uint32")
    rising, starts = np.int16([0, 512, 1024, 1536, 2048, 2560, 3072, 3584]), np.int16([0, 8, 16, 24])
    bank = [4096 - rising, rising, starts, 0 * starts, 0 * starts + 8]
    (x,) = then("FilterBank", [x, *bank], ((3,), "uint64"), num_channels=3)
    (x,) = then("FilterBankSquareRoot", [x, shift], ((3,), "uint32"))
    (x,) = then("FilterBankLog", [x], ((3,), "int16"), output_scale=64, input_correction_bits=3)
    return net, x


@pytest.mark.parametrize(("kept", "layers"), [((3, 30), 8), ((4, 30), 10)])
def test_a_front_end_passes_the_check_without_needless_layers(kept, layers, tmp_path, capsys):
    net, features = front_end(kept)
    (path := tmp_path / "front_end.tflite").write_bytes(net.build(features))
    assert main(["run", str(path), "--cpu", "host", "--check", "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["layers"]) == layers
