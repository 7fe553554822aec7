"""Follows each channel from the layer that makes it to the layers that read it.

A channel can be multiplied by a positive factor at no cost, if all that make it can take the factor into
their constants, all that read it can take its inverse, and all between pass it on. Channels that are added
to each other must share a factor, and count as one.
"""

from collections.abc import Collection, Iterable, Mapping

import numpy as np

from tvm_cmsis_ext.passes.sets import Sets
from tvm_cmsis_ext.quantizing.curves import Curve
from tvm_cmsis_ext.quantizing.network import Network, Operator, along


class Channels:
    """`opened` are the curves that may take a factor before and after them."""

    of_tensor: Mapping[str, np.ndarray]  # each value's channel, shaped to broadcast along one axis
    read_by: Mapping[Operator, np.ndarray]  # the channel of each of a filter's inputs
    made_by: Mapping[Operator, np.ndarray]  # and of each output of a filter or gain
    gated: dict[
        Operator, tuple[str, str]
    ]  # a product's data, and the gate that gives the result other factors
    is_pinned: np.ndarray  # by channel: it must keep its values
    families: list[np.ndarray]  # the channels that meet in tensors, and so share a scale

    def __init__(self, network: Network, opened: Collection[Curve]) -> None:
        self.network, self._same, self._count = network, Sets[int](), 0
        self._ids: dict[str, np.ndarray] = {}
        self._read: dict[Operator, np.ndarray] = {}
        self._made: dict[Operator, np.ndarray] = {}
        self._pinned: list[int] = []
        self._opened, self.gated = {curve.result for curve in opened}, {}
        curves = {operator: curve for curve in opened for operator in curve.operators}
        for operator in network.operators:
            if operator in curves:
                self._through_curve(curves[operator], operator)
            elif not self._follows(operator):
                self._pin(operator.inputs)
                self._start_pinned(operator)
        self._pin(network.outputs)

        roots = self._roots()
        self.of_tensor = {name: roots[ids] for name, ids in self._ids.items()}
        self.read_by = {operator: roots[ids] for operator, ids in self._read.items()}
        self.made_by = {operator: roots[ids] for operator, ids in self._made.items()}
        self.is_pinned = np.zeros(len(roots), bool)
        self.is_pinned[roots[self._pinned]] = True
        for ids in self.of_tensor.values():
            self._share(ids.flat[1:], ids.flat[:-1])
        distinct = np.unique(roots)
        family = self._roots()[distinct]
        self.families = [distinct[family == each] for each in np.unique(family)]

    def axis(self, name: str) -> int | None:
        return _axis_of(self.of_tensor[name]) if name in self.of_tensor else None

    def freed_by(self, curve: Curve) -> set[str]:
        """The tensors whose channels can have factors only if the curve is open."""
        own = self.of_tensor[curve.result].flat[0]
        names = {name for name, ids in self.of_tensor.items() if own in ids}
        return names | {operator.outputs[0] for operator, (_, gate) in self.gated.items() if gate in names}

    def _share(self, ids: Iterable[int], others: Iterable[int]) -> None:
        for one, other in zip(ids, others, strict=True):
            self._same.join(int(one), int(other))

    def _roots(self) -> np.ndarray:
        return np.array(list(map(self._same.root, range(self._count))), int)

    def _pin(self, names: Iterable[str]) -> None:
        self._pinned += [int(each) for name in names if name in self._ids for each in self._ids[name].flat]

    def _start(self, name: str, axis: int | None) -> np.ndarray:
        shape = self.network.tensors[name].shape
        first, self._count = self._count, self._count + (1 if axis is None else shape[axis])
        self._ids[name] = along(np.arange(first, self._count), axis, len(shape))
        return self._ids[name].ravel()

    def _start_pinned(self, operator: Operator) -> None:
        """An elementwise result still has channels, which a later curve or join can use."""
        like = next((name for name in operator.inputs if name in self._ids), None)
        for name in self.network.activations(operator.outputs):
            if like and self.network.tensors[like].shape == self.network.tensors[name].shape:
                self._start(name, _axis_of(self._ids[like]))
                self._pin([name])

    def _through_curve(self, curve: Curve, operator: Operator) -> None:
        if operator is curve.operators[-1] and curve.source in self._ids:
            self._start(curve.result, _axis_of(self._ids[curve.source]))
            self._pin({curve.source} - self.network.rounded)

    def _follows(self, operator: Operator) -> bool:
        """Gives the operator's results their channels, if factors can pass it."""
        rule = getattr(self, f"_{operator.role.name.lower()}", None)
        return rule is not None and all(map(self.network.is_float, operator.outputs)) and rule(operator)

    def _weighted(self, operator: Operator) -> bool:
        assert operator.filter
        source, result = operator.inputs[0], operator.outputs[0]
        self._made[operator] = self._start(result, operator.axis)
        if source in self._ids:
            each = np.broadcast_to(self._ids[source], self.network.tensors[source].shape)
            rows = np.moveaxis(each, operator.axis, -1).reshape(-1, operator.filter.inputs)
            if (rows == rows[0]).all():
                self._read[operator] = rows[0]
        is_shared = len(self.network.readers[operator.inputs[1]]) > 1
        if is_shared or operator not in self._read:
            self._pin([source])
        if is_shared or operator.filter.scale_axis is None:
            self._pin([result])
        return True

    def _gain(self, operator: Operator) -> bool:
        self._pin(operator.inputs)
        self._made[operator] = self._start(operator.outputs[0], operator.axis)
        return True

    def _ramp(self, operator: Operator) -> bool:
        return len(self.network.activations(operator.inputs)) == 1 and self._keeps(
            operator, operator.inputs[0]
        )

    def _product(self, operator: Operator) -> bool:
        """The larger operand's factor passes, unless the other is a gate that can change it."""
        operands = self.network.activations(operator.inputs)
        main = max(operands, key=lambda name: self.network.tensors[name].size, default="")
        if operands.count(main) != 1 or not self._keeps(operator, main):
            return False
        gates = set(operands) - {main}
        is_own = gates <= self._opened and all(map(self.network.sole_reader, gates))
        if gates and is_own and self._are_alike(operands):
            self._start(operator.outputs[0], _axis_of(self._ids[main]))
            self.gated[operator] = main, gates.pop()
        self._pin(gates)
        return True

    def _sum(self, operator: Operator) -> bool:
        operands = self.network.activations(operator.inputs)
        if not operands or not self._are_alike(operands):
            return False
        ids = self._ids[operands[0]]
        for name in set(operator.inputs) - set(operands):
            shape = self.network.tensors[name].shape
            if np.broadcast_shapes(shape, ids.shape) != (1,) * (ids.ndim - len(shape)) + shape:
                return False  # the constant would have to grow
        if not self._keeps(operator, operands[0]):
            return False
        self._unite(operands)
        return True

    def _view(self, operator: Operator) -> bool:
        source, result = (self.network.tensors[name] for name in (operator.inputs[0], operator.outputs[0]))
        if source.name not in self._ids or source.size != result.size:
            return False
        each = np.broadcast_to(self._ids[source.name], source.shape).reshape(result.shape)
        for axis in range(each.ndim):
            ids = each[tuple(slice(None if other == axis else 1) for other in range(each.ndim))]
            if (each == ids).all():
                self._ids[result.name] = ids
                return True
        return False

    def _move(self, operator: Operator) -> bool:
        ids = self._ids.get(operator.inputs[0])
        if (
            ids is not None
            and (padded := int(np.argmax(ids.shape))) in operator.zeros_before
            and padded not in operator.passed
            and ids.size > 1
        ):
            # The channels of zeros are new, and take the factors of any that are added to them.
            wider = self._start(operator.outputs[0], padded)
            self._share(wider[operator.zeros_before[padded] :][: ids.size], ids.flat)
            return True
        if ids is None or not operator.passed or (ids.size > 1 and _axis_of(ids) not in operator.passed):
            return False
        axis = operator.passed.get(int(np.argmax(ids.shape)))
        for name in operator.outputs:
            self._ids[name] = along(ids, axis, len(self.network.tensors[name].shape))
        return True

    _mean = _move

    def _split(self, operator: Operator) -> bool:
        ids = self._ids.get(operator.inputs[0])
        if ids is None:
            return False
        parts = [ids] * len(operator.outputs)
        if ids.size > 1 and _axis_of(ids) == operator.axis % ids.ndim:
            lengths = [self.network.tensors[name].shape[operator.axis] for name in operator.outputs]
            parts = np.split(ids, np.cumsum(lengths)[:-1], operator.axis)
        self._ids.update(zip(operator.outputs, parts, strict=True))
        return True

    def _join(self, operator: Operator) -> bool:
        parts = [self._ids.get(name) for name in operator.inputs]
        lengths = [self.network.tensors[name].shape[operator.axis] for name in operator.inputs]
        known = [
            ids for ids, length in zip(parts, lengths, strict=True) if ids is not None and ids.size == length
        ]
        if len(known) == len(parts) and all(ids.shape[operator.axis] == ids.size for ids in known):
            self._ids[operator.outputs[0]] = np.concatenate(known, operator.axis)
            return True
        if not self._are_alike(operator.inputs) or self._ids[operator.inputs[0]].shape[operator.axis] > 1:
            return False
        self._unite(operator.inputs)
        return self._keeps(operator, operator.inputs[0])

    def _keeps(self, operator: Operator, source: str) -> bool:
        """Gives the result the channels of `source`, unless broadcasting adds axes."""
        ids, result = self._ids.get(source), self.network.tensors[operator.outputs[0]]
        if ids is None or ids.ndim != len(result.shape):
            return False
        self._ids[result.name] = ids
        return True

    def _are_alike(self, names: Collection[str]) -> bool:
        return (
            all(name in self._ids for name in names) and len({self._ids[name].shape for name in names}) == 1
        )

    def _unite(self, names: Iterable[str]) -> None:
        first, *others = (self._ids[name].ravel() for name in names)
        for ids in others:
            self._share(ids, first)


def _axis_of(ids: np.ndarray) -> int | None:
    """The axis along which a tensor's channels lie; None if it has one channel."""
    return int(np.argmax(ids.shape)) if ids.size > 1 else None
