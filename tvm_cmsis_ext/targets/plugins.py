"""Builds the QEMU plugins that watch a run."""

import re
from collections.abc import Mapping

from tvm_cmsis_ext.targets.executable import HARNESS, Executable, defines
from tvm_cmsis_ext.targets.process import call
from tvm_cmsis_ext.targets.runner import QEMU


def build_plugin(executable: Executable, name: str, settings: Mapping[str, object]) -> str:
    """Compiles harness/`name`.c with `settings` as macros; returns what QEMU's -plugin takes."""
    watched = {name.upper(): executable.address(name) for name in ("watch_start", "watch_stop")}
    (executable.folder / "settings.h").write_text(defines({**watched, **settings}))
    flags = ["-O2", "-shared", "-fPIC", "-I.", f"-DAPI_VERSION={_api_version()}"]
    call("cc", *flags, HARNESS / f"{name}.c", "-o", "plugin.so", cwd=executable.folder)
    return "./plugin.so"


def _api_version() -> int:
    """QEMU 9 refuses version 1, and QEMU 8 version 2. The calls used here are the same in both."""
    major = re.findall(r"version (\d+)", call(QEMU, "--version"))[0]
    return 1 if int(major) < 9 else 2
