"""Sweeps on each instruction set against numpy: random ones, and one just outside each shortcut's bounds."""

import random
from functools import cache

import numpy as np
import pytest

from tvm_cmsis_ext.codegen import program
from tvm_cmsis_ext.codegen.kernels.lanes import Cells, Stream, Sweep, write_sweep
from tvm_cmsis_ext.codegen.kernels.loops import Count
from tvm_cmsis_ext.codegen.kernels.tuned import TunedKernel
from tvm_cmsis_ext.layers import Graph, Interval, Layer, Tensor
from tvm_cmsis_ext.layers.formula import INT32, Formula
from tvm_cmsis_ext.layers.rescale import Rescale
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.unit import Unit
from tvm_cmsis_ext.targets.accesses import execute_watched
from tvm_cmsis_ext.targets.runner import execute
from tvm_cmsis_ext.targets.toolchain import Toolchain

pytestmark = pytest.mark.relax

INT8, INT16 = Interval.of_type("int8"), Interval.of_type("int16")
TABLE = np.random.default_rng(0).integers(-3000, 3000, 256).astype(np.int16)


class Swept(Layer):
    sweep: Sweep


class SweptKernel(TunedKernel):
    overread_bytes = 15

    def write(self, unit):
        return write_sweep(unit, self.layer.sweep)


def wrapped(values):
    return np.asarray(values).astype(np.int32).astype(np.int64)


def high(a, b):
    return (a * b + 2**30) >> 31


def values_in(dtype, shape, bounds=None, seed=0):
    """Any values, and in a fifth of the places the ends of their range."""
    rng, (low, top) = np.random.default_rng(seed), bounds or Interval.of_type(dtype)
    ends = rng.choice([low, top], shape)
    return np.where(rng.random(shape) < 0.2, ends, rng.integers(low, top, shape, endpoint=True)).astype(dtype)


def case(name, formula, expected, dtype, *operands, window=()):
    """An operand's axes are the runs, any cells, and the values. With one value, that stands for its run."""
    runs, length = operands[0].shape[0], operands[0].shape[-1]
    codes = (
        Formula.operand(at, Interval(int(each.min()), int(each.max()))) for at, each in enumerate(operands)
    )
    formula, wide = formula(*codes), [each.astype(np.int64) for each in operands]
    expected = np.broadcast_to(expected(*wide), operands[0].shape)[(slice(None), *[0] * len(window))].astype(
        dtype
    )
    numpy = formula.evaluate(wide)[(slice(None), *[0] * len(window))]
    np.testing.assert_array_equal(numpy.astype(dtype), expected, err_msg=name)
    streams = tuple(
        Stream(f"input{at}", each.dtype.name, int(each.shape[-1] == length), each[0].size)
        for at, each in enumerate(operands)
    )
    sweep = Sweep(
        "case", formula, Stream("output", dtype, 1, length), streams, Count(length), Count(runs), window
    )
    inputs = tuple(Tensor(f"{name} {at}", (each.size,), each.dtype.name) for at, each in enumerate(operands))
    return Swept(inputs=inputs, output=Tensor(name, (expected.size,), dtype), sweep=sweep), operands, expected


def pool(name, operation, cells, channels, dtype="int8"):
    codes = values_in("int8", (2, cells, channels))
    codes[:, :, :2] = -128, 127
    return case(
        name,
        lambda x: x.pooled(operation, cells) >> 9 * (operation == "add"),
        lambda x: x.sum(1, keepdims=True) >> 9 if operation == "add" else x.max(1, keepdims=True),
        dtype,
        codes,
        window=(Cells(Count(cells), channels),),
    )


