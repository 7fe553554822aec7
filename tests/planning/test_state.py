"""State lasts from run to run, at the start of the arena, whatever the plan."""

import numpy as np
import pytest
from variable_models import assign, read, wake_word

from tvm_cmsis_ext import api
from tvm_cmsis_ext.checking import tflm
from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.testing import Network, assert_matches_tflm

pytestmark = pytest.mark.relax


@pytest.mark.parametrize("cpu", ["cortex-m55", "cortex-m4", "cortex-m0"])
def test_a_window_of_rows_is_shifted_in_place(cpu):
    program = assert_matches_tflm(wake_word(), cpu, count=8).program
    assert [type(entry.layer).__name__ for entry in program.schedule] == ["History", "Conv2D"] * 2
    assert program.state_bytes == 80 and "#define MODEL_STATE_BYTES 80 " in program.files["model.h"]


def test_a_window_that_is_cut_before_it_is_joined_shifts_too():
    net = Network()
    x = net.input((1, 2, 3))
    window = net.concatenate([net.slice(read(net, "a", x, (1, 7, 3)), np.s_[:, 2:, :]), x], axis=1)
    assign(net, "a", window)
    program = assert_matches_tflm(net.build(net.dense(window, 2)), count=6).program
    assert [type(entry.layer).__name__ for entry in program.schedule] == ["History", "FullyConnected"]


@pytest.mark.parametrize("seed", range(6))
def test_any_tangle_of_reads_and_assignments_matches_tflm(seed):
    """Swaps, constants, inputs and outputs as state, and old values that are read late."""
    net = Network(seed)
    x = net.input((1, 12, 4, 4))
    values, names = [x], "abcd"

    def pick():
        return values[-1 - min(net.rng.geometric(0.3) - 1, len(values) - 1)]

    for _ in range(24):
        name, kind = net.rng.choice(list(names)), net.rng.integers(6)
        if kind < 2:
            values.append(read(net, str(name), x))
        elif kind == 2:
            assign(net, str(name), net.requantize(pick(), "int8", x.quantization))
        elif kind == 3:
            values.append(net.conv(pick(), 4, 3))
        elif kind == 4:
            values.append(net.binary("ADD", pick(), pick()))
        else:
            halves = [net.slice(pick(), np.s_[:, start : start + 6, :, :]) for start in (6, 0)]
            values.append(net.concatenate(halves, axis=1))
    for name in names:
        assign(net, name, net.requantize(pick(), "int8", x.quantization))
    outputs = dict.fromkeys([values[-1], pick(), pick(), read(net, "a", x)])
    assert_matches_tflm(net.build(*outputs), count=6, ram="min" if seed % 2 else None)


def test_check_takes_the_samples_as_consecutive_runs(tmp_path, monkeypatch):
    (tmp_path / "model.tflite").write_bytes(wake_word())
    assert api.run(tmp_path / "model.tflite", "host", check=True).check.passed

    invoke = tflm.Interpreter.invoke
    monkeypatch.setattr(
        tflm.Interpreter, "invoke", lambda self, x: (self._runtime.reset(), invoke(self, x))[1]
    )
    assert not api.run(tmp_path / "model.tflite", "host", check=True).check.passed


def test_a_variable_that_is_never_assigned_takes_no_ram():
    net = Network()
    with net.subgraph() as start:
        assign(net, "offset", net.stored(np.int8([[1, -2, 3, 100]])))
    net.operator("CALL_ONCE", [], initSubgraphIndex=start)
    x = net.input((1, 4))
    assert (
        assert_matches_tflm(net.build(net.binary("ADD", x, read(net, "offset", x)))).program.state_bytes == 0
    )


def test_a_variable_of_two_sizes_is_refused():
    net = Network()
    x = net.input((1, 4))
    y = read(net, "a", x, (1, 5))
    assign(net, "a", x)
    with pytest.raises(ModelError, match=r"ASSIGN_VARIABLE .* both int8 \(1, 5\) and int8 \(1, 4\)"):
        net.module(y)
