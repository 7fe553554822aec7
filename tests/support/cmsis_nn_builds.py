"""Finds the builds of CMSIS-NN that the environment names."""

import os
from pathlib import Path

import pytest

import tvm_cmsis_ext


def library(core):
    include, archive = (os.environ.get(f"CMSIS_NN_{name}") for name in ("INCLUDE", core.upper()))
    if not (include and archive):
        pytest.skip(f"needs a build of CMSIS-NN in CMSIS_NN_INCLUDE and CMSIS_NN_{core.upper()}")
    flags = ("-Wall", "-Wextra", "-Werror")
    toolchain = tvm_cmsis_ext.Toolchain(includes=(Path(include),), libraries=(Path(archive),), flags=flags)
    return {"cpu": f"cortex-{core}", "kernels": "cmsis-nn", "toolchain": toolchain}
