"""A depthwise tile for DSP cores: some pixels of one line of one channel, in straight-line code.

Each word of the band holds two neighbouring columns, so `smlad` takes two taps at once, and a word is loaded
once for all the pixels that read it. As many of the channel's constants as fit stay in registers from tile
to tile, and the others are in the frame.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import groupby, islice
from typing import NamedTuple

from tvm_cmsis_ext.codegen.cursor import Cursor
from tvm_cmsis_ext.codegen.kernels.weighted.dsp.finish import ScalarFinish
from tvm_cmsis_ext.codegen.kernels.weighted.dsp.pairs import REACH
from tvm_cmsis_ext.machine.allocation import Draft
from tvm_cmsis_ext.machine.assembly import CORE_REGISTERS
from tvm_cmsis_ext.machine.core import Core
from tvm_cmsis_ext.machine.cpu import Isa
from tvm_cmsis_ext.machine.effects import effects_of
from tvm_cmsis_ext.machine.instruction import SP, Address, Register, at
from tvm_cmsis_ext.machine.pipeline import Pipeline

FREE_REGISTERS = CORE_REGISTERS[2:]  # beside the band's pointer and the output's
_LEAST_ROOM = 3
Taps = tuple[int, ...]  # one or two places in a filter


class Product(NamedTuple):
    """What one word of the band adds to one pixel."""

    pixel: int
    row: int
    pair: int  # of columns
    half: int  # of that word, in which the first tap's input is
    taps: Taps


class ProductOrder(NamedTuple):
    """A constant from the frame is loaded once in each stage."""

    stage: Callable[[Product], int]
    within: Callable[[Product], tuple]
    finishes_last: bool = False  # no sum is finished before the end of its stage


ORDERS = (
    ProductOrder(lambda each: each.pair, lambda each: (each.pixel // 2, each.row, each.pixel)),
    ProductOrder(lambda each: each.pair // 2, lambda each: (each.row, each.pair, each.pixel)),
    ProductOrder(lambda each: each.row, lambda each: (each.pair, each.pixel), finishes_last=True),
)


@dataclass(frozen=True)
class DepthwiseTile:
    kernel: tuple[int, int]
    step: int  # the columns from one pixel to the next
    pixels: range
    inside: range | None = None  # the columns that are not padding, if the band holds only those

    @cached_property
    def products(self) -> list[Product]:
        height, width = self.kernel
        found, origin = [], self.inside.start if self.inside else 0
        for pixel in self.pixels:
            columns = range(pixel * self.step, pixel * self.step + width)
            held = [each for each in columns if each in (self.inside or columns)]
            for pair, group in groupby(held, lambda column: (column - origin) // 2):
                taps = [column - columns.start for column in group]
                half = (columns.start + taps[0] - origin) % 2
                found += [
                    Product(pixel, row, pair, half, tuple(row * width + tap for tap in taps))
                    for row in range(height)
                ]
        return found


@dataclass(frozen=True)
class Channel:
    """The constants of a channel, a word each. Channels that are equal take the same instructions."""

    words: tuple[Taps, ...]
    finishing: tuple[str, ...]  # the constants of the finish
    mnemonics: tuple[str, ...]  # and its instructions
    finish: ScalarFinish = field(compare=False)

    @classmethod
    def of(cls, tile: DepthwiseTile, finish: ScalarFinish) -> "Channel":
        """A lone tap makes do with half of any word that has it."""
        pairs = sorted({each.taps for each in tile.products if len(each.taps) == 2})
        lone = sorted({tap for each in tile.products for tap in each.taps}.difference(*pairs))
        shared = zip(lone[::2], [*lone[1::2], *lone[-1:]], strict=False)
        code, finishing = Draft(Isa.DSP), tuple(finish.parameters())
        finish.apply(code, code.virtual("sum"), list(map(code.virtual, finishing)))
        return cls((*pairs, *shared), finishing, tuple(each.mnemonic for each in code.instructions), finish)

    @cached_property
    def names(self) -> list[str]:
        """The names of the constants. Those that gain most from a register come first."""
        return [*self.finishing, "bias", *(f"taps{index}" for index in range(len(self.words)))]

    def word_of(self, taps: Taps) -> tuple[str, int]:
        """The constant that holds the taps, and the half that holds the first."""
        index = next(index for index, word in enumerate(self.words) if set(taps) <= set(word))
        return f"taps{index}", self.words[index].index(taps[0])


class Strides(NamedTuple):
    """The distances within the band and the output, and how far a tile moves each pointer, in bytes."""

    row: int  # of the band
    pair: int
    pixel: int  # of the output
    band: int  # how far the tile moves each pointer
    output: int


@dataclass
class TileWriter:
    channel: Channel
    homes: Mapping[str, Register | Address]  # of the constants
    steps: Strides

    def draft(self, tile: DepthwiseTile, order: ProductOrder) -> Draft:
        self.code = code = Draft(Isa.DSP)
        self.band, self.output = (Cursor(code, each) for each in code.registers(band="r0", output="r1"))
        self.sums: dict[int, Register] = {}
        self.values: dict[tuple[int, int], Register] = {}
        left = Counter(each.pixel for each in tile.products)
        products = sorted(tile.products, key=lambda each: (order.stage(each), order.within(each)))
        for _, stage in groupby(products, order.stage):
            self.loaded: dict[str, Register] = {}
            complete = []
            for product in stage:
                self._multiply(product)
                left[product.pixel] -= 1
                if not left[product.pixel]:
                    complete.append(product.pixel)
                    if not order.finishes_last:
                        self._finish(product.pixel)
            for pixel in complete:  # the next stage's loads cost a cycle less after a store
                if order.finishes_last:
                    self._finish(pixel)
                self._store(pixel)
        self.band.move_to(self.steps.band)
        self.output.move_to(self.steps.output)
        return code

    def _multiply(self, product: Product) -> None:
        code, place = self.code, (product.row, product.pair)
        if place not in self.values:
            self.values[place] = code.virtual("inputs")
            code.ldr(
                self.values[place],
                self.band.at(product.row * self.steps.row + product.pair * self.steps.pair, REACH),
            )
        name, half = self.channel.word_of(product.taps)
        weights, start = self._constant(name), self.sums.get(product.pixel) or self._constant("bias")
        self.sums[product.pixel] = total = start if product.pixel in self.sums else code.virtual("sum")
        halves = "d" if len(product.taps) == 2 else "bt"[product.half] + "bt"[half]
        code.emit(f"smla{halves}", total, self.values[place], weights, start)

    def _finish(self, pixel: int) -> None:
        constants = list(map(self._constant, self.channel.finishing))
        self.channel.finish.apply(self.code, self.sums[pixel], constants)

    def _store(self, pixel: int) -> None:
        address = self.output.at(pixel * self.steps.pixel, REACH)
        self.code.emit(f"str{self.channel.finish.plan.output.suffix}", self.sums[pixel], address)

    def _constant(self, name: str) -> Register:
        if isinstance(home := self.homes[name], Register):
            return home
        if name not in self.loaded:
            self.loaded[name] = self.code.virtual(f"framed_{name}")
            self.code.ldr(self.loaded[name], home)
        return self.loaded[name]


class Strategy(NamedTuple):
    order: ProductOrder
    held: list[str]  # the constants in registers
    framed: list[str]
    cycles: int = 0  # of a tile

    @property
    def room(self) -> int:
        """The registers for sums and inputs."""
        return len(FREE_REGISTERS) - len(self.held)


@lru_cache(maxsize=256)
def best_strategy(tile: DepthwiseTile, channel: Channel, core: Core) -> Strategy | None:
    """None if no order fits the registers. Holding fewer constants leaves more room to load early."""

    def fitting(order: ProductOrder) -> Iterator[tuple[Strategy, Draft]]:
        pressure = _LEAST_ROOM  # which only grows as constants move to the frame
        for count in range(len(channel.names), -1, -1):
            strategy = Strategy(order, channel.names[:count], channel.names[count:])
            if pressure > strategy.room:
                continue
            homes: dict[str, Register | Address] = dict.fromkeys(strategy.framed, at(SP))
            homes.update(zip(strategy.held, map(Register, FREE_REGISTERS[strategy.room :]), strict=True))
            draft = TileWriter(channel, homes, Strides(4, 4, 4, 4, 4)).draft(tile, order)
            if (pressure := draft.pressure) <= strategy.room:
                yield strategy, draft

    tried = 1 if core.is_dual_issue else 3  # where loads are nearly free, the most room wins
    ways = [way for order in ORDERS for way in list(islice(fitting(order), 3))[-tried:]]
    timed, hoped_stalls = list[Strategy](), 0
    for strategy, draft in sorted(ways, key=lambda way: len(way[1].lines)):
        # Scheduling is slow, and a longer draft hardly ever has less than half the stalls of a shorter one.
        size = len(draft.lines)
        if core.is_dual_issue or all(size + hoped_stalls < each.cycles for each in timed):
            cycles = Pipeline(core).run(map(effects_of, draft.scheduled(strategy.room, core)))
            timed.append(strategy._replace(cycles=cycles))
            hoped_stalls = (cycles - size) // 2
    return min(timed, key=lambda strategy: (strategy.cycles, len(strategy.framed)), default=None)
