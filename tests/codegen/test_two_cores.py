"""--cores 2 on QEMU's two Cortex-M33s, against TFLM."""

import random
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from random_layers import random_weighted_layer

import tvm_cmsis_ext
from tvm_cmsis_ext import api, frontend, passes
from tvm_cmsis_ext.checking.tflm import interpret
from tvm_cmsis_ext.codegen import program
from tvm_cmsis_ext.codegen.kernels import sharing
from tvm_cmsis_ext.codegen.kernels.sharing.turns import InTurns
from tvm_cmsis_ext.codegen.kernels.sharing.weighted import halved
from tvm_cmsis_ext.codegen.kernels.weighted.choice import every_banded_kernel
from tvm_cmsis_ext.data import samples
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.presets import find_part
from tvm_cmsis_ext.reports import summary, text
from tvm_cmsis_ext.targets.accesses import execute_watched
from tvm_cmsis_ext.targets.executable import built
from tvm_cmsis_ext.targets.runner import execute, run_samples
from tvm_cmsis_ext.targets.toolchain import Toolchain
from tvm_cmsis_ext.testing import Network, load_bytes
from tvm_cmsis_ext.testing.random_graphs import random_cnn
from tvm_cmsis_ext.testing.recurrent import lstm

pytestmark = pytest.mark.relax
STRICT = Toolchain(flags=("-Wall", "-Wextra", "-Werror"), optimization="1")


def case(model, count):
    graph = frontend.lower(load_bytes(model))
    inputs = samples.seeded(graph, count, 0).arrays
    return passes.optimize(graph), inputs, interpret(model, inputs)


def generated(graph, part, **options):
    return program.generate(graph, Cpu.parse(None, find_part(part)).with_cores(2), **options)


def assert_equal(outputs, expected):
    for index, (actual, wanted) in enumerate(zip(outputs, expected, strict=True)):
        np.testing.assert_array_equal(actual, wanted, f"output {index}")


def share_at_random(monkeypatch, seed):
    """Each layer gets one way to be shared, of a kind drawn first, whether or not it pays."""
    draw = random.Random(seed)

    def any_shared(kernels):
        kinds = {}
        for way in sharing.every_shared(kernels):
            kinds.setdefault(way.name, []).append(way)
        return [draw.choice(draw.choice(list(kinds.values())))] if kinds else kernels

    monkeypatch.setattr(sharing, "with_shared", any_shared)


@cache
def small_cnn():
    net = Network()
    x = net.conv(net.input((1, 16, 16, 3)), 16, 3, activation="RELU")
    x = net.binary("ADD", x, net.conv(net.depthwise(x, activation="RELU"), 16))
    x = net.conv(net.pool("MAX_POOL_2D", x), 24, 3, activation="RELU")
    return net.build(net.dense(net.reduce("MEAN", x, (1, 2)), 10))


@pytest.mark.parametrize(("part", "seed"), [("rp2040", 0), ("rp2350", 1)])
def test_any_way_to_share_a_weighted_layer_matches_tflm(part, seed, monkeypatch):
    net, draw = Network(seed), random.Random(seed)
    outputs = [random_weighted_layer(net, draw) for _ in range(5)]
    outputs += [net.conv(net.input((1, 3, 9, 8)), filters, 3) for filters in (9, 18)]
    outputs.append(net.conv(net.input((1, 3, 3, 40)), 21, int4=True))
    graph, inputs, expected = case(net.build(*outputs), 2)
    share_at_random(monkeypatch, seed)
    shared = generated(graph, part)
    assert {entry.kernel.name.split("_by_")[-1] for entry in shared.schedule} >= {
        "rows",
        "columns",
        "channels",
    }
    assert_equal(execute(shared, inputs, STRICT).outputs, expected)


def test_cores_that_make_one_band_together_match_tflm_and_need_no_help(monkeypatch):
    net, draw = Network(), random.Random(0)
    windows = {"kernel": 3}, {"kernel": 5}, {"kernel": 3, "dilation": (1, 2)}, {"kernel": (2, 4), "stride": 2}
    outputs = [
        net.conv(net.input((1, 10, 13, channels)), filters, padding=padding, **window)
        for window in windows
        for channels, filters, padding in ((9, 11, "SAME"), (16, 8, "VALID"), (24, 18, "SAME"))
    ]
    graph, inputs, expected = case(net.build(*outputs), 2)

    def in_turns(layer, cpu, _):
        forms = {}
        for half in filter(InTurns.suits, halved(every_banded_kernel(layer, cpu))):
            forms.setdefault((half.name, half.band.turns), []).append(half)
        return [InTurns(draw.choice(draw.choice(list(forms.values()))), cpu)]

    monkeypatch.setattr(program, "kernels_for", in_turns)
    shared = generated(graph, "rp2350")
    forms = {(entry.kernel.kernel.name, entry.kernel.band.turns) for entry in shared.schedule}
    assert forms == {("dsp_conv_s8", 2), ("dsp_winograd_s8", 2), ("dsp_winograd_s8", 3)}
    assert_equal(execute(shared, inputs, STRICT).outputs, expected)
    alone = execute_watched(shared, inputs, Toolchain(optimization="0"))
    assert_equal(alone.outputs, expected)
    assert alone.stack_bytes <= shared.stack_bytes


