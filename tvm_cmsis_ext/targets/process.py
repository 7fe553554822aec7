"""Calls compilers, binary tools and QEMU."""

import os
import subprocess
from pathlib import Path

from tvm_cmsis_ext.errors import TargetError

_DEBIAN_PACKAGES = {
    "arm-none-eabi-": "gcc-arm-none-eabi libnewlib-arm-none-eabi",
    "qemu-system-arm": "qemu-system-arm",
    "clang": "clang",
}


def missing(tool: str) -> TargetError:
    packages = next((names for stem, names in _DEBIAN_PACKAGES.items() if tool.startswith(stem)), None)
    return TargetError(
        f"{tool} was not found. On Debian or Ubuntu: sudo apt-get install {packages or 'gcc libc6-dev'}"
    )


def start(
    *command: object, cwd: Path | None = None, timeout: float | None = None
) -> subprocess.CompletedProcess[str]:
    """Runs a program to its end, whatever its exit status."""
    try:
        return subprocess.run(
            [str(word) for word in command],
            cwd=cwd,
            env={**os.environ, "TMPDIR": "."} if cwd else None,  # so a killed compiler leaves nothing behind
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=timeout,
        )
    except FileNotFoundError:
        raise missing(str(command[0])) from None


def failure(what: str, log: str) -> TargetError:
    """The error for a tool that failed, with the first lines of its log, which name the cause."""
    return TargetError("\n".join([f"{what}:", *log.strip().splitlines()[:20]]))


def call(*command: object, cwd: Path | None = None) -> str:
    """The output of a program that must succeed."""
    done = start(*command, cwd=cwd)
    if done.returncode:
        raise failure(f"{command[0]} failed", done.stderr)
    return done.stdout
