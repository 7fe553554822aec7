"""QEMU's plugin interface changes between versions, and some builds have none."""

import os
import shutil
import subprocess

import numpy as np
import pytest
from conftest import ROOT

from tvm_cmsis_ext import api
from tvm_cmsis_ext.reports import page, summary, text
from tvm_cmsis_ext.targets import plugins
from tvm_cmsis_ext.targets.executable import HARNESS
from tvm_cmsis_ext.targets.runner import QEMU

pytestmark = pytest.mark.relax
DIGITS = ROOT / "examples" / "digits" / "digits.tflite"


@pytest.mark.parametrize(
    ("version", "expected"), [("7.2.22", 1), ("8.2.0", 1), ("9.0.0", 2), ("11.0.3", 2), ("11.1.0", 7)]
)
def test_the_api_is_one_that_this_qemu_takes(version, expected, monkeypatch):
    monkeypatch.setattr(plugins, "call", lambda *_: f"QEMU emulator version {version} (Debian 1:{version})")
    assert plugins._api_version() == expected


API_7 = """#include "qemu_plugin.h"
static Block *seen;
static int ends;
static void translated(Block *block) { seen = block; }
static void finished(void) { ends++; }
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t id, void (*call)(Block *, void *), void *data) {
    call((Block *)&ends, data);
}
void qemu_plugin_register_atexit_cb(uint64_t id, void (*call)(void *), void *data) { call(data); }
int main(void) { return qemu_plugin_install(1, NULL, 0, NULL) || seen != (Block *)&ends || ends != 1; }
"""


def test_the_callbacks_suit_a_stand_in_for_api_7(tmp_path):
    command = ["cc", "-Werror", "-DAPI_VERSION=7", f"-I{HARNESS}", "-xc", "-", "-o", tmp_path / "host"]
    subprocess.run(command, input=API_7, text=True, check=True)
    assert subprocess.run(tmp_path / "host").returncode == 0


def refuse_the_api(monkeypatch, tmp_path):
    monkeypatch.setattr(plugins, "_api_version", lambda: 99)


def hide_the_host_compiler(monkeypatch, tmp_path):
    tools = [f"arm-none-eabi-{tool}" for tool in ("gcc", "nm", "objdump", "size")]
    for tool in (QEMU, *tools):
        os.symlink(shutil.which(tool), tmp_path / tool)
    monkeypatch.setenv("PATH", str(tmp_path))


@pytest.mark.parametrize(
    ("obstacle", "reason"), [(refuse_the_api, "API version 99"), (hide_the_host_compiler, "cc was not found")]
)
def test_a_run_without_the_plugin_gives_outputs_and_the_reason(obstacle, reason, monkeypatch, tmp_path):
    expected = api.run(DIGITS, "host").outputs
    obstacle(monkeypatch, tmp_path)
    run = api.run(DIGITS, "cortex-m4")
    np.testing.assert_array_equal(run.outputs, expected)
    facts = summary.of_run(run, clock_mhz=100)
    assert run.profile is None
    assert reason in text.run(facts) and reason in page.render(facts, "digits")
