"""Each condition on which two cores may share a call, where it holds and where it is missing."""

import subprocess
from dataclasses import replace

import numpy as np
import pytest
from probes import PRELUDE, Anything, Probe
from sketches import Sketch

from tvm_cmsis_ext import layers
from tvm_cmsis_ext.codegen.kernels.sharing.kernel import ByRows, ByValues
from tvm_cmsis_ext.codegen.kernels.sharing.turns import InTurns
from tvm_cmsis_ext.codegen.kernels.sharing.weighted import halved
from tvm_cmsis_ext.codegen.kernels.weighted.banded import BandedConvolution, Halves, Order
from tvm_cmsis_ext.codegen.kernels.weighted.choice import every_banded_kernel
from tvm_cmsis_ext.codegen.writers.literals import initializer
from tvm_cmsis_ext.layers import Reach
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.presets import find_part
from tvm_cmsis_ext.machine.unit import Unit

pytestmark = pytest.mark.relax
CPU = Cpu.parse(None, find_part("rp2350")).with_cores(2)


class Overwriting(Anything):
    overwrites = {0: 0}  # noqa: RUF012


class Foreign(layers.UserFunction):
    def reach(self, index):
        return Reach()


def layer_of(kind=Anything, inputs=1, **fields):
    g = Sketch()
    fields = fields or {"reaches": (Reach(),) * inputs}
    return kind(inputs=tuple(g.input(8, 4) for _ in range(inputs)), output=g.tensor((8, 4)), **fields)


@pytest.mark.parametrize(
    ("layer", "promises", "suits"),
    [
        (layer_of(), {}, True),
        (layer_of(inputs=2), {}, True),
        (layer_of(inputs=3), {}, False),
        (layer_of(inputs=0), {}, False),
        (layer_of(reaches=(None,)), {}, False),
        (layer_of(reaches=(None,)), {"accumulates_rows": True}, False),
        (layer_of(), {"takes_row_ranges": False}, False),
        (layer_of(), {"returns_status": True}, False),
        (layer_of(), {"takes_mailbox": True}, False),
        (replace(layer_of(), more_outputs=(Sketch().tensor([4]),)), {}, False),
        (layer_of(Overwriting), {}, False),
        (layer_of(Foreign, function="f", stack_bytes=0), {}, False),
    ],
)
def test_rows_are_shared_only_if_they_stand_alone_and_the_c_is_ours(layer, promises, suits):
    assert ByRows.suits(Probe(layer, {}, **promises)) == suits


def test_each_share_of_any_range_of_rows_finds_its_own_input_and_scratch(tmp_path):
    """A probe checks its pointers, and fills its scratch."""
    g, unit, functions, calls = Sketch(), Unit("m", CPU), [], []
    for number, reach in enumerate((Reach(), Reach(2, 3, 1), Reach(1, 3, 2), Reach(3, 1, 0))):
        layer = Anything(inputs=(g.input(12, 4),), output=g.tensor((7, 4)), reaches=(reach,))
        contents = {each.name: g.values(each) for each in (layer.input, layer.output)}
        kernel = ByRows(Probe(layer, contents, scratch_bytes=20, overread_bytes=3), CPU)
        assert (kernel.scratch_bytes, kernel.overread_bytes) == (32 + 20, 3)
        source, result = (unit.constant("all", each) for each in contents.values())
        functions.append(
            f"void f{number}(const int8_t *input0, int8_t *output, void *scratch, int first_row, int rows, "
            f"int core) {{ {kernel.write(unit).replace('check_rows(input0,', f'CHECK({source}, input0,')} }}"
        )
        start = f"{source} + 4 * within(first * {reach.stride} - {reach.before}, 12)"
        shares = (f"f{number}({start}, out + 4 * first, scratch, first, rows, {core});" for core in (0, 1))
        check = f"assert(!memcmp(out + 4 * first, {result} + 4 * first, 4 * rows));"
        calls.append(f"memset(out, 0, 28); {' '.join(shares)} {check}")
    arrays = (f"const {v.dtype}_t {name}[64] = {{{initializer(v)}}};" for name, v in unit.constants.items())
    (tmp_path / "all.c").write_text(f"""{PRELUDE}
        #define TVM_CMSIS_INLINE static inline
        #define CHECK(all, input, ...) (assert(input <= all + 48), check_rows(input, __VA_ARGS__))
        {chr(10).join([*unit.helpers, *arrays, *functions])}
        int main(void) {{
            static _Alignas(16) int8_t scratch[52], out[28];
            for (int first = 0; first < 7; first++)
                for (int rows = 1; first + rows <= 7; rows++) {{ {" ".join(calls)} }}
        }}""")
    subprocess.run("cc all.c && ./a.out", shell=True, cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    ("shapes", "is_halved"),
    [
        ([(1, 8), (1, 8)], True),
        ([(1, 8), (1, 1)], True),
        ([(1, 7)], False),
        ([(4, 8)], False),
        ([(1, 8)] * 3, False),
    ],
)
def test_values_are_shared_only_if_they_are_one_even_row(shapes, is_halved):
    g = Sketch("float32")
    g.real(lambda *operands: sum(operands[1:], operands[0]), *(g.input(*shape) for shape in shapes))
    half = ByValues.half_of(layer := g.layers[-1])
    assert bool(half) == is_halved
    if half:
        moves = ByValues(layer, Probe(half, {}, write=lambda unit: "")).write(Unit("m", CPU))
        assert ("input1 += core * 4" in moves) == (shapes[1] == (1, 8))


def kernels_of(shape, filters, cpu=CPU, **window):
    g = Sketch()
    g.conv(g.input(*shape), filters, **window)
    return every_banded_kernel(g.layers[-1], cpu)


def test_a_kernel_that_goes_over_its_output_again_is_not_halved():
    class Converting(BandedConvolution):
        pass

    plain = kernels_of((1, 2, 4, 8), 16)[0]
    assert list(halved([plain])) and not list(halved([Converting(plain.layer, plain.tiles, plain.run)]))


def test_each_core_has_columns_or_whole_blocks_of_its_own():
    assert Halves.COLUMNS not in {each.halves for each in halved(kernels_of((1, 1, 1, 8), 16))}
    for each in halved(kernels_of((1, 2, 4, 8), 6)):
        assert each.halves is Halves.COLUMNS or len(each.tiles.blocks) > 1
    for each in halved(kernels_of((1, 6, 6, 16), 16, kernel=3, groups=16)):
        assert each.halves is Halves.CHANNELS and not each.tiles.split


def test_a_half_never_writes_where_the_other_may_still_read():
    kernels = kernels_of((1, 2, 4, 8), 8)
    assert any(each.in_place for each in kernels) and not any(each.in_place for each in halved(kernels))


@pytest.mark.parametrize(("images", "filters", "in_turns"), [(1, 16, True), (2, 16, False), (1, 400, True)])
def test_a_band_is_made_in_turns_only_for_two_blocks_of_one_image(images, filters, in_turns):
    halves = halved(kernels_of((images, 4, 8, 16), filters, kernel=3))
    forms = {(each.halves, len(each.tiles.blocks)) for each in halves if InTurns.suits(each)}
    assert forms == ({(Halves.CHANNELS, 2)} if in_turns else set())


def test_halves_keep_their_weights_as_nibbles():
    weights = np.random.default_rng(0).integers(-8, 8, (32, 1, 1, 64), np.int8)
    kernels = kernels_of((1, 2, 4, 64), 32, weights=weights)
    assert {each.order for each in halved(kernels)} == {Order.UNPACKED_WEIGHTS}
