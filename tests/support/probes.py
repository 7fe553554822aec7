"""Random graphs whose kernels compute nothing, and instead catch any live byte that is overwritten.

Every tensor has known contents. A probe writes its output rows and fills its scratch before it compares its
input rows with those contents: the worst order that the kernel contract allows. It knows nothing of the plan.
"""

from functools import partial

import numpy as np

from tvm_cmsis_ext.codegen.row_copy import copy_cycles
from tvm_cmsis_ext.layers import Concatenate, Graph, Layer, Reach, Slice, Tensor
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.kernel import Kernel
from tvm_cmsis_ext.planning.flow import Flow
from tvm_cmsis_ext.planning.nesting import Nesting
from tvm_cmsis_ext.planning.options import StageOptions
from tvm_cmsis_ext.planning.routes import Route


class Anything(Layer):
    reaches: tuple

    def reach(self, index):
        return self.reaches[index]


class Probe(Kernel):
    name = "probe"

    code_bytes = constant_bytes = stack_bytes = 0

    def __init__(self, layer, contents, slowness=1.0, **promises):
        super().__init__(layer, Cpu.parse("host"))
        self.contents, self.slowness = contents, slowness
        vars(self).update(promises)

    @property
    def fetched_bytes(self):
        return self.constant_bytes

    def cycles(self, rows):
        tensor = self.layer.input if self.accumulates_rows else self.layer.output
        return 60 + self.slowness * 200 * rows * tensor.row_bytes

    def write(self, unit):
        output = self.layer.output
        expected = unit.constant("expected", self.contents[output.name].view(np.uint8))
        checks = [self._check(unit, index, tensor) for index, tensor in enumerate(self.layer.inputs)]
        fill = f"memset(scratch, 0x5A, {self.scratch_bytes}); assert((uintptr_t)scratch % 16 == 0);"
        if self.accumulates_rows:
            store = (
                f"for (int i = 0; first_row && i < {self.scratch_bytes}; i++)\n"
                "    assert(((uint8_t *)scratch)[i] == (uint8_t)first_row);\n"
                f"memset(scratch, first_row + rows, {self.scratch_bytes});\n"
                f"if (first_row + rows == {self.layer.input.rows})\n"
                f"    memcpy(output, {expected}, {output.nbytes});"
            )
        else:
            store = (
                f"assert(rows > 0 && first_row >= 0 && first_row + rows <= {output.rows});\n"
                f"assert({int(self.takes_row_ranges)} || rows == {output.rows});\n"
                f"assert((uintptr_t)output % {np.gcd(4, output.row_bytes)} == 0);\n"
                f"memcpy(output, {expected} + first_row * {output.row_bytes}, rows * {output.row_bytes});\n"
                + fill
                * bool(self.scratch_bytes)
            )
        if self.in_place:  # it may have read an input of the output's size that starts at or after it
            for index, tensor in enumerate(self.layer.inputs):
                if tensor.nbytes == output.nbytes:
                    store = f"{checks[index]}\n{store}"
                    checks[index] = f"if ((uintptr_t)output > (uintptr_t)input{index}) {checks[index]}"
        return "\n".join([store, *checks])

    def _check(self, unit, index, tensor):
        contents = self.contents[tensor.name] if tensor.data is None else tensor.data
        expected = unit.constant("expected", contents.view(np.uint8))
        reach = Reach() if self.accumulates_rows else self.layer.reach(index)
        start, stop = "0", str(tensor.rows)
        if reach:
            start = f"first_row * {reach.stride} - ({reach.before})"
            stop = f"(first_row + rows - 1) * {reach.stride} - ({reach.before}) + {reach.extent}"
        sizes = f"{tensor.rows}, {tensor.row_bytes}, {self.overread_bytes}"
        return f"check_rows(input{index}, {expected}, {start}, {stop}, {sizes});"


PRELUDE = """
#include <assert.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
static int within(int row, int rows) { return row < 0 ? 0 : row > rows ? rows : row; }
static void check_rows(const void *input, const uint8_t *all, int start, int stop, int rows, int size,
                       int over) {
    start = within(start, rows), stop = within(stop, rows);
    if (stop <= start) return;
    assert(memcmp(input, all + start * size, (stop - start) * size) == 0);
    if (over) (void)((const volatile uint8_t *)input)[(stop - start) * size + over - 1];
}
"""


