"""A run refuses a state that is not its own."""

import ctypes
import subprocess

import numpy as np
import pytest
from variable_models import wake_word, with_history

from tvm_cmsis_ext import api
from tvm_cmsis_ext.testing import Network, load_bytes

pytestmark = pytest.mark.relax


class Model:
    """A model's C functions, on arenas that are numpy arrays."""

    def __init__(self, folder, file, name, *flags, **options):
        self.program = api.compile(load_bytes(file), "host", folder / name, name=name, **options)
        library = folder / f"{name}.so"
        subprocess.run(
            ["cc", "-shared", "-fPIC", *flags, folder / name / f"{name}.c", "-o", library], check=True
        )
        self.library = ctypes.CDLL(library)

    def call(self, function, arena):
        return getattr(self.library, f"{self.program.name}_{function}")(ctypes.c_void_p(arena.ctypes.data))

    def started(self):
        arena = np.zeros(8192, np.uint8)
        assert (self.call("init", arena), self.call("run", arena)) == (0, 0)
        return arena


def long_history():
    net = Network(2)
    return net.build(net.reduce("MEAN", with_history(net, "a", net.input((1, 1, 1, 32)), 64), (1, 2)))


def stateless():
    net = Network(3)
    return net.build(net.dense(net.input((1, 8)), 4))


@pytest.fixture(scope="module")
def wake(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("wake"), wake_word(), "wake")


@pytest.mark.parametrize("filling", [0, 0xA5, 0xFF])
def test_a_run_needs_init(wake, filling):
    arena = np.full(8192, filling, np.uint8)
    assert [wake.call(function, arena) for function in ("run", "run", "init", "run")] == [-1, -1, 0, 0]


@pytest.mark.parametrize("file", [wake_word, long_history, stateless])
def test_another_model_in_the_arena_is_noticed_unless_it_lies_past_the_state(wake, file, tmp_path):
    other, arena = Model(tmp_path, file(), "other"), wake.started()
    for start, status in ((wake.program.state_bytes, 0), (0, -1)):
        assert other.call("init", arena[start:]) == 0
        (place,) = (region for region in other.program.regions if region.kind == "input")
        arena[start + place.offset :][: place.size] = 1
        assert other.call("run", arena[start:]) == 0
        assert wake.call("run", arena) == status


def refuses(model, start, length):
    arena = model.started()
    arena[start : start + length] ^= 0x10
    return model.call("run", arena) == -1


def test_every_byte_of_a_short_state_is_covered(wake):
    assert all(refuses(wake, start, 1) for start in range(wake.program.state_bytes))


def test_a_long_state_is_covered_in_pieces_or_wholly_on_request(tmp_path):
    usual = Model(tmp_path, long_history(), "usual")
    whole = Model(tmp_path, long_history(), "whole", "-DWHOLE_SEAL_STRIDE=1")
    size = usual.program.state_bytes
    assert size > 2048 and all(refuses(usual, start, size // 32 + 4) for start in range(0, size, 7))
    assert all(refuses(whole, start, 1) for start in range(0, size, 7))


def test_a_state_may_be_saved_and_restored_elsewhere(wake):
    arena, size = np.zeros(8192, np.uint8), wake.program.state_bytes
    arena[:size] = wake.started()[:size]
    assert wake.call("run", arena) == 0


def test_a_run_that_ends_early_needs_init_again(tmp_path):
    (tmp_path / "read.c").write_text("int rows_read_input(void) { static int calls; return ++calls == 2; }")
    model = Model(tmp_path, wake_word(), "rows", tmp_path / "read.c", input_rows=True)
    arena = model.started()
    assert model.call("run", arena) > 0
    assert [model.call(function, arena) for function in ("run", "init", "run")] == [-1, 0, 0]
