"""What scripts/setup.sh asks of pip, with stand-ins for pip and the system's package tools."""

import os
import shutil
import subprocess

import pytest
from conftest import ROOT


def set_up(folder, pip, *words):
    """`pip` is the body of its stand-in."""
    shutil.copytree(ROOT / "scripts", folder / "scripts")
    tools = folder / ".venv" / "bin"
    tools.mkdir(parents=True)
    for name, body in {"pip": pip, "dpkg-query": "echo ok installed", "apt-get": "exit 1"}.items():
        (tools / name).write_text(f"#!/bin/sh\n{body}\n")
        (tools / name).chmod(0o755)
    environment = {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}"}
    return subprocess.run(
        [folder / "scripts/setup.sh", *words], env=environment, capture_output=True, text=True
    )


@pytest.mark.parametrize("has_tflm", [True, False])
def test_a_user_gets_what_check_needs_where_it_exists(has_tflm, tmp_path):
    done = set_up(tmp_path, f'case "$*" in *check]) touch asked; exit {int(not has_tflm)} ;; esac')
    assert done.returncode == 0 and (tmp_path / "asked").exists()
    assert ("x86-64 Linux" in done.stderr) != has_tflm


@pytest.mark.parametrize("words", [[], ["test"]])
def test_only_the_tests_get_pytorch_and_only_its_cpu_build(words, tmp_path):
    assert set_up(tmp_path, 'echo "$*" >>asked', *words).returncode == 0
    asked = [line for line in (tmp_path / "asked").read_text().splitlines() if "torch" in line]
    assert len(asked) == len(words) and all("+cpu" in line for line in asked)
