"""The models of the cores, against the figures of Arm's manual, of measurements and of LLVM."""

from pathlib import Path
from runpy import run_path

import pytest

LOOPS = run_path(str(Path(__file__).parents[2] / "scripts/timings.py"))["LOOPS"]


@pytest.mark.parametrize("loop", LOOPS, ids=lambda loop: f"{loop.core}: {loop.body}")
def test_a_loop_takes_the_cycles_that_its_source_gives(loop):
    assert loop.ours == loop.cycles
