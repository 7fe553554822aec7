"""The self-test on QEMU with SysTick, and `run --measured` on its log."""

import json
import re
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from conftest import ROOT
from variable_models import wake_word

from tvm_cmsis_ext import api, cli
from tvm_cmsis_ext.errors import Error
from tvm_cmsis_ext.targets.board_log import read_log
from tvm_cmsis_ext.targets.runner import execute
from tvm_cmsis_ext.targets.toolchain import Toolchain
from tvm_cmsis_ext.testing import Network, load_bytes

pytestmark = pytest.mark.relax
DIGITS = ROOT / "examples/digits/digits.tflite"
TICKS_AN_INSTRUCTION = 32e-9 * 32e6  # under -icount 5, at the clock of QEMU's Corstone-300


def board_output(folder):
    """Builds the example around the model in `folder`/digits. Gives its exit status and what it prints."""
    configure = ["cmake", "-S", ROOT / "examples/firmware", "-B", folder, "--toolchain", "cortex-m55.cmake"]
    subprocess.run(configure, check=True, capture_output=True)
    done = subprocess.run(
        ["cmake", "--build", folder, "--target", "self-test"], capture_output=True, text=True
    )
    return done.returncode, done.stdout + done.stderr


@pytest.fixture(scope="module")
def board(tmp_path_factory):
    folder = tmp_path_factory.mktemp("board")
    program = api.compile(DIGITS, output=folder / "digits", name="digits", ram="min", self_test=True)
    status, log = board_output(folder)
    assert status == 0 and "PASSED" in log, log
    return program, log


@pytest.fixture
def read(board, tmp_path):
    def read(log, encoding="latin-1"):
        (tmp_path / "board.log").write_bytes(log.encode(encoding))
        return read_log(tmp_path / "board.log", board[0])

    return read


