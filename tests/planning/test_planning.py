"""The memory plan. Probe kernels check, in the running C, that no live byte is overwritten."""

import random
import re
import subprocess
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from probes import PRELUDE, Anything, Probe, ProbedModel, arbitrary_route

from tvm_cmsis_ext.codegen import program
from tvm_cmsis_ext.codegen.row_copy import copy_cycles
from tvm_cmsis_ext.errors import Error
from tvm_cmsis_ext.layers import Concatenate, Graph, Reach, Slice, Tensor
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.part import TCM, Cache
from tvm_cmsis_ext.planning import stream
from tvm_cmsis_ext.planning.effort import layer_cycles
from tvm_cmsis_ext.planning.flow import Flow
from tvm_cmsis_ext.planning.nesting import Nesting
from tvm_cmsis_ext.planning.options import MOST_OUTPUTS, StageOptions
from tvm_cmsis_ext.planning.packing import Block, extent, pack
from tvm_cmsis_ext.planning.placement import place
from tvm_cmsis_ext.planning.planner import RAM_PER_CYCLES, Planner
from tvm_cmsis_ext.planning.stage import Overlap
from tvm_cmsis_ext.targets.runner import execute

pytestmark = pytest.mark.relax

HOST = Cpu.parse("host")
COPY_CYCLES = partial(copy_cycles, Cpu.parse("cortex-m55"))


