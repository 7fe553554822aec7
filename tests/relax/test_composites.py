"""A layer that travels as a composite is plain TVM data, and is held to its rules where it is written."""

import numpy as np
import pytest
import tvm

from tvm_cmsis_ext import layers, partition_for_cmsisnn
from tvm_cmsis_ext.checking.tflm import interpret
from tvm_cmsis_ext.errors import Unsupported
from tvm_cmsis_ext.testing import Network, assert_outputs, load_bytes, recurrent

pytestmark = pytest.mark.relax


def test_a_partitioned_module_with_an_lstm_can_be_printed_and_run():
    net = Network(seed=1)
    file = net.build(recurrent.lstm(net, net.input((1, 3, 5)), 4))
    mod = partition_for_cmsisnn(load_bytes(file))
    assert '"Composite": "cmsis_nn.Lstm"' in mod.script()
    inputs = [net.rng.integers(-128, 128, (2, 1, 3, 5), "int8")]
    assert_outputs(mod, inputs, interpret(file, inputs))


def test_layers_that_differ_only_in_an_array_stay_apart():
    from tvm_cmsis_ext.relax.composites import emit_layer
    from tvm_cmsis_ext.relax.rewriting import build

    x, codes = tvm.relax.Var("x", tvm.relax.TensorType((256,), "int8")), np.arange(-128, 128, dtype="int8")
    tables = [codes[::-1], codes // 2]
    mod = build([x], lambda _: [emit_layer(layers.Lookup, [x], [x.ty], table=each)[0] for each in tables])
    assert_outputs(mod, [codes], tables)


def test_a_broken_rule_is_quoted_at_once():
    from tvm_cmsis_ext.relax.composites import emit_layer
    from tvm_cmsis_ext.relax.rewriting import build

    x = tvm.relax.Var("x", tvm.relax.TensorType((4,), "float32"))
    with pytest.raises(Unsupported, match="The indices are int32 or int64"):
        build([x], lambda _: emit_layer(layers.Gather, [x, x], [x.ty], axis=0))
