#!/usr/bin/env python3
"""Prints the table of docs/memory.md: the default and the smallest plan, as shares of TFLM's arena.

RAM is the arena and the stack measured on QEMU. Cycles are the compiler's estimates.
"""

import argparse
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

from benchmark_models import cnn

from tvm_cmsis_ext import api, importers
from tvm_cmsis_ext.data import samples
from tvm_cmsis_ext.planning.order import whole_peak
from tvm_cmsis_ext.targets.runner import execute
from tvm_cmsis_ext.testing import load_bytes

CNNS = ("mlperf_kws", "mlperf_ic", "mlperf_vww", "person_detect", "mobilenet_v2")
CPUS = ("cortex-m55", "cortex-m7", "cortex-m4", "cortex-m0")


class Shares(NamedTuple):
    """Each is of the default plan, then of the smallest."""

    ram: list[float]  # of the baseline
    cycles: list[float]  # of the fastest plan's


def measure(model: api.Model, baseline: int, cpu: str, input_rows: bool) -> Shares:
    shares = Shares([], [])
    for ram in (None, "min"):
        program = api.compile(model, cpu, ram=ram, input_rows=input_rows)
        stack = execute(program, samples.seeded(program.graph, 1, 0)[0]).stack_bytes or 0
        shares.ram.append((program.arena_bytes + stack) / baseline)
        shares.cycles.append(program.estimated_cycles / program.front[-1].estimated_cycles)
    return shares


def print_row(title: str, baseline: str, cells: Iterable[Iterable[float]]) -> None:
    pairs = (" / ".join(f"{share:.2f}" for share in cell) for cell in cells)
    print(f"| {' | '.join([title, baseline, *pairs])} |", flush=True)


def print_means(title: str, models: Sequence[list[Shares]]) -> None:
    for field, name in (("ram", f"**{title}**"), ("cycles", "Their cycles, over the fastest plan's")):
        by_cpu = ([getattr(shares, field) for shares in column] for column in zip(*models, strict=True))
        print_row(name, "", (map(geometric_mean, zip(*pairs, strict=True)) for pairs in by_cpu))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", help="holds NAME/model.tflite, and INDEX.json")
    parser.add_argument("names", nargs="*", default=CNNS)
    parser.add_argument("--cpu", nargs="+", default=CPUS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=10, help="of seeded CNNs")
    parser.add_argument("--input-rows", action="store_true")
    args = parser.parse_args()

    def on_each_cpu(model: api.Model, baseline: int) -> list[Shares]:
        return [measure(model, baseline, cpu, args.input_rows) for cpu in args.cpu]

    titles = (cpu.removeprefix("cortex-").upper() for cpu in args.cpu)
    print(f"| Model | TFLM | {' | '.join(titles)} |\n|---|{'--:|' * (1 + len(args.cpu))}")
    if args.folder:
        index, named = json.loads((args.folder / "INDEX.json").read_text()), []
        for name in args.names:
            arena = index[name]["tflm_tensor_arena"]
            named.append(on_each_cpu(importers.load(args.folder / name / "model.tflite"), arena))
            print_row(f"`{name}`", f"{arena:,}", (shares.ram for shares in named[-1]))
        print_means("Geometric mean", named)
    if seeded := [load_bytes(cnn(seed)[1]) for seed in range(args.seed, args.seed + args.count)]:
        results = [on_each_cpu(model, whole_peak(api.inspect(model))) for model in seeded]
        print_means(f"{args.count} seeded CNNs", results)


if __name__ == "__main__":
    main()