class ProbedModel:
    """A seeded graph of windows, branches, folds, slices and concatenations, with awkward sizes."""

    def __init__(self, seed, layers=14, breaks=0.25):
        """`breaks` is the share of layers that need or make a whole tensor."""
        self.random = np.random.default_rng(seed)
        self.contents, self.kernels, self.tensors = {}, {}, []
        inputs = [self._tensor(self._pick(9, 16, 23, 40)) for _ in range(self._pick(1, 1, 2))]
        for _ in range(layers):
            source = self.tensors[-self._pick(*[1] * 6, min(3, len(self.tensors)))]
            if self.random.random() < breaks:
                self._pick(self._fold, self._slice, self._concatenate)(source)
            else:
                self._pick(self._window, self._window, self._join, self._residual)(source)
        read = {tensor.name for layer in self.kernels for tensor in layer.inputs}
        outputs = [t for t in self.tensors if t.name not in read or self.random.random() < 0.05]
        self.graph = Graph(tuple(inputs), tuple(outputs), tuple(self.kernels))

    def _pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def _tensor(self, rows, width=None, contents=None):
        shape = (rows, width or self._pick(3, 12, 20, 37, 48, 96))
        tensor = Tensor(f"t{len(self.tensors)}", shape, "int8")
        random = self.random.integers(-128, 128, shape, np.int8)
        self.contents[tensor.name] = random if contents is None else np.ascontiguousarray(contents)
        self.tensors.append(tensor)
        return tensor

    def _add(self, layer, *ways):
        self.kernels[layer] = [Probe(layer, self.contents, **promises) for promises in ways]

    def _window(self, source):
        stride, extent = self._pick(1, 1, 1, 2, 3) if source.rows > 5 else 1, self._pick(1, 2, 3, 3, 5)
        before, after = self._pick(0, 1, extent // 2, extent + 1, -1), self._pick(0, 1, extent // 2, 6)
        rows = max((source.rows + before + after - extent) // stride + 1, 1)
        reach = self._pick(*[Reach(stride, extent, before)] * 12, Reach(0, source.rows))
        layer = Anything(inputs=(source,), output=self._tensor(rows), reaches=(reach,))
        promises = {
            "overread_bytes": self._pick(0, 0, 15),
            "takes_row_ranges": self.random.random() < 0.95,
        }
        fast, lean = {"scratch_bytes": self._pick(0, 40, 300)}, {"scratch_bytes": 8, "slowness": 1.05}
        self._add(layer, promises | fast, promises | lean)

    def _residual(self, source):
        branch = Anything(inputs=(source,), output=self._tensor(source.rows), reaches=(Reach(1, 3, 1),))
        self._add(branch, {})
        self._join(source, branch.output)

    def _join(self, source, other=None):
        other = other or self._pick(*self.tensors[-4:])
        if self.random.random() < 0.15:
            other = Tensor("constant", source.shape, "int8", data=self.contents[source.name][::-1].copy())
        reaches = (Reach(), Reach() if other.rows == source.rows else None)
        layer = Anything(inputs=(source, other), output=self._tensor(*source.shape), reaches=reaches)
        self._add(layer, {"in_place": self._pick(True, False), "overread_bytes": self._pick(0, 3)})

    def _fold(self, source):
        layer = Anything(inputs=(source,), output=self._tensor(1), reaches=(None,))
        self._add(layer, {}, {"accumulates_rows": True, "scratch_bytes": 24, "slowness": 0.1})
        self._join(source)

    def _slice(self, source):
        rows = range(self._pick(0, source.rows // 2), source.rows, self._pick(1, 1, 2))
        output = self._tensor(len(rows), source.channels, self.contents[source.name][rows])
        layer = Slice(inputs=(source,), output=output, ranges=(rows, range(source.channels)))
        self._add(layer, {"takes_row_ranges": False})

    def _concatenate(self, source):
        parts = (source, self._pick(*(t for t in self.tensors if t.channels == source.channels)))
        contents = np.concatenate([self.contents[part.name] for part in parts])
        output = self._tensor(len(contents), source.channels, contents)
        self._add(Concatenate(inputs=parts, output=output, axis=0), {"takes_row_ranges": False})

    def driver(self, name):
        """C statements that run the model in an arena of exactly its size, and check its outputs."""

        def tensor_calls(kind, tensors, call):
            return "".join(
                call.format(f"{name}_{kind}(arena, {index}), {_string(self.contents[t.name])}, {t.nbytes}")
                for index, t in enumerate(tensors)
            )

        return (
            f"{{ void *arena = aligned_alloc(16, {name.upper()}_ARENA_BYTES); assert(!{name}_init(arena));\n"
            + tensor_calls("input", self.graph.inputs, "memcpy({});\n")
            + f"assert(!{name}_run(arena));\n"
            + tensor_calls("output", self.graph.outputs, "assert(!memcmp({}));\n")
            + "free(arena); }\n"
        )


def arbitrary_route(graph, kernels, choices):
    """Any cut into stages, long ones by preference: most would never be the planner's choice."""
    options, stages = (
        StageOptions(
            Flow(graph, graph.layers, kernels, Nesting()), partial(copy_cycles, Cpu.parse("cortex-m55"))
        ),
        [],
    )
    options.ceiling, options.flow.takes_batches = 2**30, [True] * len(graph.layers)
    while (start := stages[-1].stop if stages else 0) < len(graph.layers):
        offers = options.starting_at(start)
        (option,) = choices.choices(offers, [len(offer.kernels) ** 2 for offer in offers])
        stages.append(option._replace(stashes=choices.random() < 0.5, waits=choices.random() < 0.5))
    return Route(options, tuple(stages), max(stage.peak for stage in stages), 1)


def _string(values):
    return '"' + "".join(f"\\{byte:o}" for byte in values.tobytes()) + '"'
