"""Inputs that a function of the user's supplies a few rows at a time."""

import subprocess

import pytest

from tvm_cmsis_ext import api
from tvm_cmsis_ext.testing import Network, assert_matches_tflm, load_bytes, random_cnn

pytestmark = pytest.mark.relax

# Fails at the row that the command line names, and prints the rows that it was asked for.
CAMERA = """
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "model.h"
static int next, broken;
int model_read_input(int index, void *destination, int first_row, int rows) {
    assert(index == 0 && first_row == next && rows > 0);
    memset(destination, 0, rows * MODEL_INPUT_0_ROW_BYTES);
    next += rows;
    return next > broken;
}
int main(int argc, char **argv) {
    void *arena = aligned_alloc(16, MODEL_ARENA_BYTES);
    broken = atoi(argv[argc - 1]);
    assert(!model_init(arena) && !model_input(arena, 0));
    int status = model_run(arena);
    printf("%d %d %d", status, next, MODEL_INPUT_0_ROWS);
}
"""


def classifier(shape=(1, 64, 48, 3)):
    net = Network(0)
    image = net.input(shape)
    x = net.conv(net.conv(image if len(shape) > 2 else net.reshape(image, (1, 64, 48, 3)), 4, 3, 2), 8, 3, 2)
    return net.build(net.reduce("MEAN", x, (1, 2)))


@pytest.mark.parametrize(("cpu", "shape"), [("cortex-m4", (1, 64, 48, 3)), ("host", (1, 64 * 48 * 3))])
def test_the_image_is_never_whole(cpu, shape):
    run = assert_matches_tflm(classifier(shape), cpu, ram="min", input_rows=True, profile=True)
    assert run.program.arena_bytes < 64 * 48 * 3 / 4
    assert run.profile is None or run.profile.static_bytes == 0


@pytest.mark.parametrize("seed", range(3))
def test_seeded_models_stay_exact(seed):
    assert_matches_tflm(random_cnn(seed), ram="min" if seed else None, input_rows=True)


def test_inputs_may_be_several_unused_or_outputs():
    net = Network(0)
    first, _unused, second, echoed = (net.input((1, 16, 8, 4)) for _ in range(4))
    total = net.binary("ADD", net.conv(second, 4, 3), first)
    assert_matches_tflm(net.build(net.conv(total, 2, 3), echoed), ram="min", input_rows=True)


def test_rows_are_asked_for_once_in_order_and_a_failure_ends_the_run(tmp_path):
    api.compile(load_bytes(classifier()), "host", tmp_path, ram="min", input_rows=True)
    (tmp_path / "camera.c").write_text(CAMERA)
    subprocess.run(["cc", "-Wall", "-Wextra", "-Werror", "camera.c", "model.c"], cwd=tmp_path, check=True)

    def outcome(broken_row):
        return [int(word) for word in subprocess.check_output([tmp_path / "a.out", str(broken_row)]).split()]

    assert outcome(64) == [0, 64, 64]
    status, asked, _ = outcome(10)
    assert status == 1 and 10 < asked < 64
