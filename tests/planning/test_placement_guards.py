"""Any route, laid out in any banks, keeps what is alive apart, and each bank within its size."""

import random
from dataclasses import replace
from itertools import combinations

import pytest
from probes import Anything, Probe, ProbedModel, arbitrary_route

from tvm_cmsis_ext.codegen.writers.seal import with_seal
from tvm_cmsis_ext.errors import Error
from tvm_cmsis_ext.layers import Graph, Tensor
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.part import Bank
from tvm_cmsis_ext.machine.presets import find_part
from tvm_cmsis_ext.planning.banks import ONE_ARENA, UNLIMITED, Banks, distributed
from tvm_cmsis_ext.planning.packing import Block, extent
from tvm_cmsis_ext.planning.placement import _directions, place
from tvm_cmsis_ext.planning.stage import Overlap, Stage
from tvm_cmsis_ext.planning.state import STATE_BUFFER

SLOW = Bank("slow", 10**6, wait_cycles=1)


def route_of(seed):
    model = ProbedModel(seed, layers=8, breaks=0.1)
    route = arbitrary_route(with_seal(model.graph, True), model.kernels, random.Random(seed))
    return route._replace(peak=route.peak + 1000)  # which leaves upward steps room for a larger workspace


def may_overlap(stage, first, second):
    """Whether the stage's direction lets the two lie as they do."""
    starts = {buffer: start for buffer, start, _ in (first, second)}
    if not stage.overlap or set(starts) != set(stage.overlap[:2]):
        return False
    source, output, lead = stage.overlap
    ahead = starts[source] - starts[output]
    return (output.nbytes - source.nbytes - ahead if stage.upward else ahead) >= lead


def assert_sound(plan):
    for stage, own in plan.stages.items():
        layers = range(stage.start, stage.stop)
        alive = [
            (buffer, at.offset, buffer.nbytes)
            for buffer, at in plan.buffers.items()
            if buffer.nbytes and buffer.born < layers.stop and buffer.dies >= layers.start
        ]
        lives = [plan.buffers[buffer] for buffer, _, _ in alive]
        assert all(at.first <= layers[0] and at.last >= layers[-1] for at in lives), "its layers take turns"
        assert own.nbytes >= stage.workspace.size
        for first, second in combinations(sorted(alive, key=lambda each: each[1]), 2):
            assert first[1] + first[2] <= second[1] or may_overlap(stage, first, second)
        for index, kernel in zip(layers, stage.kernels, strict=True):
            read = {buffer for _, _, buffer in plan.flow.operands(index)}
            for buffer, start, size in alive:
                bank = plan.bank_at(start)
                assert start + size + kernel.overread_bytes * (buffer in read) <= bank.start + bank.size
                assert bank.name != "state" or buffer.name == STATE_BUFFER
    assert plan.buffers[plan.flow.buffers[STATE_BUFFER]].offset == plan.state_offset
    assert not plan.excess_bytes


@pytest.mark.parametrize("seed", range(30))
def test_any_route_is_laid_out_soundly(seed):
    route, draw = route_of(seed), random.Random(seed)
    assert_sound(place(route))
    for others in ([SLOW], [SLOW], [SLOW, Bank("state", UNLIMITED)]):
        plan = place(route, Banks((Bank("fast", draw.randrange(16, route.peak)), *others)))
        assert_sound(plan)
        assert_sound(plan.with_more_state(plan.spare_bytes))


def test_copies_of_weights_get_room_only_in_a_fast_bank_of_known_size():
    route, fast = route_of(0), Bank("fast", 10**6)
    plan = place(route, Banks((fast, SLOW)))
    grown = plan.with_more_state(plan.spare_bytes)
    assert grown.banks[0].size == fast.bytes == grown.banks[1].start
    assert grown.state_bytes == plan.state_bytes + plan.spare_bytes
    for banks in (ONE_ARENA, Banks((SLOW,)), Banks((fast, Bank("state", 4096)))):
        assert not place(route, banks).spare_bytes


def test_a_bank_leaves_room_for_reads_past_its_last_tensor():
    layer = Anything(inputs=(Tensor("x", (32,), "int8"),), output=Tensor("y", (16,), "int8"), reaches=(None,))
    graph = with_seal(Graph(layer.inputs, layer.outputs, (layer,)), True)
    route = arbitrary_route(graph, {layer: [Probe(layer, {}, overread_bytes=3)]}, random.Random(0))
    assert_sound(place(route, Banks((Bank("fast", 16 + 32), SLOW))))


def test_a_bank_gives_up_a_block_if_packing_wastes_room():
    """Any two fit in 96 bytes, but each must start 32 ahead of the one before."""
    first, second, third = blocks = [Block(64, time, time + 1) for time in range(3)]
    overlaps = {(second, first): (-32, 64), (third, second): (-32, 64)}
    fast, slow = distributed(blocks, [96, UNLIMITED], overlaps)
    assert extent(fast) <= 96 and len(fast) + len(slow) == 3 > len(fast)


def test_a_state_that_the_fast_bank_cannot_hold_goes_to_another():
    plan = place(route_of(0), Banks((Bank("fast", 16), SLOW)))
    assert plan.bank_at(plan.state_offset).name == "slow"


def test_steps_go_upward_only_over_the_same_input():
    route = route_of(0)
    source, other, output = list(route.options.flow.buffers.values())[:3]
    down = Stage(0, route.stages[0].kernels[:1], None, Overlap(source, output, 0))
    for buffer, count in ((source, 2), (other, 1)):
        up = replace(down, overlap=Overlap(buffer, output, 0), upward=True)
        assert len(_directions([down, up], 0)) == count


def test_a_bank_is_no_larger_than_the_parts():
    with pytest.raises(Error, match="has 131072 bytes"):
        Banks.of({"dtcm": 131073}, Cpu.parse(None, find_part("stm32h743")))
