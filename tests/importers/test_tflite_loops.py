"""A WHILE's gathers and updates become sequences only where they are such. LiteRT says what each computes."""

import numpy as np
import pytest

from tvm_cmsis_ext import api
from tvm_cmsis_ext.checking import litert
from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.targets.toolchain import Toolchain
from tvm_cmsis_ext.testing import Network, assert_outputs
from tvm_cmsis_ext.testing.recurrent import counted_loop

pytestmark = pytest.mark.relax
SIZE = 3  # the steps, and the length of every axis, so that a mistaken one still fits


class Bench(Network):
    def __init__(self):
        super().__init__(dtype="float32")
        self.x, self.rows = self.input((SIZE, SIZE)), self.input((SIZE, SIZE))

    def loop(self, step, steps=SIZE):
        """`step` takes the counter, a matrix and a list, and gives the next list."""
        return counted_loop(self, steps, [self.x, self.rows], lambda at, x, rows: (x, step(at, x, rows)))[1]

    def number(self, name, *operands):
        operands = [self.integers(each) if isinstance(each, int) else each for each in operands]
        return self.operator(name, operands, self.tensor(np.zeros(()), "int32"))

    def pair(self, *parts):
        parts = [self.integers(each) if isinstance(each, int) else each for each in parts]
        return self.operator("PACK", parts, self.tensor(np.zeros(2), "int32"), valuesCount=2)

    def row(self, x, place, axis=0, **options):
        taken = self.like(x, x.sample.take(place.sample.astype(int), axis))
        return self.operator("GATHER", [x, place], taken, axis=axis, **options)

    def mixed(self, rows, values):
        return self.binary("ADD", self.unary("TANH", rows), values)

    def updated(self, rows, item, *corner, shape=(1, SIZE)):
        operands = [rows, self.reshape(item, shape), self.pair(*corner)]
        return self.operator("DYNAMIC_UPDATE_SLICE", operands, self.like(rows, rows.sample))

    def joined(self, at, x, rows, head=(0, 0, -1), tail=(1, 0, -1, -1), cut_from=None, axis=0):
        """The rows before `at`, a new one and those after it, unless the numbers are others."""
        cuts = [
            (self.pair(*head[:2]), self.pair(at, head[2])),
            (self.pair(self.number("ADD", at, tail[0]), tail[1]), self.pair(*tail[2:])),
        ]
        before, after = (
            self.operator("SLICE", [cut_from or rows, *cut], self.like(rows, rows.sample)) for cut in cuts
        )
        item = self.reshape(self.row(x, at), (1, SIZE))
        return self.operator("CONCATENATION", [before, item, after], self.like(rows, rows.sample), axis=axis)


def gathers(net):
    def as_float(number):
        return net.operator("CAST", [number], net.tensor(np.zeros(()), "float32"))

    def two_rows(at, x):
        return net.reduce("SUM", net.row(x, net.pair(at, net.number("SUB", 2, at)), axis=1), [1])

    for read in (
        lambda at, x, rows: net.row(x, at, axis=1),
        lambda at, x, rows: net.row(x, net.number("FLOOR_MOD", net.number("MUL", at, 2), SIZE)),
        lambda at, x, rows: net.row(rows, at),
        lambda at, x, rows: net.row(net.unary("TANH", x), at),
        lambda at, x, rows: two_rows(at, x),
        lambda at, x, rows: net.row(x, net.argmax(net.row(rows, net.integers(0)))),
        lambda at, x, rows: as_float(at),
        lambda at, x, rows: as_float(net.number("MINIMUM", at, -1)),
    ):
        yield net.loop(lambda at, x, rows, read=read: net.mixed(rows, read(at, x, rows)))
    yield net.loop(lambda at, x, rows: net.mixed(rows, x), steps=0)
    yield net.unary("TANH", net.loop(lambda at, x, rows: rows))
    (last,) = counted_loop(net, SIZE, [net.integers(5)], lambda at, total: [net.number("ADD", total, at)])
    yield net.binary("ADD", net.x, as_float(last))


def updates(net):
    def half(at, x):
        return net.slice(net.row(x, at), [slice(2)])

    yield net.loop(lambda at, x, rows: net.updated(rows, net.row(x, at), net.number("SUB", 2, at), 0))
    yield net.loop(lambda at, x, rows: net.updated(rows, net.row(x, at), at, 0), steps=2)
    yield net.loop(lambda at, x, rows: net.updated(rows, half(at, x), at, 0, shape=(1, 2)))
    yield net.loop(lambda at, x, rows: net.updated(rows, net.row(x, at), at, 0, shape=(SIZE, 1)))
    yield net.loop(lambda at, x, rows: net.updated(net.unary("TANH", rows), net.row(x, at), at, 0))
    yield net.loop(lambda at, x, rows: net.updated(rows, net.row(x, at), net.argmax(net.row(x, at)), 0))
    yield net.loop(lambda at, x, rows: net.operator("ADD_N", [rows, x, x], net.like(x, x.sample)))


@pytest.mark.parametrize("loops", [gathers, updates])
def test_near_misses_keep_their_values(loops):
    net = Bench()
    file, inputs = net.build(*loops(net)), list(net.rng.normal(size=(2, SIZE, SIZE)).astype(np.float32))
    expected = litert.Interpreter(file, "WHILE").invoke(inputs)
    assert_outputs(net.module(), inputs, expected, tolerance=1e-5, toolchain=Toolchain(optimization="0"))


@pytest.mark.parametrize(
    "changes",
    [
        {"head": (1, 0, -1)},
        {"head": (0, 0, 2)},
        {"tail": (2, 0, -1, -1)},
        {"tail": (1, 1, -1, -1)},
        {"tail": (1, 0, 1, -1)},
        {"axis": 1},
        {"of_another": True},
    ],
)
def test_a_join_that_sets_no_row_is_refused_for_its_changing_shapes(changes):
    def module(of_another=False, **changes):
        net = Bench()
        return net.module(
            net.loop(
                lambda at, x, rows: net.joined(at, x, rows, cut_from=x if of_another else None, **changes)
            )
        )

    assert api.inspect(module()).layers
    with pytest.raises(ModelError, match="WHILE"):
        module(**changes)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda net, at, x, rows: net.updated(rows, net.row(rows, net.integers(0)), at, 0), "while it fills"),
        (lambda net, at, x, rows: net.mixed(rows, net.row(x, at, batchDims=1)), "batchDims"),
    ],
)
def test_what_a_sequence_would_get_wrong_is_refused(step, message):
    net = Bench()
    with pytest.raises(ModelError, match=message):
        net.module(net.loop(lambda *values: step(net, *values)))
