"""Builds a test's own firmware on the example's start-up code, and runs it on QEMU."""

import re
import subprocess
from pathlib import Path

from tvm_cmsis_ext.targets.boards import BOARDS
from tvm_cmsis_ext.targets.runner import QEMU

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "firmware"
DIGITS = EXAMPLE.parent / "digits" / "digits.tflite"
STRICT = ("-Wall", "-Wextra", "-Werror")


def call(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    assert not re.search("warning:.*-W|CMake Warning|ld(.lld)?: warning", done.stderr), done.stderr
    return done.stdout


def link_flags(folder):
    """For gcc. The example's linker script, moved to memory that the M3's, M4's and M55's boards all have."""
    script = (
        (EXAMPLE / "corstone-300.ld")
        .read_text()
        .replace("0x28000000, LENGTH = 8M", "0x21000000, LENGTH = 1M")
    )
    (folder / "link.ld").write_text(script)
    return ["-nostartfiles", "--specs=rdimon.specs", "-Wl,--gc-sections", f"-T{folder / 'link.ld'}"]


def boot(firmware, core):
    """What the firmware prints."""
    machine = ["-M", BOARDS[core].machine, "-display", "none", "-nic", "none", "-semihosting", "-icount", "5"]
    return call(QEMU, *machine, "-kernel", firmware, cwd=firmware.parent)