def beyond_halfwords():
    """Forms that are one condition short of an instruction on narrow lanes."""
    halves, others, negative, positive = (
        values_in("int16", (2, 48), ends, seed)
        for seed, ends in enumerate((None, None, (-32000, -20000), (20000, 32000)))
    )
    small, codes = others >> 4, values_in("int8", (2, 48))
    alike_in_numpy = {
        "a narrowing that rounds down": (lambda x, y: x * y + 100 >> 16, halves, others),
        "a narrowing by too much": (lambda x, y: x * y + 2**16 >> 17, halves, others),
        "a narrowing of a sum": (lambda x, y: x + y + 4 >> 3, halves, others),
        "a fraction that rounds down": (lambda x, y: x * y + 100 >> 15, halves, small),
        "a fraction of a sum": (lambda x, y: x + y + 2**14 >> 15, halves, others),
        "a fraction that is too small": (lambda x, y: (x + 2**16 >> 16) ^ y, halves, others),
        "a fraction of a wide first factor": (lambda x, y: (x + x) * y + 2**14 >> 15, halves, small),
        "a fraction of a wide second factor": (lambda x, y: y * (x + x) + 2**14 >> 15, halves, small),
        "a fraction with a wide addend": (lambda x, y: (x * y + 2**14 >> 15) + 40000, negative, positive),
        "a shift beyond a halfword": (lambda x, y: (x >> 20) + (y >> 1), halves, others),
        "words that hold halfwords": (lambda x, y: x + y, small.astype(np.int32), small),
    }
    for name, (form, *operands) in alike_in_numpy.items():
        yield case(name, form, form, "int16", *operands)
    yield case(
        "a wide limit for each run", Formula.minimum, np.minimum, "int16", halves, np.int32([[5], [40000]])
    )
    yield case("a high product of halfwords", Formula.high_multiply, high, "int16", halves, others)
    yield case("a floor for bytes", lambda x: x.maximum(5), lambda x: np.maximum(x, 5), "int8", codes)
    yield case(
        "a total of wide terms",
        lambda x: (x * 1000).across("add", 48) >> 10,
        lambda x: (x * 1000).sum(1, keepdims=True) >> 10,
        "int16",
        codes,
    )
    clamped = {
        "a shift that wraps": (lambda x, y: x << (y & 31), INT16, "int16"),
        "a shift": (lambda x, y: x << (y & 3), Interval(-77, 4001), "int16"),
        "a product": (lambda x, y: x * y, INT16, "int16"),
        "a narrowed product": (lambda x, y: x * y + 4096 >> 13, INT8, "int8"),
    }
    for name, (form, limits, dtype) in clamped.items():
        yield case(
            f"{name}, clamped",
            lambda x, y, form=form, limits=limits: form(x, y).clamp(limits),
            lambda x, y, form=form, limits=limits: wrapped(form(x, y)).clip(*limits),
            dtype,
            halves,
            small,
        )
    yield case(
        "a clamp to unsigned bytes",
        lambda x: x.clamp(Interval(0, 255)),
        lambda x: x.clip(0, 255),
        "uint8",
        halves,
    )
    for table, dtype in ((TABLE.astype(np.int32), "int16"), (TABLE >> 6, "int8")):
        name = f"a table of {table.dtype} for {dtype}"
        yield case(name, lambda x, t=table: x.look_up(t), table.__getitem__, dtype, codes.view("uint8"))


