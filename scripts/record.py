#!/usr/bin/env python3
"""Profiles small seeded models on four cores, and compares the figures with those in record.txt.

It prints each line that changed, and fails if any did. If a change is meant, --write records it.
Another gcc compiles other code, so with one only the outputs must agree.
The last column names any estimate of the planner's that is not close to the profile, so that shows too.
"""

import argparse
import hashlib
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from record_models import MODELS

from tvm_cmsis_ext import api, importers
from tvm_cmsis_ext.targets.process import call
from tvm_cmsis_ext.targets.toolchain import ARM_GCC

RECORD = Path(__file__).with_name("record.txt")
CORES = ("m55", "m7", "m4", "m0")
COSTS = ("cycles", "ram", "flash")
CLOSE = {"cycles": (0.8, 1.25), "flash": (0.98, 1.2)}  # an estimate, over the profile's figure


class Line(NamedTuple):
    model: str
    core: str
    cycles: int
    ram: int  # bytes of arena, static data and measured stack
    flash: int
    outputs: str  # their digest
    estimates: str

    def __str__(self) -> str:
        return "{:<24}{:<6}{:>10}{:>8}{:>8}  {:<10}{}".format(*self)

    def changes_from(self, old: "Line") -> str:
        ratios = {cost: getattr(self, cost) / getattr(old, cost) for cost in COSTS}
        changes = [f"{cost} {ratio - 1:+.2%}" for cost, ratio in ratios.items() if ratio != 1]
        changes += ["OTHER OUTPUTS"] * (self.outputs != old.outputs)
        return ", ".join(changes + [f"estimates were {old.estimates}"] * (self.estimates != old.estimates))


def read_record() -> tuple[str, dict[tuple[str, str], Line]]:
    """The compiler that it was made with, and its lines by model and core."""
    compiler, _, *rows = RECORD.read_text().splitlines()
    lines = (Line(*cells[:2], *map(int, cells[2:5]), *cells[5:]) for cells in map(str.split, rows))
    return compiler, {line[:2]: line for line in lines}


def write_record(compiler: str, lines: dict[tuple[str, str], Line]) -> None:
    ordered = [lines[model, core] for model in MODELS for core in CORES if (model, core) in lines]
    RECORD.write_text("".join(f"{row}\n" for row in (compiler, Line._make(Line._fields), *ordered)))


def measure(args: argparse.Namespace, model: str) -> list[tuple[Line, str]]:
    """Each core's line, and what --layers prints below it."""
    build, suffix, options = MODELS[model]
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, model + suffix)).write_bytes(build())
        module = importers.load(path)
    runs = {core: api.run(module, f"cortex-{core}", **options) for core in args.cores}
    return [(line_of(model, core, run), layers_of(run)) for core, run in runs.items()]


def line_of(model: str, core: str, run: api.Run) -> Line:
    if not (costs := run.profile):
        sys.exit(f"error: {run.why_no_profile}")
    digest = hashlib.sha256(b"".join(values.tobytes() for values in run.outputs)).hexdigest()[:8]
    program = run.program
    ratios = {
        "cycles": program.estimated_cycles / costs.cycles,
        "flash": program.flash_bytes / costs.flash_bytes,
    }
    misses = [
        f"{cost}={ratios[cost]:.2f}x"
        for cost, (low, high) in CLOSE.items()
        if not low <= ratios[cost] <= high
    ]
    return Line(
        model, core, costs.cycles, costs.ram_bytes, costs.flash_bytes, digest, ",".join(misses) or "close"
    )


def layers_of(run: api.Run) -> str:
    return "\n".join(
        f"  {entry.kernel.name:<38}{cost.cycles:>10}, estimated {entry.estimated_cycles / cost.cycles:.2f}x"
        for entry, cost in zip(run.program.schedule, run.profile.layers, strict=True)
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the models whose names hold one of these")
    parser.add_argument("--cores", nargs="+", choices=CORES, default=CORES)
    parser.add_argument("--layers", action="store_true", help="print every line, and each layer's cycles")
    parser.add_argument("--write", action="store_true", help="put the new figures in the record")
    parser.add_argument("--jobs", type=int, default=1, help="how many models to run at once")
    args = parser.parse_args()
    args.models = [name for name in MODELS if any(word in name for word in args.words or [""])]
    if not args.models:
        parser.error(f"no model has such a name: choose from {', '.join(MODELS)}")
    return args


def main() -> int:
    args, compiler = parse_arguments(), f"{ARM_GCC} {call(ARM_GCC, '-dumpversion').strip()}"
    recorded_with, record = read_record()
    if compiler != recorded_with:
        print(f"The record is from {recorded_with}, and this is {compiler}: only the outputs must agree.")
    differing, lines = 0, {}
    with ProcessPoolExecutor(args.jobs) as pool:
        for line, layers in chain.from_iterable(pool.map(partial(measure, args), args.models)):
            old, lines[line[:2]] = record.get(line[:2]), line
            if line != old or args.layers:
                print(line, line.changes_from(old) if old else "new", sep="  ", flush=True)
            if args.layers:
                print(layers)
            differing += line != old if compiler == recorded_with else not old or line.outputs != old.outputs
    if args.write:
        write_record(compiler, record | lines if compiler == recorded_with else lines)
    print(f"{differing} of {len(lines)} lines differ from the record", "as it was" * args.write)
    return 1 if differing and not args.write else 0


if __name__ == "__main__":
    sys.exit(main())
