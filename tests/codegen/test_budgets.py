"""What is known without a run: cycles, flash, the front of plans, and the parts that a model fits."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest

from tvm_cmsis_ext import api
from tvm_cmsis_ext.cli import main
from tvm_cmsis_ext.codegen import budget
from tvm_cmsis_ext.errors import Error
from tvm_cmsis_ext.layers import Quantization
from tvm_cmsis_ext.machine.presets import presets
from tvm_cmsis_ext.reports import summary
from tvm_cmsis_ext.targets.linking import linked_flash
from tvm_cmsis_ext.testing import Network, assert_matches_tflm, load_bytes

pytestmark = pytest.mark.relax


@pytest.fixture(scope="module")
def model():
    net = Network(0)
    x = net.conv(net.input((1, 24, 24, 3)), 16, 3, activation="RELU")
    x = net.conv(net.depthwise(x, activation="RELU"), 32, activation="RELU")
    x = net.conv(net.pool("MAX_POOL_2D", x, 2), 24, 3, activation="RELU")
    return net.build(net.dense(net.reduce("MEAN", x, (1, 2)), 4))


@pytest.fixture
def command(model, tmp_path, capsys):
    (tmp_path / "model.tflite").write_bytes(model)

    def call(name, *options):
        status = main([name, str(tmp_path / "model.tflite"), *map(str, options)])
        printed = capsys.readouterr().out
        return status, json.loads(printed) if "--json" in options else printed

    return call


@pytest.mark.parametrize(
    ("cpu", "ram"),
    [
        ("cortex-m55", None),
        ("cortex-m7", "min"),
        ("cortex-m4", None),
        ("cortex-m4", "min"),
        ("cortex-m0", "1M"),
    ],
)
def test_the_estimates_are_near_the_profile(model, cpu, ram):
    run = api.run(load_bytes(model), cpu, ram=ram)
    program, profile = run.program, run.profile
    assert program.estimated_cycles == pytest.approx(profile.cycles, rel=0.1)
    for entry, cost in zip(program.schedule, profile.layers, strict=True):
        assert entry.estimated_cycles == pytest.approx(cost.cycles, rel=0.2, abs=0.02 * profile.cycles)
    assert program.flash_bytes == pytest.approx(profile.flash_bytes, rel=0.1)


def test_the_flash_of_layers_that_two_cores_share_is_counted(model):
    program = api.compile(load_bytes(model), part="rp2040", cores=2)
    assert 0.98 <= program.flash_bytes / linked_flash(program) <= 1.2


def test_a_flash_budget_is_met_or_the_least_is_named(model):
    usual = api.compile(load_bytes(model), "cortex-m4")
    with pytest.raises(Error, match="does not fit in 1024 bytes of flash") as refusal:
        api.compile(load_bytes(model), "cortex-m4", flash="1k")
    least = int(re.search(r"fits in is (\d+)", str(refusal.value))[1])
    assert least < usual.flash_bytes
    assert assert_matches_tflm(model, "cortex-m4", flash=least).program.flash_bytes <= least
    assert api.compile(load_bytes(model), "cortex-m4", flash=usual.flash_bytes).files == usual.files


def test_both_budgets_hold_together(model):
    usual = api.compile(load_bytes(model))
    program = api.compile(load_bytes(model), ram=usual.ram_bytes, flash=usual.flash_bytes - 1)
    assert program.ram_bytes <= usual.ram_bytes and program.flash_bytes < usual.flash_bytes


@pytest.mark.parametrize("cpu", ["cortex-m0", "cortex-m4"])
def test_a_model_links_within_its_budget_whatever_the_estimate_misses(cpu, monkeypatch):
    net = Network(0, "float32")
    module = net.module(net.softmax(net.dense(net.input((1, 12)), 5)))
    linked = api.run(module, cpu).profile.flash_bytes
    monkeypatch.setattr(budget, "flash_bytes", lambda sources: int(0.7 * linked))
    with pytest.raises(Error, match="does not fit") as refusal:
        api.compile(module, cpu, flash=linked - 200)
    least = int(re.search(r"fits in is (\d+)", str(refusal.value))[1])
    assert api.run(module, cpu, flash=least).profile.flash_bytes <= least <= linked + 100


def test_without_the_compiler_a_budget_keeps_a_margin(model, monkeypatch):
    usual = api.compile(load_bytes(model))
    monkeypatch.setenv("PATH", "")
    assert api.compile(load_bytes(model), flash=usual.flash_bytes).flash_bytes < usual.flash_bytes - 768


@pytest.fixture(scope="module")
def thinned():
    """Its hidden layer is all zeros for an input of -128, and has none for one of 127."""
    net = Network(0)
    x = net.input((1, 8), quantization=Quantization(1 / 128, 0))
    hidden = net.dense(x, 256, "RELU", codes=np.full((256, 8), 99), bias=False)
    return net.module(net.dense(hidden, 128))


@pytest.mark.parametrize("cpu", ["cortex-m0", "cortex-m4", "cortex-m55"])
def test_the_worst_cycles_are_those_of_an_input_without_zeros(thinned, cpu):
    best, worst = (api.run(thinned, cpu, np.full((1, 8), code, np.int8), ram="1M") for code in (-128, 127))
    assert best.profile.cycles < worst.program.estimated_cycles < 0.85 * worst.profile.cycles
    assert worst.program.worst_cycles == pytest.approx(worst.profile.cycles, rel=0.08)
    assert f"{worst.program.worst_cycles:,} cycles" in " ".join(summary.of_run(best)["advice"])


@pytest.mark.parametrize("cpu", ["cortex-m0", "cortex-m55"])
def test_a_detectors_worst_cycles_cover_boxes_that_all_overlap(cpu):
    net, boxes = Network(0, "float32"), 40
    inputs = [net.input((1, boxes, 4)), net.input((1, boxes, 3)), net.stored(np.ones((boxes, 4), np.float32))]
    outputs = [net.tensor(np.zeros(shape), "float32") for shape in ((1, 3, 4), (1, 3), (1, 3), (1,))]
    net.custom(
        "TFLite_Detection_PostProcess", inputs, *outputs, max_detections=3, max_classes_per_detection=1,
        num_classes=2, nms_score_threshold=0.3, nms_iou_threshold=0.5,
        y_scale=10.0, x_scale=10.0, h_scale=5.0, w_scale=5.0,
    )  # fmt: skip
    alike = [net.rng.uniform(0.4, 0.6, each.shape).astype(np.float32) for each in inputs[:2]]
    run = api.run(net.module(*outputs), cpu, alike)
    assert 2 * run.program.estimated_cycles < run.profile.cycles <= run.program.worst_cycles
    assert run.program.worst_cycles < 1.5 * run.profile.cycles


def test_a_deadline_is_judged_by_the_worst_input(thinned):
    (usual,) = api.fit(thinned, parts=["rp2040"], cores=1)
    deadlines = 1.1 * usual.estimated_ms, usual.worst_ms
    assert [api.fit(thinned, ms, ["rp2040"], cores=1)[0].lacks for ms in deadlines] == [["time"], []]


def test_fit_prints_each_part_before_it_starts_the_next(command, monkeypatch, capsys):
    printed, fit_part = [], api.fit_part
    monkeypatch.setattr(
        api, "fit_part", lambda *each: printed.append(capsys.readouterr().out) or fit_part(*each)
    )
    assert "apollo510" in command("fit", "--part", "ra8m1", "--part", "apollo510")[1]
    assert printed[0] == "" and re.fullmatch(r"Part .*\nra8m1 .* yes\n", printed[1])


def test_another_process_finds_the_same_fit(model, monkeypatch):
    alone = api.fit(load_bytes(model), parts=["ra8m1", "apollo510"])
    monkeypatch.setattr(api, "_LAYERS_PER_PROCESS", 1)
    spread = api.fit(load_bytes(model), parts=["ra8m1", "apollo510"])
    assert summary.of_fits(spread) == summary.of_fits(alone)
    assert spread[1].program.estimated_cycles == spread[1].estimated_cycles and spread[1].program.files


def test_inspect_lists_plans_that_ram_compiles(command, tmp_path):
    front = command("inspect", "--cpu", "cortex-m55", "--json")[1]["front"]
    (default,) = (plan for plan in front if plan["is_default"])
    assert len(front) > 2
    for options, plan in (
        ((), default),
        (("--ram", "min"), front[0]),
        (("--ram", front[1]["ram_bytes"]), front[1]),
    ):
        facts = command("compile", "-o", tmp_path / "out", "--json", *options)[1]
        assert facts["arena_bytes"] + facts["stack_bound_bytes"] == plan["ram_bytes"]
    command("compile", "-o", tmp_path / "out", "--report", tmp_path / "report.html")
    for text in (command("inspect")[1], (tmp_path / "report.html").read_text()):
        assert all(f"{plan['estimated_cycles']:,}" in text for plan in front)


def test_fit_uses_a_parts_budgets_and_names_what_it_lacks(model):
    roomy = next(part for part in presets().values() if part.cpu == "cortex-m55")
    usual = api.compile(load_bytes(model), part=roomy)
    ram, flash = usual.front[0].ram_bytes, usual.flash_bytes - 1
    changes = (
        {},
        {"ram_bytes": ram},
        {"flash_bytes": flash},
        {"ram_bytes": 99, "flash_bytes": 99},
        {"clock_mhz": 0.1},
    )
    fits = api.fit(load_bytes(model), 1000, [replace(roomy, **change) for change in changes])
    assert [fit.lacks for fit in fits] == [[], [], [], ["RAM", "flash"], ["time"]]
    assert [(fit.ram, fit.flash) for fit in fits[:3]] == [(None, None), (ram, None), (None, flash)]
    assert fits[-1].program.estimated_cycles == usual.front[-1].estimated_cycles


def test_fit_lists_every_preset_and_fails_if_none_will_do(command):
    status, facts = command("fit", "--json")
    assert status == 0 and [row["part"] for row in facts["parts"] if row["cores"] == 1] == list(presets())
    status, text = command("fit", "--ms", "0.001", "--part", "stm32h7")
    assert status == 1 and "too slow" in text
