"""Real kernels in overlapped and streamed plans, against TensorFlow Lite Micro."""

import pytest

from tvm_cmsis_ext.testing import Network, assert_matches_tflm, random_cnn

pytestmark = pytest.mark.relax


@pytest.mark.parametrize("cpu", ["cortex-m55", "cortex-m4", "cortex-m0"])
def test_the_smallest_plans_are_exact_and_within_their_stack(cpu):
    streamed = 0
    for seed in range(3):
        run = assert_matches_tflm(random_cnn(len(cpu) * 100 + seed), cpu, count=2, ram="min", profile=True)
        assert run.profile.stack_bytes <= run.program.stack_bytes
        streamed += sum(entry.calls > 1 for entry in run.program.schedule)
    assert streamed > 6


def test_an_inverted_residual_never_holds_its_expansion():
    net = Network(0)
    x = net.conv(net.input((1, 32, 16, 1)), 8, 3)
    wide = net.depthwise(net.conv(x, 48, activation="RELU6"), activation="RELU6")
    model = net.build(net.reduce("MEAN", net.binary("ADD", x, net.conv(wide, 8)), (1, 2)))
    limit = wide.sample.size // 2
    program = assert_matches_tflm(model, "cortex-m55", ram=limit).program
    assert program.arena_bytes + program.stack_bytes <= limit


def test_a_layer_that_computes_four_rows_at_once_waits_for_them():
    net = Network(0)
    x = net.input((1, 32, 32, 16))
    model = net.build(net.binary("ADD", x, net.conv(net.conv(x, 16, 3, activation="RELU"), 16, 3)))
    schedule = assert_matches_tflm(model, "cortex-m4", ram="40k").program.schedule
    assert [(entry.kernel.name, entry.calls) for entry in schedule[:2]] == [("dsp_winograd_s8", 8)] * 2
