"""The benchmark script runs, and compares with a baseline. Its figures are not tested."""

import json
import shutil
import subprocess
import sys

import pytest
from conftest import ROOT

pytestmark = pytest.mark.relax


def benchmark(*arguments):
    command = [sys.executable, ROOT / "scripts/benchmark.py", *arguments, "--cpu", "cortex-m55"]
    return subprocess.run(command, capture_output=True, text=True, check=True)


def test_a_folder_is_compared_with_its_index_and_a_bad_file_is_skipped(tmp_path):
    shutil.copy(ROOT / "examples/digits/digits.tflite", tmp_path)
    (tmp_path / "empty.tflite").touch()
    baseline = {"cortex-m55": {"cycles": 1_234_567, "flash": 1000}}
    (tmp_path / "INDEX.json").write_text(json.dumps({"digits": {"cmsis_nn": baseline}}))
    done = benchmark("models", tmp_path)
    assert "| digits | cortex-m55 |" in done.stdout
    assert "| 1,234,567 |" in done.stdout
    assert "geometric mean" in done.stdout
    assert "skipped empty" in done.stderr


@pytest.mark.parametrize("command", ["layers", "cnns"])
def test_seeded_models(command):
    assert benchmark(command, "--count", "2").stdout.count("| cortex-m55 |") == 2
