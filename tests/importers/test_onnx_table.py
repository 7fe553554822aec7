"""Every operator, type and attribute in the ONNX table, against onnxruntime on edge values."""

# ruff: noqa: E402
import copy
from contextlib import suppress

import numpy as np
import pytest

pytestmark = pytest.mark.relax
onnx = pytest.importorskip("onnx")

from edge_values import SAMPLES, difference, run_sanitized
from onnx.reference import ReferenceEvaluator
from onnx_cases import NEW_MEANING, OPSETS, Model, all_cases, untested_forms

from tvm_cmsis_ext import importers
from tvm_cmsis_ext.checking import onnx as reference
from tvm_cmsis_ext.errors import Error
from tvm_cmsis_ext.relax.expressions import array_of
from tvm_cmsis_ext.relax.rewriting import outputs_of


def runtime_for(case, model):
    """onnxruntime, if need be at an earlier opset. ONNX's own evaluator stands in where it has no kernel.

    It also does for MeanVarianceNormalization, whose kernel lacks the standard's epsilon.
    """
    earlier = copy.deepcopy(model)
    first = NEW_MEANING.get(case.operator, 7)
    opsets = range(case.opset, first - 1 if first <= case.opset else 6, -1)
    for opset in () if case.operator == "MeanVarianceNormalization" else opsets:
        earlier.opset_import[0].version = opset
        with suppress(Error):
            return reference.session_of(earlier)
    return ReferenceEvaluator(model)


def expected_outputs(case):
    net = Model(case.opset)
    outputs = case.add_to(net)
    if case.operator == "QLinearReduceMean":  # nothing runs it, so this is its definition
        codes, scale, point, *target = net.nodes.pop().input
        real = net.ReduceMean(net.DequantizeLinear(codes, scale, point), **case.attributes)
        outputs = [net.QuantizeLinear(real, *target)]
    model = net.model(*outputs)
    runtime = runtime_for(case, model)
    feeds = [{name: values[sample, ...] for name, values in net.feeds.values()} for sample in range(SAMPLES)]
    with np.errstate(all="ignore"):
        results = [
            np.stack(output) for output in zip(*(runtime.run(None, feed) for feed in feeds), strict=True)
        ]
    is_widened = isinstance(runtime, ReferenceEvaluator) and case.operator.startswith("Reduce")  # by numpy
    return [values.astype(case.dtype) for values in results] if is_widened else results


def faults_of(cases, folder):
    net = Model(cases[0].opset)
    names = [case.add_to(net) for case in cases]
    path = net.save(folder / "model.onnx", *(name for each in names for name in each))
    outputs = iter(run_sanitized(path, [values for _, values in net.feeds.values()]))
    faults = []
    for case in cases:
        for theirs in expected_outputs(case):
            pair = [next(outputs), theirs]
            if case.operator.endswith("MaxPool"):  # of -inf alone, some of its kernels make the lowest number
                pair = map(np.nan_to_num, pair)
            rounds_in_float = case.operator.startswith(("QLinear", "QGemm"))
            if fault := difference(*pair, steps=int(rounds_in_float)):
                faults.append(f"{case}: {fault}")
    return faults


@pytest.mark.parametrize("opset", OPSETS)
def test_table_agrees_with_onnxruntime(tmp_path, opset):
    faults = faults_of([case for case in all_cases() if case.opset == opset], tmp_path)
    assert not faults, "\n".join(faults)


def test_each_form_of_each_operator_is_at_a_tested_opset():
    assert untested_forms() == []


@pytest.mark.parametrize("opset", OPSETS)
def test_operators_on_constants_agree_with_onnxruntime(tmp_path, opset):
    """What is not worked out at compile time is left to the converters, which the test above compares."""
    cases = [c for c in all_cases() if c.opset == opset and c.dtype == c.signature.types[0] and not c.domain]
    net = Model(opset)
    names = [case.add_to(net) for case in cases]
    net.inputs = []
    net.initializers += [onnx.numpy_helper.from_array(x[0, ...], name) for name, x in net.feeds.values()]
    path = net.save(tmp_path / "model.onnx", *(name for each in names for name in each))
    results = map(array_of, outputs_of(importers.load(path)["main"]))
    pairs = [(case, next(results), theirs[0, ...]) for case in cases for theirs in expected_outputs(case)]
    known = [(case, difference(ours, theirs)) for case, ours, theirs in pairs if ours is not None]
    assert not [each for each in known if each[1]]
