"""Reads what a self-test printed on a board, from among whatever else a serial terminal saved."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from tvm_cmsis_ext.codegen.program import Program
from tvm_cmsis_ext.data.samples import contents
from tvm_cmsis_ext.errors import Error

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_RECORD = re.compile(  # as codegen/writers/self_test.c.j2 prints them
    r"self-test ([0-9a-f]{8}): "
    r"(?:begin|(layer \d+|total|stack|wrong|end): (\d+) (?:cycles|bytes|values|as a sum))"
)


@dataclass(frozen=True)
class Measurement:
    layer_cycles: list[int]  # in the order of `Program.schedule`
    cycles: int  # of a run of its own, in which no layer is timed
    stack_bytes: int
    wrong_values: int


def read_log(path: Path, program: Program) -> Measurement:
    """The last self-test of `program` that ran to its end."""
    text = contents(path).decode(errors="replace")  # a line has noise as a board resets
    running: dict[str, dict[str, int]] = defaultdict(dict)
    ended = {}
    for build, key, number in _RECORD.findall(" ".join(_COLOUR.sub("", text).lower().split())):
        if not key:
            running[build] = {}
            continue
        running[build][key] = int(number)
        if key == "end":
            ended[build] = running.pop(build)
    if program.build_id in ended:
        return _measurement(path, ended[program.build_id], len(program.schedule))
    if program.build_id in running:
        raise Error(f"{path} stops before the self-test's last line: save the log after that line")
    if others := [*ended, *running]:
        raise Error(
            f"{path} is of another build ({others[-1]}, and this is {program.build_id}): give run the model "
            "and the options that compile had, such as --part, --cpu and --ram"
        )
    raise Error(f"{path} has no line of a self-test: it must be the board's output, as ASCII or UTF-8 text")


def _measurement(path: Path, figures: dict[str, int], layers: int) -> Measurement:
    keys = [*(f"layer {index}" for index in range(layers)), "total", "stack", "wrong"]
    if missing := [key for key in keys if key not in figures]:
        raise Error(f"{path} is damaged: the self-test's line for {missing[0]!r} is lost or garbled")
    *layer_cycles, cycles, stack_bytes, wrong_values = numbers = [figures[key] for key in keys]
    if sum(numbers) % 2**32 != figures["end"]:
        raise Error(f"{path} is damaged: the self-test's figures do not add up to the sum in its last line")
    return Measurement(layer_cycles, cycles, stack_bytes, wrong_values)