def test_a_run_whose_second_core_never_comes_finishes_within_its_arena(monkeypatch):
    graph, inputs, expected = case(random_cnn(3), 2)
    share_at_random(monkeypatch, 3)
    alone = execute_watched(shared := generated(graph, "rp2040", ram="min"), inputs)  # which starts one core
    assert any(entry.calls > 1 and entry.kernel.is_shared for entry in shared.schedule)
    assert_equal(alone.outputs, expected)
    assert alone.stack_bytes <= shared.stack_bytes


@pytest.mark.parametrize("part", ["rp2040", "rp2350"])
def test_delays_and_interrupts_on_either_core_change_nothing(part, monkeypatch):
    graph, inputs, expected = case(small_cnn(), 12)
    share_at_random(monkeypatch, 0)
    hooks = Path(__file__).with_name("two_cores_hooks.h").read_text()
    with built(generated(graph, part, ram="min"), None, hooks) as executable:
        seen = np.zeros(4, int)
        for _ in range(20):  # a busy machine may not give both of QEMU's threads a turn at once
            assert_equal(run_samples(executable, inputs).outputs, expected)
            seen += np.fromfile(executable.folder / "layers.bin", "<u4")[-4:]
            if seen.all():
                break
    assert seen.all(), "each core must have done second shares, and been interrupted"


def test_a_recurrent_model_shares_its_layers_and_keeps_its_state(monkeypatch):
    net = Network()
    graph, inputs, expected = case(net.build(lstm(net, net.input((1, 5, 12)), 16)), 4)
    share_at_random(monkeypatch, 0)
    shared = generated(graph, "rp2350")
    assert any(entry.kernel.name == "loop" and entry.kernel.takes_mailbox for entry in shared.schedule)
    assert_equal(execute(shared, inputs, STRICT).outputs, expected)


def test_soft_floats_on_one_vector_are_shared_and_give_the_same_bits():
    net = Network(dtype="float32")
    x = net.unary("TANH", net.dense(net.input((1, 20)), 14))
    module = net.module(net.unary("LOGISTIC", net.dense(net.binary("MUL", x, net.input((1, 1))), 7)))
    one, two = (api.run(module, part="rp2040", cores=cores, samples=3) for cores in (1, 2))
    assert_equal(two.outputs, one.outputs)
    ways = [entry.kernel.name.partition("_by_")[2] for entry in two.program.schedule]
    assert ways == ["channels", "values", "channels", ""], "an odd number of values has no halves"


def test_weights_that_would_crowd_the_code_out_of_the_cache_are_fetched_about_once():
    net = Network()
    module = net.module(net.conv(net.input((1, 7, 7, 36)), 36, 3, activation="RELU"))
    run = api.run(module, part="rp2350", cores=2, ram="7k")
    once = run.program.cpu.part.constants.stalls(run.program.constant_bytes)
    assert run.profile.stalls.constants < 1.2 * once


def test_the_ram_allowed_is_reckoned_from_the_default_for_one_core():
    net = Network(3)
    x = net.input((1, 1, 100, 3))
    for width in (8, 24, 48):
        x = net.pool("MAX_POOL_2D", net.conv(x, width, (1, 3), activation="RELU"), (1, 2))
    module = net.module(net.reduce("MEAN", x, (1, 2)))
    one, two = (api.compile(module, part="rp2040", cores=cores) for cores in (1, 2))
    assert two.arena_bytes <= one.arena_bytes + 320 and two.estimated_cycles < 0.7 * one.estimated_cycles


def test_the_profile_and_the_estimate_show_the_gain_within_the_ram_allowed():
    module = load_bytes(small_cnn())
    one, two = (api.run(module, part="rp2040", cores=cores, ram="10k") for cores in (1, 2))
    assert_equal(two.outputs, one.outputs)
    assert 1.7 < one.profile.cycles / two.profile.cycles < 2
    assert 0.9 < two.program.estimated_cycles / two.profile.cycles < 1.15
    alone, shared = (next(plan for plan in run.program.front if plan.is_default) for run in (one, two))
    assert shared.ram_bytes <= 1.25 * alone.ram_bytes
    assert two.profile.second_core_cycles > 0.8 * (two.profile.cycles - sum(two.profile.stalls))
    assert sum(two.profile.stalls) > 0.9 * sum(one.profile.stalls), "one cache fetches each byte for both"
    assert "mps2-an521" in (report := text.run(summary.of_run(two))) and "the first waits" in report
    assert "second_core" not in one.program.files["model.h"]


def test_fit_shows_one_core_and_two():
    net = Network()
    module = net.module(net.conv(net.input((1, 8, 8, 8)), 8, 3))
    rows = summary.of_fits(api.fit(module, parts=["rp2350", "nrf52840"]))["parts"]
    assert [(row["part"], row["options"]) for row in rows] == [
        ("rp2350", []),
        ("rp2350", ["--cores 2"]),
        ("nrf52840", []),
    ]
    assert rows[1]["estimated_ms"] < rows[0]["estimated_ms"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cpu": "cortex-m7"}, "data cache"),
        ({"cpu": "host"}, "not a Cortex-M"),
        ({"part": "nrf52840"}, "has one core"),
        ({"part": "rp2040", "cores": 3}, "not on 3"),
        ({"part": "rp2040", "kernels": "cmsis-nn"}, "generated kernels"),
    ],
)
def test_what_cannot_run_on_two_cores_is_refused(options, message):
    net = Network()
    with pytest.raises(tvm_cmsis_ext.Error, match=message):
        api.compile(net.module(net.dense(net.input((1, 4)), 4)), **{"cores": 2, **options})
