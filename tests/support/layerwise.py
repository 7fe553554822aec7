"""Checks a model, layer by layer, against a runtime that computes in float."""

from collections import Counter

from tvm_cmsis_ext import api
from tvm_cmsis_ext.targets.recording import record_layers


def differences_from(reference, path, inputs, outputs, tensors=None):
    return next(reference.comparisons(path, [inputs]))(outputs, tensors or {})


def assert_layers_match(reference, path, inputs):
    """Every layer is within one step of the runtime. Returns how many layers there are of each kind."""
    run = api.run(path, "host", inputs, remove_dead_filters=False)
    recorded = record_layers(run.program, [values[None] for values in inputs])
    layers = [entry.layer for entry in run.program.schedule]
    tensors = {layer.label: values[0] for layer, values in zip(layers, recorded, strict=True)}
    differences = differences_from(reference, path, inputs, run.outputs, tensors)
    assert not [difference for difference in differences if difference.exceeded]
    expected = reference.run(path, inputs)
    assert [(x.shape, x.dtype) for x in run.outputs] == [(x.shape, x.dtype) for x in expected]
    return Counter(type(layer).__name__ for layer in layers)
