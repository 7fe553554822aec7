"""The planner's estimate against the profile, on layers whose time is not all in their instructions."""

import numpy as np
import pytest

from tvm_cmsis_ext import api
from tvm_cmsis_ext.testing import Network, load_bytes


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


@pytest.mark.relax
def test_the_estimate_of_an_arg_max_counts_comparisons_in_software():
    net = Network(0, dtype="float32")
    run = api.run(load_bytes(net.build(net.argmax(net.input((30, 20))))), "cortex-m0")
    assert 0.8 <= run.program.estimated_cycles / run.profile.cycles <= 1.25


@pytest.mark.relax
@pytest.mark.parametrize("core", ["m55", "m4", "m0"])
def test_the_estimate_of_plain_c_leaves_out_its_rare_cases(core):
    """A sine has a long path for vast angles."""
    net = Network(0, dtype="float32")
    x = net.input((10, 30))
    y = net.operator("SIN", [x], net.tensor(x.sample, "float32"))
    run = api.run(load_bytes(net.build(y)), f"cortex-{core}", np.linspace(0.1, 9, 300).reshape(10, 30))
    assert [entry.kernel.name for entry in run.program.schedule] == ["tvm_fallback"]
    assert 0.8 <= run.program.estimated_cycles / run.profile.cycles <= 1.25
