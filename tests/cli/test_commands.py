"""The command line, as a user meets it."""

import json
import os
import pty
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT
from pages import Page

from tvm_cmsis_ext import api, cli, passes
from tvm_cmsis_ext.errors import Error
from tvm_cmsis_ext.layers import Conv2D
from tvm_cmsis_ext.options import parse_ram
from tvm_cmsis_ext.reports import text
from tvm_cmsis_ext.testing import Network

EXAMPLE = ROOT / "examples" / "digits"
DIGITS, IMAGES = EXAMPLE / "digits.tflite", EXAMPLE / "samples.npy"
PROCESS = [sys.executable, "-m", "tvm_cmsis_ext"]


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs a command in a scratch folder; returns what it printed, once it has ended with `status`."""
    monkeypatch.chdir(tmp_path)

    def run(*words, status=0):
        ended = cli.main([str(word) for word in words])
        printed = capsys.readouterr()
        assert ended == status, printed.err
        return json.loads(printed.out) if "--json" in words else printed.out + printed.err

    return run


def test_the_example_reads_its_digits_on_corstone_300(command):
    printed = command("run", DIGITS, "--input", IMAGES, "--check", "--clock", "400", "-o", "out.npy")
    assert np.load("out.npy").argmax(axis=-1).ravel().tolist() == list(range(10))
    for expected in ("Corstone-300", "helium_", "Est. cycles", "ms at 400 MHz", "RAM", "Flash", "index 7"):
        assert expected in printed
    assert "bit for bit" in printed


def test_a_run_adds_up(command):
    facts = command("run", DIGITS, "--cpu", "cortex-m0", "--clock", "48MHz", "--json", "--report", "r.html")
    parts = [*facts["layers"], facts["between_layers"]]
    for key in ("instructions", "estimated_cycles", "flash_bytes"):
        assert sum(part[key] for part in parts) == facts[key]
    assert sum(part["share"] for part in parts) == pytest.approx(1)
    assert facts["macs"] == 64 * (9 * 16 + 9 * 16 + 16 * 32) + 512 * 10
    assert facts["estimated_ms"] == pytest.approx(facts["estimated_cycles"] / 48_000)
    assert facts["ram_bytes"] == facts["arena_bytes"] + facts["stack_bytes"]
    assert "stands in" in facts["target"]
    assert np.shape(facts["outputs"][0]["values"]) == (1, 10)
    report = Page(Path("r.html").read_text())
    assert f"{facts['estimated_cycles']:,}" in report.text
    assert not report.attributes & {"src", "href"}


def test_compile_writes_what_it_lists(command):
    facts = command("compile", DIGITS, "-o", "out", "--name", "digits", "--ram", "4k", "--json")
    assert "digits.h" in facts["files"]
    assert all(Path("out", name).is_file() for name in facts["files"])
    assert facts["arena_bytes"] + facts["stack_bound_bytes"] <= 4096
    assert "model.h" in command("compile", DIGITS, "-o", "plain", "--cpu", "host", "--report", "r.html")
    assert "MACs by layer" in Page(Path("r.html").read_text()).text


def test_inspect_lists_the_layers(command):
    operators = [layer["operator"] for layer in command("inspect", DIGITS, "--json")["layers"]]
    assert operators[:4] == ["Conv2D", "DepthwiseConv2D", "Conv2D", "MaxPool"]
    assert f"{len(operators)} of {len(operators)} layers are offloaded" in command("inspect", DIGITS)


@pytest.mark.relax
def test_a_float_model_is_marked_and_told_to_quantize(command):
    net = Network(dtype="float32")
    y = net.dense(net.input((1, 8)), 4)
    Path("float.tflite").write_bytes(net.build(net.operator("SIN", [y], net.like(y, y.sample))))
    printed = command("run", "float.tflite", "--cpu", "cortex-m4", "--check", "--report", "r.html")
    for shown in (printed, command("inspect", "float.tflite"), Page(Path("r.html").read_text()).text):
        assert "fallback" in shown
        assert "Quantizing it" in " ".join(shown.split())


@pytest.mark.relax
@pytest.mark.parametrize("ram", [[], ["--ram", "min"]])
def test_check_names_the_first_wrong_layer(ram, command, monkeypatch):
    optimize = passes.optimize

    def spoil_the_depthwise_layer(graph, *arguments, **options):
        def spoiled(layer):
            is_chosen = isinstance(layer, Conv2D) and layer.is_depthwise
            return replace(layer, bias=layer.bias + 5000) if is_chosen else layer

        return optimize(replace(graph, layers=tuple(map(spoiled, graph.layers))), *arguments, **options)

    monkeypatch.setattr(passes, "optimize", spoil_the_depthwise_layer)
    facts = command("run", DIGITS, "--cpu", "host", "--check", "--json", *ram, status=1)
    first = facts["check"]["first_difference"]
    assert facts["layers"][first["layer"]]["operator"] == "DepthwiseConv2D"
    assert "FAILED" in text.verdict(facts["check"])


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["compile", DIGITS], 2, "required: -o"),
        (["inspect", "absent.tflite"], 1, "cannot read absent.tflite"),
        (["inspect", DIGITS, "--input-shape", "1,eight"], 2, "not a shape"),
        (["inspect", DIGITS, "--input-shape", "1x9x9x1"], 1, "(1, 9, 9, 1)"),
        (["run", DIGITS, "--cpu", "cortex-a53"], 1, "unknown CPU"),
        (["run", DIGITS, "--ram", "lots"], 1, "such as 20000, 64k"),
        (["run", DIGITS, "--clock", "0"], 2, "clock in MHz"),
        (["run", DIGITS, "--kernels", "cmsis-nn"], 1, "--include DIR and --link"),
        (["run", DIGITS, "--link", "absent.a"], 1, "absent.a does not exist"),
        (["run", DIGITS, "--input", IMAGES, "--output", IMAGES], 2, "would overwrite"),
        (["run", DIGITS, "--report", DIGITS], 2, ".html file"),
    ],
)
def test_an_error_is_one_message_in_text_or_json(words, status, message, command):
    printed = command(*words, status=status)
    assert printed.startswith("tvm-cmsis: error: ")
    assert message in printed
    assert message in command(*words, "--json", status=status)["error"]


def test_a_fault_of_our_own_shows_its_traceback_only_on_request(command, monkeypatch):
    monkeypatch.setattr(api, "inspect", lambda *_, **__: 1 / 0)
    assert "ZeroDivisionError" in command("inspect", DIGITS, status=1)
    with pytest.raises(ZeroDivisionError):
        command("inspect", DIGITS, "--traceback")


def test_ram_sizes():
    sizes = {"8000": 8000, "64k": 65536, "64 KiB": 65536, "1.5kB": 1536, "1M": 1 << 20, "MIN": "min", 9: 9}
    assert {given: parse_ram(given) for given in sizes} == sizes


def test_misspelt_kernels_are_refused():
    with pytest.raises(Error, match="unknown kernels 'cmsisnn': choose generated or cmsis-nn"):
        api.compile(DIGITS, kernels="cmsisnn")


def test_a_module_has_no_runtime_to_check_against():
    with pytest.raises(Error, match="only a TFLite, ONNX or NNEF file"):
        api.run(object(), check=True)


def test_help_loads_nothing_slow():
    done = subprocess.run(
        [sys.executable, "-Ximporttime", *PROCESS[1:], "run", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "--check" in done.stdout
    assert "argparse" in imported
    assert not imported & {"tvm", "numpy", "jinja2"}


def test_a_closed_pipe_ends_the_command_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*PROCESS, "inspect", DIGITS], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_a_terminal_shows_progress_and_ctrl_c_ends_it(tmp_path):
    screen, terminal = pty.openpty()
    words = ["run", DIGITS, "--samples", "100000"]
    process = subprocess.Popen(
        [*PROCESS, *words],
        stderr=terminal,
        env={**os.environ, "TMPDIR": tmp_path},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    )
    os.close(terminal)
    shown = b""
    while b"Building and running" not in shown:
        shown += os.read(screen, 4096)
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    while b"interrupted" not in shown:
        shown += os.read(screen, 4096)
    assert b"Traceback" not in shown
    assert list(tmp_path.iterdir()) == []
    os.close(screen)


@pytest.mark.relax
def test_a_model_with_tile_can_be_checked_though_tflm_lacks_it(command):
    net = Network()
    Path("tile.tflite").write_bytes(net.build(net.conv(net.tile(net.input((1, 3, 2, 5)), (1, 2, 3, 1)), 4)))
    assert command("run", "tile.tflite", "--cpu", "host", "--check", "--json")["check"]["passed"]
