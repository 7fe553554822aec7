"""--ram with banks, on QEMU's Corstone-300 and on the host, with guard bytes around each bank."""

import subprocess
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import tvm_cmsis_ext
from tvm_cmsis_ext import api
from tvm_cmsis_ext.checking.tflm import interpret
from tvm_cmsis_ext.data import samples
from tvm_cmsis_ext.machine.part import Bank
from tvm_cmsis_ext.machine.presets import find_part
from tvm_cmsis_ext.reports import page, summary, text
from tvm_cmsis_ext.targets.accesses import execute_watched
from tvm_cmsis_ext.targets.runner import execute
from tvm_cmsis_ext.targets.toolchain import Toolchain
from tvm_cmsis_ext.testing import Network, load_bytes
from tvm_cmsis_ext.testing.random_graphs import random_model
from tvm_cmsis_ext.testing.recurrent import lstm

pytestmark = pytest.mark.relax
WARNINGS = ("-Wall", "-Wextra", "-Werror")


@cache
def cnn():
    net = Network()
    x = net.conv(net.input((1, 24, 24, 8)), 16, 3, activation="RELU")
    x = net.binary("ADD", x, net.conv(net.depthwise(x, activation="RELU"), 16))
    return net.build(net.dense(net.pool("MAX_POOL_2D", x, 8, 8), 10, flatten=True))


@cache
def recurrent(seed=0):
    net = Network(seed)
    return net.build(lstm(net, net.input((1, 5, 12)), 16))


def assert_matches(model, program, execute, toolchain=None):
    inputs = samples.seeded(program.graph, 3, 0).arrays
    outputs = execute(program, inputs, toolchain or Toolchain(flags=WARNINGS)).outputs
    for actual, wanted in zip(outputs, interpret(model, inputs), strict=True):
        np.testing.assert_array_equal(actual, wanted)


def banks_of(program, kind):
    starts = {bank.start: bank.name for bank in program.banks}
    return {
        starts[max(at for at in starts if at <= each.offset)] for each in program.regions if each.kind == kind
    }


def test_a_quarter_of_the_arena_in_tcm_comes_within_a_tenth_of_all_of_it():
    module = load_bytes(cnn())
    whole = api.run(module, "cortex-m55")
    quarter = whole.program.arena_bytes // 4
    split = api.run(module, "cortex-m55", ram=f"dtcm={quarter},sram=400k")
    assert split.program.banks[0].size <= quarter and banks_of(split.program, "workspace") == {"dtcm"}
    assert split.profile.stalls.ram > 0 == whole.profile.stalls.ram
    assert split.profile.cycles < 1.1 * whole.profile.cycles
    np.testing.assert_array_equal(split.outputs[0], interpret(cnn(), [split.inputs[0][None]])[0][0])
    facts = summary.of_run(split)
    assert "Corstone-300" in facts["target"] and "for RAM" in text.run(facts)
    assert page.render(facts, "cnn").count('class="bank"') == 2


def test_scratch_that_the_tcm_cannot_hold_lies_in_two_banks():
    net = Network()
    model = net.build(net.conv(net.input((1, 16, 16, 16)), 16, 5, activation="RELU"))
    program = api.compile(load_bytes(model), part="stm32h743", ram="dtcm=6k,axi=400k")
    assert program.schedule[0].kernel.side_bytes and banks_of(program, "workspace") == {"dtcm", "axi"}
    assert_matches(model, program, execute_watched)


@pytest.mark.parametrize("seed", range(3))
def test_any_graph_is_right_in_three_small_banks(seed):
    module = load_bytes(model := random_model(seed, 8))
    size = api.compile(module, "host").arena_bytes
    limits = {"slow": 2 * size, "fast": size // 3, "other": size // 2}
    part = replace(
        find_part("tcm"), banks=(Bank("fast", size), Bank("other", size, 0, 1), Bank("slow", 2 * size, 0, 3))
    )
    program = api.compile(module, "host", part=part, ram=limits)
    assert [bank.name for bank in program.banks if bank.size <= limits[bank.name]] == list(limits)
    assert_matches(model, program, execute, Toolchain(flags=WARNINGS, sanitize=True, optimization="0"))


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (recurrent, {"part": "stm32h743", "ram": "dtcm=32k"}),
        (cnn, {"part": "rp2350", "cores": 2, "ram": "sram=100k"}),
    ],
)
def test_weights_run_from_what_is_spare(model, options):
    module = load_bytes(model())
    copied, usual = api.run(module, **options), api.run(module, **{**options, "ram": None})
    assert copied.profile.stalls.constants < usual.profile.stalls.constants / 2
    assert copied.program.state_bytes > copied.program.constant_bytes / 2
    assert_matches(model(), copied.program, execute if "cores" in options else execute_watched)


