"""Finishes the sums of four channels that wait in a workspace, laid out as [column][line][channel].

It takes two pixels at once: one above the other or, in one line, half a run apart.
"""

from itertools import chain

from tvm_cmsis_ext.codegen.kernels.weighted.helium.finish import LANES
from tvm_cmsis_ext.codegen.kernels.weighted.helium.groups import GroupLoop
from tvm_cmsis_ext.machine.instruction import Address, Register, at, post
from tvm_cmsis_ext.machine.listing import Line
from tvm_cmsis_ext.machine.overlap import Turn, aside, best_turn, repeated_turns

PIXEL_BYTES = 4 * LANES


class _Finishing:
    """Holds the parameters, and the bounds of the clamp if there is room, in the vectors that sums used."""

    def __init__(self, groups: GroupLoop, workspace: Register, vectors: list[str]) -> None:
        self.groups, self.workspace, self.code = groups, workspace, groups.code
        self.finish, self.geometry, self.lines = groups.tiles.finish, groups.geometry, groups.tiles.band.lines
        self.column_bytes = self.lines * PIXEL_BYTES
        code, finish, vectors = self.code, self.finish, vectors.copy()
        self.outputs = code.numbered("output", ("r2", "r4"))
        self.zero_point, self.scalar = code.registers(zero_point="r10", scalar="r12")
        self.held = {name: code.register(name, vectors.pop()) for name in finish.parameters}
        self.results, self.spare = code.numbered("result", vectors[:2]), code.register("spare", vectors[2])
        homes = vectors[2 + finish.fixes_ties :][::-1][: len(finish.bounds)]
        self.bounds = dict(zip(finish.bounds, code.numbered("bound", homes), strict=False))
        if len(self.bounds) < len(finish.bounds) and not finish.fixes_ties:
            self.bounds.clear()
        # Narrowing into another register frees a result for the next load.
        self.narrows_apart = finish.narrows and self.spare.machine not in homes

    def _load_constants(self) -> None:
        self.groups.enable_channels()
        self.finish.load_zero_point(self.code, self.zero_point)
        for name, vector in self.held.items():
            self.groups.load_parameter(vector, name)
        for mnemonic, vector in self.bounds.items():
            self.finish.load_bound(self.code, mnemonic, vector, self.scalar)
        self.groups.move_to_next_weights()

    def _requantize(self, result: Register, sums: Address) -> None:
        self.code.vldrw_u32(result, sums)
        self.finish.requantize(self.code, [result], self.held.__getitem__, self.zero_point, self.spare)

    def _store(self, result: Register, output: Register) -> None:
        def fetch_bound(mnemonic: str) -> Register:
            return self.bounds.get(mnemonic) or self.finish.load_bound(
                self.code, mnemonic, self.spare, self.scalar
            )

        clamped = [self.spare if self.narrows_apart else result]
        self.finish.clamp_into(self.code, clamped, [result], fetch_bound)
        self.groups.store(clamped, [output], self.geometry.output_step)

    def _pair(self, sums: list[Address]) -> tuple[list[Line], list[Line]]:
        """The products of two pixels, and then their stores."""
        with aside(self.code) as products:
            for result, address in zip(self.results, sums, strict=True):
                self._requantize(result, address)
        with aside(self.code) as stores:
            for result, output in zip(self.results, self.outputs, strict=True):
                self._store(result, output)
        return products, stores


class AnyRun(_Finishing):
    def set_up(self, pixels: Register, spares: list[Register]) -> None:
        code, (to_sums, to_output, more_pairs, lines) = self.code, spares
        self.second_pixel, self.more_pairs, found = code.slot(8), code.slot(), code.new_label("found")
        code.sub(more_pairs, pixels, 1)
        if self.lines == 2:
            code.ldr(lines, code.stack_argument(5))
            code.mov(to_sums, PIXEL_BYTES)
            code.load_constant(to_output, self.geometry.output_line_bytes)
            code.cmp(lines, 2)
            code.beq(found)
        code.lsr(more_pairs, more_pairs, 1)
        code.lsr(to_sums, pixels, 1)
        code.load_constant(to_output, self.geometry.output_step)
        code.mul(to_output, to_output, to_sums)
        code.lsl(to_sums, to_sums, self.column_bytes.bit_length() - 1)
        code.place(found)
        code.add(to_sums, to_sums, self.workspace)
        code.strd(to_sums, to_output, self.second_pixel)
        code.emit("str", more_pairs, self.more_pairs)

    def group(self) -> Turn:
        code, output = self.code, self.groups.output
        sources, more_pairs = code.numbered("source", ("r5", "r8")), code.register("more_pairs", "r6")
        with aside(code) as start:
            code.ldrd(sources[1], self.outputs[1], self.second_pixel)
            code.ldr(more_pairs, self.more_pairs)
            code.mov(sources[0], self.workspace)
            code.mov(self.outputs[0], output)
            code.add(self.outputs[1], self.outputs[1], output)
            code.add(output, output, LANES * self.geometry.output.bytes)
            self._load_constants()
        products, stores = self._pair([post(source, self.column_bytes) for source in sources])
        cuts = range(len(products) // 2 + 1, len(products) + 1)
        turn = best_turn([*products, *stores], cuts, self.groups.tiles.band.cpu.timing)
        return Turn([*start, *turn.start], repeated_turns(code, "more_pairs", more_pairs, turn), turn.end)


class ShortRun(_Finishing):
    """Finishes a run with no loop. Where a band of two lines has only one, that is finished twice."""

    def set_up(self, pixels: int, spare: Register) -> None:
        code = self.code
        self.second_sums, self.to_output = code.registers(second_sums="r9", to_output="r0")
        self.pairs = pixels if self.lines == 2 else -(-pixels // 2)
        if self.lines == 1:
            code.add(self.second_sums, self.workspace, pixels // 2 * self.column_bytes)
            code.load_constant(self.to_output, pixels // 2 * self.geometry.output_step)
            return
        code.ldr(spare, code.stack_argument(5))
        code.load_constant(self.to_output, self.geometry.output_line_bytes)
        code.sub(spare, spare, 1)
        code.mul(self.to_output, self.to_output, spare)
        code.add(self.second_sums, self.workspace, spare, f"lsl #{PIXEL_BYTES.bit_length() - 1}")

    def group(self) -> Turn:
        code, geometry, sources = self.code, self.geometry, (self.workspace, self.second_sums)
        self.outputs[0] = output = self.groups.output
        with aside(code) as start:
            code.add(self.outputs[1], output, self.to_output)
            self._load_constants()
        places = range(0, self.pairs * self.column_bytes, self.column_bytes)
        *middle, end = chain(*(self._pair([at(source, place) for source in sources]) for place in places))
        with aside(code) as back:
            to_next_group = LANES * geometry.output.bytes - self.pairs * geometry.output_step
            code.add_constant(output, output, to_next_group)
        return Turn(start, [*chain(*middle)], [*end, *back])