def beyond_shortcuts():
    words, halves, codes = (values_in(dtype, (2, 21)) for dtype in ("int32", "int16", "int8"))
    others = values_in("int16", (2, 21), seed=1)
    yield case(
        "an addend that cannot go before its shift",
        lambda x: ((x >> 1) + 5 >> 4) + 2**26,
        lambda x: ((x >> 1) + 5 >> 4) + 2**26,
        "int32",
        words,
    )
    yield case(
        "a half that would overflow", lambda x: x.rounding_shift(5), lambda x: x + 16 >> 5, "int32", words
    )
    yield case(
        "a whole ratio whose shift wraps",
        lambda x: x.rescale(Rescale.of(4)),
        lambda x: high(wrapped(x << 3), 2**30),
        "int32",
        words,
    )
    for name, bounds in {
        "small": (-(2**30), 2**30 - 1),
        "large": (2**30, INT32.high),
        "positive": (0, INT32.high),
        "any": (-INT32.high, INT32.high),
    }.items():
        yield case(
            f"a {name} multiplier",
            Formula.high_multiply,
            high,
            "int32",
            words,
            values_in("int32", (2, 21), bounds, 1),
        )
    yield case(
        "a product whose sum wraps",
        lambda x, y: x.high_multiply(2**31 - 5) + y,
        lambda x, y: high(x, 2**31 - 5) + y,
        "int32",
        words,
        words,
    )
    yield case(
        "a long product on Thumb-1",
        lambda x: x.high_multiply(2**31 - 32769),
        lambda x: high(x, 2**31 - 32769),
        "int32",
        values_in("int32", (2, 21), (-(2**17), 2**17)),
    )
    yield case(
        "a clamp whose lower end cannot move to 0",
        lambda x: x.clamp(Interval(-100, 90)),
        lambda x: x.clip(-100, 90),
        "int8",
        words,
    )
    yield case(
        "a maximum beyond halfwords",
        lambda x, y: (x * 2).maximum(y),
        lambda x, y: np.maximum(x * 2, y),
        "int32",
        halves,
        others,
    )
    yield case(
        "a maximum of unsigned bytes",
        Formula.maximum,
        np.maximum,
        "uint8",
        codes.view("uint8"),
        codes[::-1].view("uint8"),
    )
    for name, zero_point in (("a narrowing", 0), ("a narrowing that a zero point would undo", 20000)):
        yield case(
            name,
            lambda x, y, z=zero_point: ((x * y).rounding_shift(13) + z).clamp(INT16),
            lambda x, y, z=zero_point: ((x * y + 4096 >> 13) + z).clip(*INT16),
            "int16",
            values_in("int16", (2, 48)),
            values_in("int16", (2, 48), (11000, 13000)),
        )
    yield case(
        "an odd run of widened lanes",
        lambda x, y: (x * y).rounding_shift(16),
        lambda x, y: x * y + 2**15 >> 16,
        "int16",
        *(values_in("int16", (1, 43), seed=seed) for seed in (0, 1)),
    )
    yield case(
        "a total across a short run",
        lambda x: (x + 200).across("add", 21) + x,
        lambda x: (x + 200).sum(1, keepdims=True) + x,
        "int16",
        codes,
    )
    yield case(
        "a maximum below zero",
        lambda x: x.across("maximum"),
        lambda x: x.max(1, keepdims=True),
        "int8",
        values_in("int8", (2, 21), (-128, -3)),
    )
    yield case(
        "a total of unsigned bytes",
        lambda x: x.across("add", 21),
        lambda x: x.sum(1, keepdims=True),
        "int32",
        codes.view("uint8"),
    )
    yield from beyond_halfwords()
    yield case(
        "a negative power of two", lambda x, y: y + x * -4, lambda x, y: y + x * -4, "int32", halves, others
    )
    yield case(
        "a pool of terms",
        lambda x: (x ^ 5).pooled("maximum", 3),
        lambda x: (x ^ 5).max(1, keepdims=True),
        "int8",
        values_in("int8", (2, 3, 8)),
        window=(Cells(Count(3), 8),),
    )
    yield case(
        "a pool of halfwords",
        lambda x: x.pooled("maximum", 3),
        lambda x: x.max(1, keepdims=True),
        "int16",
        values_in("int16", (2, 3, 8)),
        window=(Cells(Count(3), 8),),
    )
    yield pool("sums that fill a halfword", "add", 256, 8)
    yield pool("sums beyond a halfword", "add", 259, 8)
    yield pool("channels that are no whole words", "maximum", 5, 7)
    yield pool("many pairs of bytes in words", "maximum", 2, 1024)
    yield case(
        "a halfword by any multiplier of its run",
        Formula.high_multiply,
        high,
        "int32",
        halves,
        np.array([[INT32.high], [-INT32.high]], np.int32),
    )
    yield pool("a first cell ahead of the loop", "maximum", 49, 6)
    yield pool("a first cell inside the loop", "add", 24, 6)
    for length in (36, 108):
        yield case(
            f"{length} values, three vectors a turn",
            lambda x, y: x * 3 + y,
            lambda x, y: x * 3 + y,
            "int32",
            *(values_in("int16", (1, length), seed=seed) for seed in (0, 1)),
        )


