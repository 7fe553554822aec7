#!/usr/bin/env python3
"""Measures the generated kernels on QEMU, beside CMSIS-NN's if you give a build of it.

    benchmark.py models FOLDER [NAME ...]   every model file under FOLDER, or those named
    benchmark.py cnns                       seeded CNNs of five families
    benchmark.py layers                     seeded single layers, and the worst ratios among them

Cycles are estimates. Without a library, the baseline comes from FOLDER/INDEX.json if it has one.
"""

import argparse
import json
import statistics
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from benchmark_models import LAYER_KINDS, cnn, single_layer

from tvm_cmsis_ext import api, importers
from tvm_cmsis_ext.errors import Error
from tvm_cmsis_ext.targets.toolchain import Toolchain
from tvm_cmsis_ext.testing import load_bytes

WORST_LISTED = 20
Case = tuple[str, api.Model, dict]  # a name, a module, and what the index says of it


@dataclass(frozen=True)
class Result:
    name: str
    cpu: str
    cycles: int
    flash: int
    ram: int
    baseline: dict[str, int]  # CMSIS-NN's cycles and flash, if known
    limited: tuple[int, int] | None  # the RAM and cycles of the plan that --ram asks for
    agrees: bool  # every run gave the same outputs

    @property
    def speedup(self) -> float | None:
        return self.baseline["cycles"] / self.cycles if self.baseline else None

    def row(self) -> str:
        cells = [self.name, self.cpu, f"{self.cycles:,}", "", "", f"{self.flash:,}", "", f"{self.ram:,}"]
        if self.baseline:
            cells[3:5] = f"{self.baseline['cycles']:,}", f"{self.speedup:.2f}x"
            cells[6] = f"{self.flash / self.baseline['flash']:.2f}x"
        if self.limited:
            cells += f"{self.limited[0]:,}", f"{self.limited[1] / self.cycles - 1:+.1%}"
        return f"| {' | '.join(cells)} |{'' if self.agrees else ' OUTPUTS DIFFER'}"


def cases(args: argparse.Namespace) -> Iterator[Case]:
    if args.command != "models":
        for seed in range(args.seed, args.seed + args.count):
            name, file = cnn(seed) if args.command == "cnns" else single_layer(seed, tuple(args.kinds))
            yield name, load_bytes(file), {}
        return
    index = args.folder / "INDEX.json"
    facts = json.loads(index.read_text()) if index.exists() else {}
    for path in sorted(args.folder.rglob("*")):
        name = path.parent.name if path.stem == "model" else path.stem
        if path.suffix in (".tflite", ".onnx", ".nnef") and (name in args.names or not args.names):
            try:
                yield name, importers.load(path), facts.get(name, {})
            except Error as error:
                print(f"skipped {name}: {error}", file=sys.stderr)


def measure(case: Case, cpu: str, args: argparse.Namespace) -> Result:
    name, module, facts = case
    toolchain = Toolchain(compiler=args.cc, optimization=args.opt)
    generated = partial(
        api.run, module, cpu, toolchain=toolchain, remove_dead_filters=not args.keep_dead_filters
    )
    ours, others = generated(), []
    baseline, limited = facts.get("cmsis_nn", {}).get(cpu, {}), None
    if args.ram:
        others.append(lean := generated(ram=args.ram))
        limited = lean.profile.ram_bytes, lean.profile.cycles
    if args.link:
        library = Toolchain(includes=(args.include,), libraries=(Path(args.link.format(cpu=cpu)),))
        others.append(theirs := api.run(module, cpu, toolchain=library, kernels="cmsis-nn"))
        baseline = {"cycles": theirs.profile.cycles, "flash": theirs.profile.flash_bytes}
    agrees = all(all(map(np.array_equal, ours.outputs, other.outputs)) for other in others)
    costs = ours.profile
    return Result(name, cpu, costs.cycles, costs.flash_bytes, costs.ram_bytes, baseline, limited, agrees)


def draw_chart(results: list[Result], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.hashsalt": "chart", "svg.fonttype": "none"})
    names, cpus = (list(dict.fromkeys(getattr(each, key) for each in results)) for key in ("name", "cpu"))
    speedups = {cpu: [each.speedup for each in results if each.cpu == cpu] for cpu in cpus}
    figure, axes = plt.subplots(figsize=(8, 3.2), layout="constrained")
    for index, (cpu, values) in enumerate(speedups.items()):
        places = np.arange(len(names)) + (index - (len(cpus) - 1) / 2) * 0.8 / len(cpus)
        axes.bar_label(axes.bar(places, values, 0.8 / len(cpus), label=cpu), fmt="%.1f", fontsize=8)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(xticks=range(len(names)), xticklabels=names, ylabel="Speed-up over CMSIS-NN (estimated)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left")
    figure.savefig(path, metadata={"Date": None})


def parse_arguments() -> argparse.Namespace:
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("--cpu", nargs="+", default=["cortex-m55", "cortex-m4", "cortex-m0"])
    common.add_argument("--include", type=Path, help="CMSIS-NN's Include folder")
    common.add_argument("--link", help="the built library; {cpu} stands for each CPU's name")
    common.add_argument("--cc", default="gcc", help="gcc, or the command of a clang")
    common.add_argument("--opt", default="2", help="what follows -O")
    common.add_argument("--ram", help="also measure the plan for this limit, or for min")
    common.add_argument("--keep-dead-filters", action="store_true")
    common.add_argument("--chart", type=Path, help="draw the speed-ups into this file (needs matplotlib)")
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    models = commands.add_parser("models", parents=[common])
    models.add_argument("folder", type=Path)
    models.add_argument("names", nargs="*")
    for name, count in (("cnns", 10), ("layers", 60)):
        seeded = commands.add_parser(name, parents=[common])
        seeded.add_argument("--seed", type=int, default=0)
        seeded.add_argument("--count", type=int, default=count)
    seeded.add_argument("--kinds", nargs="+", choices=LAYER_KINDS, default=LAYER_KINDS)
    args = parser.parse_args()
    if bool(args.link) != bool(args.include):
        parser.error("--include and --link go together")
    return args


def main() -> int:
    args = parse_arguments()
    titles = ["Model", "CPU", "Cycles", "CMSIS-NN", "Speed-up", "Flash", "Of CMSIS-NN's", "RAM"]
    titles += [f"RAM with {args.ram}", "Its cycles"] if args.ram else []
    print(f"| {' | '.join(titles)} |", "|---" * len(titles) + "|", sep="\n")
    results = []
    for case in cases(args):
        for cpu in args.cpu:
            results.append(measure(case, cpu, args))
            print(results[-1].row(), flush=True)
    if args.command == "layers" and args.link:
        worst = sorted(results, key=lambda result: result.speedup or 0)[:WORST_LISTED]
        print("\nThe worst ratios:", *(result.row() for result in worst), sep="\n")
    print()
    for cpu in args.cpu:
        if speedups := [result.speedup for result in results if result.cpu == cpu and result.speedup]:
            mean = statistics.geometric_mean(speedups)
            print(f"{cpu}: geometric mean {mean:.2f}x, least {min(speedups):.2f}x")
    if args.chart:
        draw_chart([result for result in results if result.baseline], args.chart)
    return 0 if all(result.agrees for result in results) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Error as error:
        sys.exit(f"error: {error}")
