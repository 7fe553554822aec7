"""The benchmark script runs, and compares with a baseline. Its figures are not tested."""

import os
import shutil
import subprocess
import sys

import pytest
from conftest import ROOT

pytestmark = pytest.mark.relax


def benchmark(*arguments):
    command = [
        sys.executable,
        ROOT / "scripts/benchmark.py",
        *arguments,
        "--cpu",
        "cortex-m55",
        "--jobs",
        "1",
    ]
    return subprocess.run(command, capture_output=True, text=True, check=True)


def test_a_folder_is_measured_on_a_part_and_a_bad_file_is_skipped(tmp_path):
    shutil.copy(ROOT / "examples/digits/digits.tflite", tmp_path)
    (tmp_path / "empty.tflite").touch()
    done = benchmark("models", tmp_path, "--part", "apollo510", "--untuned")
    assert "| digits | cortex-m55 (apollo510) |" in done.stdout
    assert done.stdout.rstrip().endswith("% |")
    assert "skipped empty" in done.stderr


@pytest.mark.parametrize("command", ["layers", "cnns", "shapes"])
def test_seeded_models(command):
    assert benchmark(command, "--seed", "3", "--count", "1").stdout.count("| cortex-m55 |") == 1


def test_the_baseline_is_kept_for_each_part(tmp_path):
    if not (library := os.environ.get("CMSIS_NN_M55")):
        pytest.skip("needs a build of CMSIS-NN in CMSIS_NN_INCLUDE and CMSIS_NN_M55")
    options = ["layers", "--count", "1", "--part", "typical", "tcm", "--cache", tmp_path]
    options += ["--link", library, "--include", os.environ["CMSIS_NN_INCLUDE"]]
    first = benchmark(*options).stdout
    assert first.count("geometric mean") == 2
    kept = {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}
    assert benchmark(*options).stdout == first
    assert [path.stat().st_mtime_ns for path in tmp_path.iterdir()] == list(kept.values())
    assert len(kept) == 2
