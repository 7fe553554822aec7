"""Computes on int8 codes where a module has uint8 ones. They differ by 128, and so do their zero points."""

import numpy as np
from tvm import relay

from tvm_cmsis_ext import matching
from tvm_cmsis_ext.relay.expressions import constant, describe, describe_all, operator_of
from tvm_cmsis_ext.relay.movement import SELECTIONS
from tvm_cmsis_ext.relay.normal_form.rewriting import Made, rewritten, with_operands

_OFFSET = 128
_RESULT = -1
_AVERAGES = ("nn.avg_pool2d", "nn.global_avg_pool2d", "nn.adaptive_avg_pool2d")
_WITHOUT_ZERO_POINTS = (*SELECTIONS, "concatenate", "maximum", "minimum", "clip")
# For each operator: from the position of each zero point, to that of the operand whose it is.
_ZERO_POINTS: dict[str, dict[int, int]] = {
    "qnn.quantize": {2: _RESULT},
    "qnn.dequantize": {2: 0},
    "qnn.requantize": {2: 0, 4: _RESULT},
    "qnn.concatenate": {2: 0, 4: _RESULT},
    "nn.pad": {1: 0},
    **{name: {2: 0, 3: 1} for name in ("qnn.conv2d", "qnn.conv2d_transpose", "qnn.dense")},
    **{name: {3: 0, 5: 1, 7: _RESULT} for name in ("qnn.add", "qnn.subtract", "qnn.mul")},
    **{name: {} for name in _WITHOUT_ZERO_POINTS},
}


def with_signed_codes(function: relay.Function) -> relay.Function:
    return rewritten(function, _Signer().rule)


class _Signer:
    def __init__(self) -> None:
        self._signed: dict[relay.Expr, relay.Expr] = {}  # of the unsigned values that it has computed so

    def rule(self, call: relay.Call, made: Made) -> relay.Expr | None:
        if call.op.name == "cast":
            return self._cast(call, made) if _is_unsigned(call) else None
        points, tensors = _ZERO_POINTS.get(call.op.name), [*call.args, call]
        if points is None or not any(map(_is_unsigned, tensors)):
            return None
        shifted = [at for at, owner in points.items() if _is_unsigned(tensors[owner])]
        arguments = [
            _lowered(made[each]) if at in shifted else self._as_signed(each, made)
            for at, each in enumerate(call.args)
        ]
        if not _is_unsigned(call):
            return with_operands(call, arguments)
        changes = {"out_dtype": "int8"} if call.op.name.endswith("quantize") else {}
        return self._unsigned(
            call,
            _clipped(call, *arguments)
            if call.op.name == "clip"
            else with_operands(call, arguments, **changes),
        )

    def _cast(self, cast: relay.Call, made: Made) -> relay.Expr | None:
        """PyTorch's layers and averages give int32, which is then clipped or known to fit."""
        last = cast.args[0]
        if operator_of(last) not in ("clip", *_AVERAGES):
            return None
        inner = last.args[0]
        if operator_of(last) == "clip" and operator_of(inner) == "qnn.requantize":
            *arguments, point = (made[each] for each in inner.args)
            codes = with_operands(inner, [*arguments, _lowered(point)], out_dtype="int8")
            fits = 0 <= last.attrs.a_min <= last.attrs.a_max < 2 * _OFFSET
            return self._unsigned(cast, _clipped(last, codes)) if fits else None
        if operator_of(last) in _AVERAGES and operator_of(inner) == "cast" and _is_unsigned(inner.args[0]):
            is_padded = getattr(last.attrs, "count_include_pad", False) and any(last.attrs.padding)
            means = with_operands(last, [with_operands(inner, [self._as_signed(inner.args[0], made)])])
            return (
                None
                if is_padded or inner.attrs.dtype != "int32"
                else self._unsigned(cast, relay.cast(means, "int8"))
            )
        return None

    def _as_signed(self, operand: relay.Expr, made: Made) -> relay.Expr:
        if not _is_unsigned(operand):
            return made[operand]
        if isinstance(operand, relay.Tuple):
            return relay.Tuple([self._as_signed(field, made) for field in operand.fields])
        if (values := describe(operand).data) is not None:
            return constant((values ^ _OFFSET).view(np.int8))
        return self._signed.setdefault(operand, _recoded(made[operand], _OFFSET, 0, "int8"))

    def _unsigned(self, call: relay.Call, signed: relay.Expr) -> relay.Expr:
        self._signed[call] = signed
        return _recoded(signed, 0, _OFFSET, "uint8")


def _is_unsigned(expr: relay.Expr) -> bool:
    return all(tensor.dtype == "uint8" for tensor in describe_all(expr))


def _lowered(point: relay.Expr) -> relay.Expr:
    if isinstance(point, relay.Tuple):
        return relay.Tuple(list(map(_lowered, point.fields)))
    return relay.subtract(relay.cast(point, "int32"), relay.const(_OFFSET))


def _clipped(clip: relay.Call, signed: relay.Expr) -> relay.Expr:
    low, high = matching.clip_codes("uint8", clip.attrs.a_min, clip.attrs.a_max)
    return relay.clip(signed, low - _OFFSET, high - _OFFSET)


def _recoded(codes: relay.Expr, old: int, new: int, dtype: str) -> relay.Expr:
    return relay.qnn.requantize(codes, *map(relay.const, (1.0, old, 1.0, new)), out_dtype=dtype)