def run_probed(models, folder, monkeypatch, ram=None):
    """Joins the models in one translation unit, and runs them under AddressSanitizer."""
    sources, drivers = [PRELUDE], []
    for number, model in enumerate(models):
        monkeypatch.setattr(program, "kernels_for", lambda layer, *_, model=model: model.kernels[layer])
        files = program.generate(model.graph, HOST, f"m{number}", ram=ram).files
        (folder / f"m{number}.h").write_text(files[f"m{number}.h"])
        sources.append(files[f"m{number}.c"])
        drivers.append(model.driver(f"m{number}"))
    (folder / "all.c").write_text("".join([*sources, "int main(void) {\n", *drivers, "}\n"]))
    subprocess.run(
        ["cc", "-Wall", "-Wextra", "-Werror", "-fsanitize=address", "all.c"], cwd=folder, check=True
    )
    return subprocess.run(["./a.out"], cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize("ram", [None, "min"])
def test_no_live_byte_is_overwritten(ram, tmp_path, monkeypatch):
    done = run_probed([ProbedModel(seed) for seed in range(20)], tmp_path, monkeypatch, ram)
    assert done.returncode == 0, done.stderr


def test_no_live_byte_is_overwritten_in_any_kind_of_stage(tmp_path, monkeypatch):
    choices, stages = random.Random(0), []

    class AnyPlanner:
        def __init__(self, graph, kernels, _):
            self.chosen = place(arbitrary_route(graph, kernels, choices))
            stages.extend(self.chosen.stages)

        def plan(self, *_):
            return self.chosen

    monkeypatch.setattr(program, "Planner", AnyPlanner)
    done = run_probed([ProbedModel(seed, breaks=0.1) for seed in range(60)], tmp_path, monkeypatch)
    assert done.returncode == 0, done.stderr
    keeping = [stage for stage in stages if any(line.kept_size for line in stage.lines)]
    assert len({(stage.upward, stage.stashes) for stage in keeping}) == 4
    assert any(stage.kernels[-1].accumulates_rows for stage in keeping)
    assert any(len(line.readers) > 1 for stage in keeping for line in stage.lines)


def test_the_probes_catch_an_output_that_starts_too_close(tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "Overlap", lambda source, output, lead: Overlap(source, output, lead - 16))
    done = run_probed([ProbedModel(seed, breaks=0) for seed in range(3)], tmp_path, monkeypatch, "min")
    assert done.returncode and re.search("check_rows|AddressSanitizer", done.stderr)


class Builder:
    """Graphs whose best plans are known."""

    def __init__(self, *shape):
        self.input, self.kernels = Tensor("input", shape, "int8"), {}

    def add(self, kind, inputs, shape, promises=None, **fields):
        layer = kind(inputs=inputs, output=Tensor(f"t{len(self.kernels)}", shape, "int8"), **fields)
        self.kernels[layer] = [Probe(layer, {}, **promises or {})]
        return layer.output

    def window(self, source, width=None):
        return self.add(
            Anything, (source,), (source.rows, width or source.channels), reaches=(Reach(1, 3, 1),)
        )

    def whole(self, inputs, size):
        return self.add(Anything, inputs, (size,), reaches=(None,) * len(inputs))

    def planner(self, output):
        return Planner(Graph((self.input,), (output,), tuple(self.kernels)), self.kernels, COPY_CYCLES)

    def plan(self, output, ram=None):
        return self.planner(output).plan(ram)


def bottleneck():
    model = Builder(64, 64)
    return model, model.window(model.window(model.window(model.input, 1024)), 64)


def test_a_long_chain_overlaps_without_drifting():
    model = Builder(32, 256)
    tensor = model.input
    for _ in range(40):
        tensor = model.window(tensor)
    assert model.plan(tensor, "min").arena_bytes == (32 + 2) * 256


def test_blocks_pack_tightly_when_the_peak_comes_last():
    lives = (12288, 0, 5), (1568, 0, 1), (128, 0, 5), (432, 1, 5), (96, 2, 2), (48, 2, 5), (96, 3, 3)
    source, *_, output = blocks = [Block(*life) for life in (*lives, (48, 3, 5), (3072, 4, 5), (3072, 5, 5))]
    assert extent(pack(blocks, {(output, source): (-384, 9600)})) == 16400


def test_large_inner_tensors_are_never_whole():
    model, output = bottleneck()
    assert model.plan(output, "min").arena_bytes <= 64 * 64 + 6 * 1024 + 64


def test_elementwise_layers_run_in_place():
    model = Builder(4096)
    output = model.add(Anything, (model.input,), (4096,), {"in_place": True}, reaches=(None,))
    assert model.plan(output).arena_bytes == 4096


def test_branches_are_ordered_to_lower_the_peak():
    model = Builder(16)
    wide = [model.whole((model.input,), 1024) for _ in range(3)]
    output = model.whole(tuple(model.whole((tensor,), 16) for tensor in wide), 16)
    assert model.plan(output).arena_bytes == 1024 + 3 * 16


def test_a_shortcut_that_shrinks_its_input_runs_before_a_layer_with_much_scratch():
    model = Builder(2048)
    first = model.whole((model.input,), 1024)
    second = model.add(Anything, (first,), (1024,), {"scratch_bytes": 4096}, reaches=(None,))
    output = model.whole((second, model.whole((model.input,), 1024)), 16)
    assert model.plan(output).arena_bytes == 3 * 1024 + 4096


def test_a_stage_does_not_gather_many_unrelated_layers():
    model = Builder(16, 64)
    outputs = tuple(model.window(model.input) for _ in range(20))
    graph = Graph((model.input,), outputs, tuple(model.kernels))
    options = StageOptions(Flow(graph, graph.layers, model.kernels, Nesting()), COPY_CYCLES)
    assert max(len(option.kernels) for option in options.starting_at(0)) == MOST_OUTPUTS


def test_concatenation_and_slice_copy_nothing():
    model = Builder(64)
    joined = model.add(Concatenate, tuple(model.whole((model.input,), 512) for _ in "ab"), (1024,), axis=0)
    plan = model.plan(model.add(Slice, (joined,), (900,), ranges=(range(100, 1000),)))
    assert [stage.kernels[0].name for stage in plan.stages] == ["probe", "probe", "no_copy", "no_copy"]
    assert plan.arena_bytes == 1024 + 64


def test_more_ram_is_never_slower():
    model, output = bottleneck()
    limits = range(12_000, 150_000, 9_000)
    plans = [model.plan(output, limit) for limit in limits]
    assert all(plan.ram_bytes <= limit for plan, limit in zip(plans, limits, strict=True))
    cycles = [plan.cycles for plan in plans]
    assert cycles == sorted(cycles, reverse=True) and cycles[0] > cycles[-1]
    assert all(stage.steps == 1 for stage in plans[-1].stages)


@pytest.mark.parametrize("seed", range(5))
def test_min_is_the_least_that_fits_and_a_refusal_names_it(seed):
    model = ProbedModel(seed)
    planner = Planner(model.graph, model.kernels, COPY_CYCLES)
    least = planner.plan("min").ram_bytes
    assert least == min(place(route).ram_bytes for route in planner.routes) == planner.plan(least).ram_bytes
    with pytest.raises(
        Error, match=rf"(?s)fit in {least - 1} bytes.*fits in is {least} .*peak is at:\n  layer \d+"
    ):
        planner.plan(least - 1)


@pytest.mark.parametrize("seed", range(5))
def test_the_default_and_the_front_follow_the_rule(seed):
    model = ProbedModel(seed)
    planner = Planner(model.graph, model.kernels, COPY_CYCLES)
    default, front = planner.plan(), planner.front()
    assert default in front and front[0] is planner.plan("min") and front[-1] is planner.plan(2**30)
    assert all(planner.plan(plan.ram_bytes) is plan for plan in front)
    for other in map(place, planner.routes):
        assert other.ram_bytes / default.ram_bytes >= (default.cycles / other.cycles) ** RAM_PER_CYCLES * (
            1 - 1e-9
        )
        assert not any(other.ram_bytes <= plan.ram_bytes and other.cycles < plan.cycles for plan in front)


@pytest.mark.parametrize(("slowness", "takes_scratch"), [(1.16, False), (1.22, True)])
def test_twice_the_ram_must_save_a_sixth_of_the_cycles(slowness, takes_scratch):
    model = Builder(8192)
    output = model.whole((model.input,), 8192)
    ((layer, kernels),) = model.kernels.items()
    kernels[:] = Probe(layer, {}, scratch_bytes=16384), Probe(layer, {}, slowness)
    assert model.plan(output).arena_bytes == 16384 * (1 + takes_scratch)


def test_a_deep_chain_between_narrow_ends_is_one_stage():
    model = Builder(200, 4)
    tensor = model.window(model.input, 256)
    for _ in range(30):
        tensor = model.window(tensor)
    assert len(model.plan(model.window(tensor, 4), "min").stages) == 1


@pytest.mark.parametrize(("size", "fetches"), [(5_000, 1), (12_000, 8)])
def test_layers_that_overfill_a_cache_together_fetch_on_every_call(size, fetches):
    def cycles(cpu):
        model = Builder(8, 64)
        model.window(model.window(model.input))
        kernels = [Probe(layer, {}, cpu=cpu, constant_bytes=size) for layer in model.kernels]
        return layer_cycles(kernels, np.repeat(np.arange(9)[:, None], 2, axis=1))[0]

    cache = Cache(16384, 4, 32, 16)
    flash, tcm = (Cpu.parse("cortex-m7", part) for part in (replace(TCM, constants=cache), TCM))
    assert cycles(flash) - cycles(tcm) == pytest.approx(fetches * size / 32 * 16)


def test_outputs_may_be_inputs_constants_or_each_other():
    used, unused = Tensor("used", (2, 3), "int8"), Tensor("unused", (5,), "int16")
    values = np.array([[1e-40, -0.0], [np.inf, 0.1]], np.float32)
    constant = Tensor("constant", (2, 2), "float32", data=values)
    graph = Graph((used, unused), (constant, used, replace(used, shape=(6,))), ())
    inputs = [np.arange(6, dtype=np.int8).reshape(1, 2, 3), np.ones((1, 5), np.int16)]
    outputs = execute(program.generate(graph, HOST), inputs).outputs
    assert [output.tobytes() for output in outputs] == [values.tobytes(), *[inputs[0].tobytes()] * 2]