def random_step(draw, pairs):
    """One more value, as a formula and in numpy."""
    (f, x), (g, y), shift, number = (
        pairs[-1],
        draw.choice(pairs),
        draw.randint(1, 12),
        draw.randint(-5000, 5000),
    )
    limits = draw.choice([INT8, INT16, Interval(0, 255), Interval(-77, 4001)])
    steps = (
        lambda: (f + g, x + y),
        lambda: (f - g, x - y),
        lambda: (f * g, x * y),
        lambda: (f * number + number, x * number + number),
        lambda: (f.rounding_shift(shift), x + (1 << shift - 1) >> shift),
        lambda: (f >> (g & 7), x >> (y & 7)),
        lambda: (f.high_multiply(abs(number) << 18), high(x, abs(number) << 18)),
        lambda: (f.minimum(g), np.minimum(x, y)),
        lambda: (f.maximum(number), np.maximum(x, number)),
        lambda: (f.clamp(limits), x.clip(*limits)),
        lambda: (f ^ g, x ^ y),
        lambda: ((f & 255).look_up(TABLE), TABLE[x & 255]),
        lambda: (pairs[0][0].across("maximum") - f, pairs[0][1].max(1, keepdims=True) - x),
        lambda: ((pairs[0][0] + f).across("add", 99) + g, (pairs[0][1] + x).sum(1, keepdims=True) + y),
    )
    formula, values = draw.choice(steps)()
    return formula, wrapped(values)


def random_case(seed):
    draw = random.Random(seed)
    runs, length, types = (
        draw.choice([1, 3]),
        draw.choice([3, 4, 9, 16, 27, 70]),
        ("int8", "uint8", "int16", "int32"),
    )
    sizes = length, draw.choice([1, length])
    operands = [values_in(draw.choice(types), (runs, size), seed=seed + size) for size in sizes]
    results = []

    def formula(*codes):
        pairs = [(code, each.astype(np.int64)) for code, each in zip(codes, operands, strict=True)][::-1]
        pairs.insert(0, pairs[-1])
        for _ in range(draw.randint(1, 7)):
            pairs.append(random_step(draw, pairs))
        results.append(pairs[-1][1])
        return pairs[-1][0]

    return case(f"random {seed}", formula, lambda *_: results[0], draw.choice(types), *operands)


@cache
def cases():
    return [*beyond_shortcuts(), *map(random_case, range(40))]


@pytest.mark.parametrize("cpu", ["cortex-m55", "cortex-m4", "cortex-m3", "cortex-m0", "host"])
def test_each_instruction_set_matches_numpy(cpu, monkeypatch):
    monkeypatch.setattr(program, "kernels_for", lambda layer, cpu, _: [SweptKernel(layer, cpu)])
    layers, operands, expected = zip(*cases(), strict=True)
    graph = Graph(
        tuple(x for layer in layers for x in layer.inputs), tuple(layer.output for layer in layers), layers
    )
    generated, inputs = (
        program.generate(graph, Cpu.parse(cpu)),
        [x.reshape(1, -1) for each in operands for x in each],
    )
    toolchain = Toolchain(optimization="1", sanitize=cpu == "host", flags=("-Wall", "-Wextra", "-Werror"))
    outputs = (execute if cpu == "host" else execute_watched)(generated, inputs, toolchain).outputs
    results = zip(layers, outputs, expected, strict=True)
    assert [
        layer.output.name for layer, ours, right in results if (ours.ravel() != right.ravel()).any()
    ] == []
    if cpu in ("cortex-m55", "cortex-m4"):
        assert [
            entry.layer.output.name for entry in generated.schedule if "portable" in entry.kernel.name
        ] == []


@pytest.mark.parametrize(("row", "has_rest"), [(176, False), (180, False), (188, True)])
def test_helium_needs_no_second_loop_for_rows_of_three_or_four_vectors_a_turn(row, has_rest):
    unit, streams = Unit("model", Cpu.parse("cortex-m55")), [Stream(name, "int32") for name in "ya"]
    formula = (Formula.operand(0, INT16) * 77 >> 3 & 255).look_up(TABLE)
    write_sweep(unit, Sweep("rows", formula, streams[0], (streams[1],), Count(row, "rows", 1000)))
    (routine,) = unit.routines.values()
    assert any("letp" in str(line) for line in routine.lines) == has_rest


def test_a_long_float_formula_stays_on_helium():
    formula = ((Formula.operand(0).apply("log") * 0.3).apply("exp") + Formula.operand(1)).apply("erf")
    unit, streams = Unit("model", Cpu.parse("cortex-m55")), [Stream(name, "float32") for name in "yab"]
    write_sweep(unit, Sweep("long", formula, streams[0], tuple(streams[1:]), Count(64)))
    assert list(unit.routines) == ["model_helium_long_0"]
