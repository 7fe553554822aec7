"""Every operator, type and option of the TFLite table against TFLM, or LiteRT where TFLM lacks it."""

import itertools
from functools import cache
from typing import NamedTuple

import numpy as np
import pytest
from conftest import installed_ir
from tflite import TensorType
from tflite_cases import CASES, LARGEST, Bench

from tvm_cmsis_ext import api
from tvm_cmsis_ext.checking import litert, tflm
from tvm_cmsis_ext.checking.difference import CannotRun
from tvm_cmsis_ext.importers.tflite import support
from tvm_cmsis_ext.importers.tflite.model import read
from tvm_cmsis_ext.importers.tflite.operators import ANY, OPERATORS, Computes
from tvm_cmsis_ext.targets.toolchain import Toolchain

BATCHES = 6
# In float, these sum in another order or call another maths library. All else must be exact.
APPROXIMATE = """
    CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV FULLY_CONNECTED BATCH_MATMUL AVERAGE_POOL_2D L2_POOL_2D MEAN SUM
    REDUCE_PROD SOFTMAX LOG_SOFTMAX L2_NORMALIZATION LOCAL_RESPONSE_NORMALIZATION RESIZE_BILINEAR LOGISTIC
    TANH HARD_SWISH ELU GELU EXP LOG POW SIN COS UNIDIRECTIONAL_SEQUENCE_LSTM SVDF
    RFFT2D COMPLEX_ABS REAL IMAG
""".split()  # noqa: SIM905
# TFLM would run these, but ignores the option.
IGNORED_BY_TFLM = {"offset", "ellipsisMask", "newAxisMask"}
# No runtime has these on int16. They only move or compare codes, so int32 stands in.
WITHOUT_INT16 = ("ARG_MAX", "ARG_MIN", "DEPTH_TO_SPACE", "SPACE_TO_DEPTH")


class Trial(NamedTuple):
    name: str
    signature: tuple
    options: dict

    def added_to(self, net):
        quantized = OPERATORS[self.name].quantized
        has_codes = (
            self.signature[0] == "int8" if quantized in (Computes.BY_TABLE, Computes.IN_INT8) else True
        )
        net.start(self.name, *self.signature, has_codes and quantized is not Computes.NEVER)
        return list(CASES[self.name](net, **self.options))


def trials_of(name):
    """Floats, codes and integers take different ways, so one type of each tries every listed option."""
    entry = OPERATORS[name]
    listed = {option: values for option, values in entry.options.items() if values is not ANY}
    if all(len(values) == 2 for values in listed.values()):
        rows = list(itertools.product(*listed.values()))
    else:
        count = max(map(len, listed.values()))
        rows = [[values[row % len(values)] for values in listed.values()] for row in range(count)]
    for signature in entry.signatures:
        if installed_ir() == "relax" or signature not in entry.relax_only:
            is_thorough = signature[0] in ("float32", "int8", "bool") or (
                signature[0] == "int32" and name != "ADD"
            )
            for row in rows if is_thorough else rows[:1]:
                yield Trial(name, signature, dict(zip(listed, row, strict=True)))


def in_litert(file, feeds, name):
    samples = map(litert.Interpreter(file, name).invoke, zip(*feeds, strict=True))
    return [np.stack(values) for values in zip(*samples, strict=True)]


def expected_of(trial, constant=False):
    net = Bench(constant)
    outputs = trial.added_to(net)
    if trial.name in WITHOUT_INT16 and trial.signature[0] == "int16":
        for tensor in net.graph.tensors:
            tensor.type = TensorType.INT32 if tensor.type == TensorType.INT16 else tensor.type
        feeds = [net.feeds[0], net.feeds[1].astype(np.int32)]
        return [each.astype(trial.signature[1]) for each in in_litert(net.build(*outputs), feeds, trial.name)]
    if (trial.name, trial.signature[0]) == ("SQUARE", "int8"):  # no runtime has it, so it runs in float
        net.graph.operators.clear()
        x = net.convert(net.variables[-1], "float32")
        square = net.operator("SQUARE", [x], net.tensor(x.sample, "float32"))
        outputs = [net.convert(square, "int8", outputs[0].quantization)]
    file = net.build(*outputs)
    chosen = {option for operator in read(file).operators for option in operator.chosen_options}
    try:
        if chosen.isdisjoint(IGNORED_BY_TFLM):
            return tflm.interpret(file, net.feeds)
    except CannotRun:
        pass
    return in_litert(file, net.feeds, trial.name)


def mismatch(trial, actual, expected):
    if actual.dtype != expected.dtype or actual.size != expected.size:
        return f"{trial}: {actual.dtype} {actual.shape}, not {expected.dtype} {expected.shape}"
    actual, expected = actual.ravel(), expected.ravel()
    is_right = actual == expected
    if actual.dtype.kind == "f":
        if "fusedActivationFunction" in trial.options:  # the runtimes clamp even without one: see the docs
            actual, expected = actual.clip(-LARGEST, LARGEST), expected.clip(-LARGEST, LARGEST)
        tolerance = 1e-5 * (trial.name in APPROXIMATE)
        is_right = np.isclose(actual, expected, tolerance, tolerance, equal_nan=True)
    return None if is_right.all() else f"{trial}: {actual[~is_right][:4]}, not {expected[~is_right][:4]}"


def mismatches(trials, cpu="host", constant=False):
    net = Bench(constant)
    outputs = [(trial, output) for trial in trials for output in trial.added_to(net)]
    module = net.module(*(output for _, output in outputs))
    toolchain = Toolchain(optimization="0", sanitize=True) if cpu == "host" else None
    run = api.run(module, cpu, net.feeds, toolchain=toolchain, profile=False)
    expected = [values for trial in trials for values in expected_of(trial, constant)]
    results = zip(outputs, run.outputs, expected, strict=True)
    return [found for (trial, _), *pair in results if (found := mismatch(trial, *pair))]


@cache
def all_trials():
    return [trial for name in OPERATORS for trial in trials_of(name)]


@pytest.mark.parametrize("batch", range(BATCHES))
def test_the_table_matches_the_runtimes_on_edge_values(batch):
    assert mismatches(all_trials()[batch::BATCHES]) == []


def test_what_is_folded_at_compile_time_matches_too():
    folded = {"QUANTIZE": "int8", "FLOOR_DIV": None, "FLOOR_MOD": None, "RESIZE_NEAREST_NEIGHBOR": "int8"}
    trials = [
        trial
        for name, result in folded.items()
        for trial in trials_of(name)
        if result in (None, trial.signature[1]) and not any(trial.options.values())
    ]
    assert mismatches(trials, constant=True) == []


@pytest.mark.relax
def test_the_cases_reach_every_signature_and_option():
    for name, entry in OPERATORS.items():
        net = Bench()
        file = net.build(*(output for trial in trials_of(name) for output in trial.added_to(net)))
        operators = [operator for operator in read(file).operators if operator.name == name]
        assert set(map(support.signature_of, operators)) == set(entry.signatures), name
        assert {option for each in operators for option in each.chosen_options} == set(entry.options), name
