"""The planner's estimate against the profile, on layers whose time is not all in their instructions."""

import numpy as np
import pytest

from tvm_cmsis_ext import api
from tvm_cmsis_ext.testing import Network, load_bytes

pytestmark = pytest.mark.relax


def max_pool(net, shape, kernel, stride):
    return net.pool("MAX_POOL_2D", net.input(shape), kernel, stride, "SAME")


CASES = {
    "words that are not aligned": ("m4", lambda net: max_pool(net, (1, 12, 12, 5), 3, 1)),
    "a table beyond the cache": ("m4", lambda net: net.softmax(net.input((2, 1000)))),
    "more pointers than low registers": ("m0", lambda net: max_pool(net, (1, 9, 9, 8), 5, 1)),
    "a gather that waits for its offsets once": (
        "m55",
        lambda net: net.transpose(net.input((1, 16, 32, 3)), (0, 3, 1, 2)),
    ),
    "a routine beyond the cache": (
        "m4",
        lambda net: net.matmul(net.input((16, 56)), net.input((5, 56)), adjoint_y=True),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_estimate_is_near_the_profile(case):
    core, layer = CASES[case]
    net = Network(0)
    run = api.run(load_bytes(net.build(layer(net))), f"cortex-{core}")
    assert 0.8 <= run.program.estimated_cycles / run.profile.cycles <= 1.25


def rows_chosen(net):
    x, y = net.input((6, 3)), net.input((6, 3))
    return net.operator("SELECT", [net.stored(np.arange(6) % 2 == 0), x, y], net.like(x, x.sample))


def padded(net):
    return net.pad(net.input((1, 6, 9, 5)), [(0, 0), (1, 1), (1, 1), (0, 0)])


def small_run(core, dtype, layer):
    net = Network(0, dtype)
    return api.run(load_bytes(net.build(layer(net))), f"cortex-{core}")


SMALL = {
    "layers that share a routine": (
        "m0",
        "int8",
        lambda net: net.transpose_conv(net.input((1, 2, 2, 8)), 4, 2),
    ),
    "routines that outgrow the cache together": (
        "m4",
        "int8",
        lambda net: net.matmul(net.input((12, 3, 13)), net.input((12, 3, 13)), adjoint_y=True),
    ),
    "a clamp in software": (
        "m0",
        "float32",
        lambda net: net.conv(net.input((1, 6, 6, 1)), 5, activation="RELU_N1_TO_1"),
    ),
    "the neighbours of a resize": (
        "m0",
        "int8",
        lambda net: net.resize("RESIZE_BILINEAR", net.input((1, 3, 15, 2)), (3, 16)),
    ),
    "short inner loops": ("m55", "float32", rows_chosen),
    "constant rows, and fills that become memset": ("m0", "int8", padded),
}


@pytest.mark.parametrize("case", SMALL)
def test_the_cycles_of_a_small_model_are_near_the_profile(case):
    run = small_run(*SMALL[case])
    assert 0.8 <= run.program.estimated_cycles / run.profile.cycles <= 1.25


@pytest.mark.parametrize("core", ["m55", "m0"])
def test_the_flash_of_the_entry_points_is_near_the_profile(core):
    run = small_run(core, "int8", lambda net: net.slice(net.input((1, 5, 4, 8)), np.s_[:, 2:, :, :]))
    assert [entry.kernel.name for entry in run.program.schedule] == ["no_copy"]
    assert 0.98 <= run.program.flash_bytes / run.profile.flash_bytes <= 1.2


def test_the_estimate_of_an_arg_max_counts_comparisons_in_software():
    net = Network(0, dtype="float32")
    run = api.run(load_bytes(net.build(net.argmax(net.input((30, 20))))), "cortex-m0")
    assert 0.8 <= run.program.estimated_cycles / run.profile.cycles <= 1.25


@pytest.mark.parametrize("core", ["m55", "m4", "m0"])
def test_the_estimate_of_plain_c_leaves_out_its_rare_cases(core):
    """A sine has a long path for vast angles."""
    net = Network(0, dtype="float32")
    x = net.input((10, 30))
    y = net.operator("SIN", [x], net.tensor(x.sample, "float32"))
    run = api.run(load_bytes(net.build(y)), f"cortex-{core}", np.linspace(0.1, 9, 300).reshape(10, 30))
    assert [entry.kernel.name for entry in run.program.schedule] == ["tvm_fallback"]
    assert 0.8 <= run.program.estimated_cycles / run.profile.cycles <= 1.25
