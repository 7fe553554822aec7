"""Quantizes the body of each loop as a model with state, on the steps that the data gives it."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from tvm_cmsis_ext.quantizing import choosing
from tvm_cmsis_ext.quantizing.calibrating import Calibration
from tvm_cmsis_ext.quantizing.choosing import KEPT, Settings
from tvm_cmsis_ext.quantizing.format import Runner, Values
from tvm_cmsis_ext.quantizing.network import FLOAT, Network, Operator, widest
from tvm_cmsis_ext.quantizing.plan import Plan
from tvm_cmsis_ext.quantizing.preparing import prepared
from tvm_cmsis_ext.quantizing.prices import Compiler
from tvm_cmsis_ext.quantizing.progress import Progress

_STEPS, _FEWEST_SEQUENCES = 2000, 30  # to fit a body to


def quantized_bodies(
    compiler: Compiler, network: Network, samples: Sequence[Values], settings: Settings, progress: Progress
) -> dict[str, Plan]:
    form, bodies = compiler.form, {}
    for operator in network.operators:
        if not operator.loop:
            continue
        names = list(form.names_of(operator))
        kept = (KEPT[each] for wanted, each in settings.keep.items() if choosing.names_match(wanted, names))
        precision = widest([settings.activations, *kept])
        if precision != FLOAT:
            count = max(_STEPS // operator.loop.steps, _FEWEST_SEQUENCES)
            runs = Runner(
                form, Plan(network), [name for name in operator.inputs if network.constant(name) is None]
            )
            steps = [step for run in islice(runs(samples), count) for step in _steps(network, operator, run)]
            calibration = Calibration(
                compiler, prepared(form, operator.loop.body, steps), steps, precision, {}, progress
            )
            own = Settings(precision, "int8", float_io=False, max_loss=None, keep={})
            bodies[operator.outputs[0]] = choosing.chosen(calibration, own).plan
    return bodies


def _steps(network: Network, operator: Operator, run: Values) -> Iterator[Values]:
    """The body's samples in one run of the loop. The first holds the states."""
    assert operator.loop
    body, count, is_backward = operator.loop
    given = {
        inner: run[outer] if outer in run else network.array(outer)
        for inner, outer in zip(body.inputs, operator.inputs, strict=True)
    }
    first = {name: given[name] for name in body.states.values()}
    for step in range(count)[:: -1 if is_backward else 1]:
        yield first | {name: np.reshape(given[name][step], body.tensors[name].shape) for name in body.given}
        first = {}
