"""The cycles of each operator in each precision, from the compiler's own kernels."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path

from tvm_cmsis_ext import api, stages
from tvm_cmsis_ext.codegen.kernels import kernels_for
from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.layers import Dequantize, Graph, Layer, Quantization, Quantize, Requantize, Tensor
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.quantizing import weights
from tvm_cmsis_ext.quantizing.format import Format
from tvm_cmsis_ext.quantizing.network import FLOAT, Operator
from tvm_cmsis_ext.quantizing.plan import Plan

_CONVERTED_VALUES = 1024


class Compiler:
    """Reads plans as `compile` would read their files."""

    def __init__(self, form: Format, cpu: Cpu, folder: Path) -> None:
        self.form, self.cpu, self.draft = form, cpu, folder / f"draft{form.suffix}"

    def graph(self, plan: Plan) -> Graph:
        self.draft.write_bytes(self.form.write(plan))
        try:
            return api.inspect(self.draft, **self.form.options_to_compile(plan.network))
        except ModelError as error:
            raise ModelError(f"the model would not compile, so nothing was written: {error}") from error

    def cycles(self, layer: Layer) -> float:
        return min(kernel.cost().cycles for kernel in kernels_for(layer, self.cpu))


class Prices:
    """The whole network is compiled in each precision that is asked for."""

    def __init__(self, compiler: Compiler, plan: Plan) -> None:
        self.compiler, self.plan, self.network = compiler, plan, plan.network
        self.by_tensor, self.converting = cache(self._by_tensor), cache(self._converting)

    def of(self, operators: Iterable[Operator], precision: str, dtype: str) -> float:
        """`dtype` is that of the weights."""
        cycles = self.by_tensor(precision, dtype)
        return sum(cycles[name] for operator in operators for name in operator.outputs)

    def _by_tensor(self, precision: str, dtype: str) -> Counter[str]:
        network, form = self.network, self.compiler.form
        plan = replace(self.plan, precisions=dict.fromkeys(self.plan.ranges, precision))
        stored = {}
        for name, (user, *_) in network.weighted.items() if precision != FLOAT else ():
            is_int4 = dtype == "int4" and form.takes_int4(user, precision)
            stored[name] = weights.rounded(plan, name, "int4" if is_int4 else "int8", None, form)
        graph = stages.optimized(self.compiler.graph(replace(plan, weights=stored)), {})
        cycles, owner = Counter[str](), network.outputs[0]
        for layer in reversed(graph.layers):  # a layer with no name serves the next that has one
            owner = self._tensor_of(layer.label) or owner
            cycles[owner] += round(self.compiler.cycles(layer))
        return cycles

    def _tensor_of(self, label: str) -> str:
        """A tensor that a format adds is named after one of the network's, with more words."""
        while label and label not in self.network.writers:
            label = label.rpartition(" ")[0].rstrip(",")
        return label

    def _converting(self, source: str, result: str) -> float:
        """The cycles to bring a value from one precision to another."""
        given, made = (
            Tensor(dtype, (_CONVERTED_VALUES,), dtype, None if dtype == FLOAT else Quantization(scale, 0))
            for dtype, scale in ((source, 0.3), (result, 0.7))
        )
        kind = Quantize if source == FLOAT else Dequantize if result == FLOAT else Requantize
        return self.compiler.cycles(kind(inputs=(given,), output=made)) / _CONVERTED_VALUES