def test_the_measured_cycles_stand_beside_the_estimate(board, tmp_path, capsys):
    (tmp_path / "board.log").write_text(board[1])
    command = ["run", str(DIGITS), "--ram", "min", "--measured", str(tmp_path / "board.log")]
    assert cli.main([*command, "--json", "--report", str(tmp_path / "page.html")]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert max(layer["calls"] for layer in facts["layers"]) > 1
    for cost in (*facts["layers"], facts):
        ticks = cost["instructions"] * TICKS_AN_INSTRUCTION
        assert cost["measured_cycles"] == pytest.approx(ticks, rel=0.05, abs=60 * cost.get("calls", 1))
    assert facts["stack_bytes"] <= facts["measured_stack_bytes"] < facts["stack_bound_bytes"]
    assert cli.main(command) == 0
    for shown in (capsys.readouterr().out, (tmp_path / "page.html").read_text()):
        assert f"{facts['layers'][0]['measured_cycles']:,}" in shown


def test_a_wrong_weight_fails_on_the_board_and_in_the_run(board, tmp_path, capsys):
    source = board[0].files["digits.c"]
    zeroed = re.sub(r"(digits_weights_0\[\d+\][^=]*= \{)[^}]*", r"\g<1>0", source)
    assert zeroed != source
    replace(board[0], files=board[0].files | {"digits.c": zeroed}).write(tmp_path / "digits")
    status, log = board_output(tmp_path)
    assert status and "FAILED" in log
    (tmp_path / "board.log").write_text(log)
    assert cli.main(["run", str(DIGITS), "--ram", "min", "--measured", str(tmp_path / "board.log")]) == 1
    assert "self-test FAILED" in capsys.readouterr().out


@pytest.mark.parametrize("dtype", ["float32", "int16"])
def test_a_model_of_several_tensors_passes(dtype, tmp_path):
    net = Network(0, dtype=dtype)
    x, y = net.dense(net.input((1, 40)), 9), net.input((1, 9))
    module = load_bytes(net.build(net.binary("ADD", x, y), net.unary("TANH", x)))
    api.compile(module, output=tmp_path / "digits", name="digits", self_test=True)
    status, log = board_output(tmp_path)
    assert status == 0, log


@pytest.mark.parametrize("kind", ["variables", "stream"])
def test_a_stateful_model_passes_unless_it_forgets(kind, tmp_path):
    net = Network(0)
    windowed = net.build(net.dense(net.reshape(net.conv(net.input((1, 9, 1, 4)), 4, (3, 1)), (1, 36)), 8))
    model, options = (wake_word(), {}) if kind == "variables" else (windowed, {"stream": 1})
    program = api.compile(
        load_bytes(model), output=tmp_path / "digits", name="digits", self_test=True, **options
    )
    status, log = board_output(tmp_path)
    assert status == 0 and "PASSED" in log, log
    load = "digits_load_sample(arena, sample);"
    forgetful = program.files["digits_self_test.c"].replace(load, f"digits_init(arena), {load}")
    replace(program, files=program.files | {"digits_self_test.c": forgetful}).write(tmp_path / "digits")
    status, log = board_output(tmp_path)
    assert status and "FAILED" in log


def test_it_builds_cleanly_for_an_m0_and_leaves_the_run_within_its_stack():
    run = api.run(DIGITS, "cortex-m0", ram="min", profile=False)
    program = api.compile(DIGITS, "cortex-m0", ram="min", self_test=True)
    strict = Toolchain(optimization="0", flags=("-std=c99", "-Wall", "-Wextra", "-Werror"))
    execution = execute(program, [run.inputs[0][None]], strict)
    np.testing.assert_array_equal(execution.outputs[0][0], run.outputs[0])
    assert execution.stack_bytes <= program.stack_bytes


@pytest.mark.parametrize(
    "options",
    [
        {"part": "stm32h743", "ram": {"dtcm": 512, "axi": 400_000}},
        {"part": "rp2040", "cores": 2},
        {"part": "rp2350", "cores": 2},
    ],
)
def test_it_passes_with_banks_of_ram_and_on_two_cores(options):
    """The harness, which starts the second core and guards each bank, calls it in place of a run."""
    program = api.compile(DIGITS, name="digits", self_test=True, **options)
    banks = [f"bank{index}" for index in range(len(program.banks))]
    assert len(banks) + program.cpu.cores == 3
    files = {
        name: f"#define digits_run digits_own_run\n{program.files[name]}"
        for name in ("digits.c", "digits_self_test.c")
    }
    files["digits_self_test.c"] += f"""
        #undef digits_run
        static uint32_t no_clock(void) {{ return 0; }}
        static void no_console(const char *line) {{ (void)line; }}
        int digits_run({", ".join(f"void *{bank}" for bank in banks)}) {{
            return digits_self_test({", ".join(banks)}, no_clock, no_console);
        }}"""
    (source,) = program.graph.inputs
    inputs = [np.zeros((2, *source.shape), source.dtype)]
    execute(replace(program, files=program.files | files), inputs)
    files["digits_self_test.c"] = files["digits_self_test.c"].replace(
        "found != expected", "found == expected"
    )
    with pytest.raises(Error, match="run function returned an error"):
        execute(replace(program, files=program.files | files), inputs)


def test_a_terminals_additions_change_nothing(board, read):
    log = board[1]
    stamped = "".join(
        f"[12:00:01.5] \x1b[0;32m{line}\x1b[0m\r\r\nwifi: 3 cycles\r\n" for line in log.splitlines()
    )
    cut_short, other = log[: log.index("layer 2")], log.replace(board[0].build_id, "0" * 8)
    earlier = re.sub(r"(total|end): \d+", r"\1: 7", log)
    for variant in (stamped, log.replace("\n", "\r"), f"\xff\0{cut_short}{earlier}{log}{other}{cut_short}"):
        assert read(variant) == read(log)


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        (r".*layer 1.*", "", "'layer 1' is lost"),
        (r"total: \d", "total: ", "do not add up"),
        (r".*end: .*", "", "stops before"),
        (r"self-test \w{8}", "self-test 0123abcd", "another build"),
        (r"self-test", "", "no line of a self-test"),
    ],
)
def test_a_damaged_log_is_explained(board, read, pattern, replacement, message):
    with pytest.raises(Error, match=message):
        read(re.sub(pattern, replacement, board[1]))
