"""Runs a compiled model on QEMU or the host."""

import subprocess
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tvm_cmsis_ext.codegen.program import Program
from tvm_cmsis_ext.data.samples import from_raw, to_raw
from tvm_cmsis_ext.errors import PluginError, TargetError
from tvm_cmsis_ext.layers import Fallback, UserFunction
from tvm_cmsis_ext.layers.loop import innermost
from tvm_cmsis_ext.targets import elf
from tvm_cmsis_ext.targets.executable import Executable, built
from tvm_cmsis_ext.targets.process import failure, start
from tvm_cmsis_ext.targets.toolchain import Toolchain

QEMU = "qemu-system-arm"
_CPU_FAULT = 13
_FAILURES = {  # the exit statuses of harness/platform.h
    10: "the model's init function returned an error",
    11: "the model's run function returned an error",
    12: "the model wrote outside its arena",
}
_FAULT_CAUSES = {  # by bit of the Configurable Fault Status Register
    9: "an access to memory that does not exist",
    16: "an undefined instruction",
    19: "a floating-point or Helium instruction that the CPU lacks",
    24: "an unaligned access",
}
_SLOWEST_CYCLES_A_SECOND = 1e6  # far below QEMU's speed on a busy machine
_FALLBACK_SECONDS = 600
_LONGEST_WAIT = 7 * 24 * 3600  # the system takes no timeout of a month


@dataclass(frozen=True)
class Execution:
    outputs: list[np.ndarray]  # each with a leading axis of samples
    stack_bytes: int | None  # measured; None on the host


def execute(
    program: Program,
    inputs: Sequence[np.ndarray],
    toolchain: Toolchain | None = None,
    timeout: float | None = None,
) -> Execution:
    """Builds `program` and runs it on each sample. Each of `inputs` has a leading axis of samples.

    The arena starts full of garbage, between guard bytes, and is not cleared between samples.
    """
    with built(program, toolchain) as executable:
        return run_samples(executable, inputs, timeout=timeout)


def run_samples(
    executable: Executable,
    inputs: Sequence[np.ndarray],
    plugin: str | None = None,
    timeout: float | None = None,
) -> Execution:
    program, samples = executable.program, len(inputs[0]) if inputs else 1
    data = to_raw(inputs, program.graph.inputs)
    (executable.folder / "in.bin").write_bytes(samples.to_bytes(4, "little") + data)
    # A plugin follows one core, so the second is not started and the first does both shares of each call.
    (executable.folder / "cores.bin").write_bytes(bytes([1 if plugin else program.cpu.cores]))
    _launch(executable, plugin, timeout or _patience(program, samples))
    written = (executable.folder / "out.bin").read_bytes()
    stack_bytes = int.from_bytes(written[-4:], "little") if executable.board else None
    _check_stack(program, stack_bytes or 0)
    return Execution(from_raw(written[:-4], program.graph.outputs), stack_bytes)


def _check_stack(program: Program, measured: int) -> None:
    """The header's bound takes a user's word for the stack of their own functions."""
    functions = {
        each.function: None for each in innermost(program.graph.layers) if isinstance(each, UserFunction)
    }
    if functions and measured > program.stack_bytes:
        raise TargetError(
            f"the run took {measured:,} bytes of stack, {measured - program.stack_bytes:,} more than the "
            f"header would promise: raise the stack_bytes of {' or '.join(functions)}"
        )


def _patience(program: Program, samples: int) -> float:
    """The seconds after which a run counts as a hang. What TVM's loops cost is not known beforehand."""
    cycles = sum(entry.kernel.cycles(entry.layer.output.rows) for entry in program.schedule)
    has_fallback = any(
        isinstance(layer, Fallback | UserFunction) for layer in innermost(program.graph.layers)
    )
    each = cycles / _SLOWEST_CYCLES_A_SECOND + _FALLBACK_SECONDS * has_fallback
    return min(60 + samples * each, _LONGEST_WAIT)


def _launch(executable: Executable, plugin: str | None, timeout: float) -> None:
    command: list[object] = [executable.path]
    if executable.board:
        command = [QEMU, "-M", executable.board.machine, "-display", "none", "-nic", "none", "-semihosting"]
        command += [
            *executable.board.options,
            "-kernel",
            executable.path.name,
            *(["-plugin", plugin] if plugin else []),
        ]
    try:
        done = start(*command, cwd=executable.folder, timeout=timeout)
    except subprocess.TimeoutExpired:
        raise TargetError(f"the model hangs: it was stopped after {timeout:.0f} seconds") from None
    if done.returncode == _CPU_FAULT:
        raise TargetError(_describe_fault(executable))
    if done.returncode in _FAILURES:
        raise TargetError(_FAILURES[done.returncode])
    if done.returncode and plugin:
        raise PluginError(*failure(f"{QEMU} cannot run with the plugin", done.stderr).args)
    if done.returncode:
        what = QEMU if executable.board else "the model"
        raise failure(f"{what} stopped with status {done.returncode}", done.stderr)


def _describe_fault(executable: Executable) -> str:
    address, status = map(int, np.fromfile(executable.folder / "fault.bin", "<u4"))
    causes = "".join(f": {cause}" for bit, cause in _FAULT_CAUSES.items() if status >> bit & 1)
    return f"a CPU fault in {elf.function_at(executable.path, address)}{causes}"