def test_one_arena_is_priced_in_the_fastest_bank_that_holds_it():
    net = Network()
    module, part = net.module(net.conv(net.input((1, 8, 8, 16)), 16)), find_part("stm32h743")
    slower = (Bank("dtcm", 64), Bank("psram", 1 << 20, wait_cycles=3), Bank("axi", 1 << 19, fill_cycles=12))
    parts = part, replace(part, banks=slower), replace(part, banks=slower[:2])
    runs = [api.run(module, part=each) for each in parts]
    tcm, cached, uncached = (run.profile.stalls.ram for run in runs)
    lines = runs[1].program.arena_bytes / 32
    assert tcm == 0 and 0.9 * 12 * lines <= cached <= 12 * (lines + 2) and uncached > 3 * 2 * 1024 / 4
    assert (
        runs[0].program.estimated_cycles < runs[1].program.estimated_cycles < runs[2].program.estimated_cycles
    )
    assert "int model_run(void *arena);" in runs[1].program.files["model.h"]


TWO_MODELS = """
#include <stdio.h>
#include "one/one.h"
#include "two/two.h"
#define ALIGNED __attribute__((aligned(16)))
static union { char one[ONE_ARENA_BYTES], two[TWO_ARENA_BYTES]; } scratch ALIGNED;
static char one_state[ONE_STATE_BYTES] ALIGNED, two_state[TWO_STATE_BYTES] ALIGNED;
#define STEP(name, NAME) (\\
    fread(name##_input_0(&scratch, name##_state), NAME##_INPUT_0_BYTES, 1, stdin) && \\
    !name##_run(&scratch, name##_state) && \\
    fwrite(name##_output_0(&scratch, name##_state), NAME##_OUTPUT_0_BYTES, 1, stdout))
int main(void) {
    if (one_init(&scratch, one_state) || two_init(&scratch, two_state)) return 1;
    while (STEP(one, ONE) && STEP(two, TWO)) {}
}
"""


def test_two_models_with_state_share_their_scratch(tmp_path):
    for seed, name in enumerate(("one", "two")):
        api.compile(load_bytes(recurrent(seed)), "host", tmp_path / name, name=name, ram="state")
    (tmp_path / "main.c").write_text(TWO_MODELS)
    subprocess.run(["cc", "main.c", "one/one.c", "two/two.c", "-lm"], cwd=tmp_path, check=True)
    inputs = np.random.default_rng(0).integers(-128, 128, (4, 2, 1, 5, 12), np.int8)
    done = subprocess.run([tmp_path / "a.out"], input=inputs.tobytes(), capture_output=True, check=True)
    expected = np.stack([interpret(recurrent(seed), [inputs[:, seed]])[0] for seed in range(2)], axis=1)
    assert done.stdout == expected.tobytes()


def test_a_part_file_lists_its_banks(tmp_path):
    (path := tmp_path / "board.toml").write_text(
        'cpu = "cortex-m7"\nbanks.dtcm = { bytes = "64k" }\nbanks.psram = { bytes = "8M", fill_cycles = 90 }'
    )
    part = find_part(path)
    assert part.banks == (Bank("dtcm", 65536), Bank("psram", 8 << 20, 90)) and part.ram_bytes == 8 << 20
    for wrong, message in (
        ("banks = 3", "a table for each bank"),
        ("banks.dtcm = { fill_cycles = 1 }", "needs bytes"),
        ("banks.dtcm = { bytes = 4, fill_cycles = 1, wait_cycles = 1 }", "not both"),
        ("banks.state = { bytes = 4 }", "cannot name a bank"),
    ):
        path.write_text(f'cpu = "cortex-m7"\n{wrong}')
        with pytest.raises(tvm_cmsis_ext.Error, match=message):
            find_part(path)


@pytest.mark.parametrize(
    ("ram", "message"),
    [
        ("itcm=4k", "its banks are dtcm, axi, ahb"),
        ("dtcm=1M", "has 131072 bytes"),
        ("dtcm=4k,dtcm=8k", "name each once"),
        ("dtcm=lots", "cannot read the bank"),
        ("a;b=4k", "cannot name a bank"),
        ("dtcm=64,axi=64", r"comes nearest takes dtcm=\d+,axi=\d+"),
    ],
)
def test_banks_that_will_not_do_are_refused(ram, message):
    net = Network()
    with pytest.raises(tvm_cmsis_ext.Error, match=message):
        api.compile(net.module(net.dense(net.input((1, 200)), 4)), part="stm32h743", ram=ram)


def test_an_arena_behind_the_cache_gets_kernels_whose_bands_the_cache_holds():
    net, part = Network(), find_part("stm32h743")
    module = net.module(net.depthwise(net.input((1, 28, 28, 96)), stride=2))
    in_tcm, cached = (
        api.run(module, part=replace(part, banks=banks), ram="125k").profile
        for banks in (part.banks, (Bank("dtcm", 1024), part.banks[1]))
    )
    assert in_tcm.cycles < cached.cycles < 1.35 * in_tcm.cycles


def test_a_wide_5x5_layer_keeps_its_speed_in_a_small_tcm():
    net = Network()
    module = net.module(net.conv(net.input((1, 8, 8, 48)), 48, 5, activation="RELU"))
    whole, banked = (api.run(module, part="stm32h743", ram=ram) for ram in ("24k", "dtcm=5k,axi=400k"))
    np.testing.assert_array_equal(banked.outputs[0], whole.outputs[0])
    assert banked.profile.cycles < 1.1 * whole.profile.cycles
