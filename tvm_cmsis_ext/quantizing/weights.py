"""Rounds weights for the least error in their layer's sums.

Each weight's error is made up for by the weights that are still to be rounded, as far as their inputs go
together (Frantar et al., GPTQ, 2022). The bias then takes the error's mean.
"""

from collections.abc import Sequence

import numpy as np

from tvm_cmsis_ext.quantizing.format import Format
from tvm_cmsis_ext.quantizing.network import INT16, Network, Operator
from tvm_cmsis_ext.quantizing.plan import Plan, Weights
from tvm_cmsis_ext.quantizing.statistics import Statistics

_LARGEST_CODE = {"int8": 127, "int4": 7}
_CLIPPINGS = {"int8": (1.0,), "int4": tuple(np.linspace(1, 0.3, 8))}  # of a filter's largest weight
_SHORT_FILTER = 64  # weights: so few that some scales suit them much better than others
_STRETCHES = np.linspace(1, 1.2, 16)
_BLOCK = 1024  # weights of a filter that are rounded together, since the work grows with its cube
_DAMPING = 0.01
_LARGEST_BIAS = 2.0**29  # in steps, which leaves the sums room in 32 bits
_FAINTEST = 2.0**-24  # a filter's scale, beside the largest


def rounded(plan: Plan, name: str, dtype: str, statistics: Statistics | None, form: Format) -> Weights:
    """One tensor of weights in `dtype`. Without `statistics`, each weight goes to its nearest code."""
    network, users = plan.network, plan.network.weighted[name]
    window = network.filter_of(name)
    groups, outputs = window.places.shape[:2]
    exact = network.array(name).ravel()[window.places].reshape(groups, outputs, -1)
    seen = {
        bias: statistics.patches[bias].reshape(groups, -1, exact.shape[-1])
        for bias in (user.inputs[2] for user in users)
        if statistics and bias in statistics.patches
    }
    means = {bias: patches.mean(axis=1, keepdims=True) for bias, patches in seen.items()}
    patches = np.concatenate([seen[bias] - means[bias] for bias in seen], axis=1) if seen else None

    limit = _LARGEST_CODE[dtype]
    shares_scale = window.scale_axis is None or (dtype == "int4" and form.shares_int4_scale(users[0]))
    scales = _scales(
        exact, patches, dtype, _least_scales(plan, users).reshape(groups, outputs, 1), shares_scale
    )
    if patches is None:
        codes = np.rint(exact / scales).clip(-limit, limit)
    elif exact.shape[-1] <= _SHORT_FILTER and not shares_scale:
        codes, scales = _best_stretch(exact, scales, patches, limit)
    else:
        blocks = np.array_split(np.arange(exact.shape[-1]), -(-exact.shape[-1] // _BLOCK))
        parts = [_compensated(exact[..., each] / scales, patches[..., each], limit)[0] for each in blocks]
        codes = np.concatenate(parts, axis=-1)

    errors = codes * scales - exact
    biases = {user.inputs[2]: network.array(user.inputs[2]) for user in users}
    biases |= {bias: biases[bias] - (errors * mean).sum(axis=-1).ravel() for bias, mean in means.items()}
    stored = window.stored(codes.astype(np.int8), network.tensors[name].shape)
    return Weights(stored, scales.ravel()[: 1 if shares_scale else None], dtype, biases)


def real_values(network: Network, name: str, weights: Weights) -> np.ndarray:
    window = network.filter_of(name)
    codes = weights.codes.ravel()[window.places]
    scales = np.broadcast_to(weights.scales, codes.shape[0] * codes.shape[1]).reshape(*codes.shape[:2], 1, 1)
    return window.stored(codes * scales, weights.codes.shape)


def _least_scales(plan: Plan, users: Sequence[Operator]) -> np.ndarray:
    """The scales of weights below which a bias would overflow, even with an input of int16."""
    sources = (plan.tensor(user.inputs[0], INT16) for user in users)
    least = [
        abs(plan.network.array(user.inputs[2])) / (source.scale if source.quantization else 1) / _LARGEST_BIAS
        for user, source in zip(users, sources, strict=True)
    ]
    return np.max(least, axis=0)


def _scales(
    exact: np.ndarray, patches: np.ndarray | None, dtype: str, least: np.ndarray, is_shared: bool
) -> np.ndarray:
    limit, across = _LARGEST_CODE[dtype], (0, 1, 2) if is_shared else (2,)
    whole = abs(exact).max(axis=across, keepdims=True) / limit
    least = np.maximum(least.max(axis=across, keepdims=True), (whole.max() or 1) * _FAINTEST)
    choices = np.stack([np.maximum(whole * share, least) for share in _CLIPPINGS[dtype]]).astype(np.float32)
    if len(choices) == 1:
        return np.broadcast_to(choices[0], (*exact.shape[:2], 1))
    energies = 1 if patches is None else np.square(patches).mean(axis=1, keepdims=True)
    errors = [
        (np.square(np.rint(exact / each).clip(-limit, limit) * each - exact) * energies).sum(
            across, keepdims=True
        )
        for each in choices
    ]
    best = np.take_along_axis(choices, np.argmin(errors, axis=0)[None], axis=0)[0]
    return np.broadcast_to(best, (*exact.shape[:2], 1))


def _best_stretch(
    exact: np.ndarray, scales: np.ndarray, patches: np.ndarray, limit: int
) -> tuple[np.ndarray, np.ndarray]:
    """The codes and scale of each filter, from a few slightly coarser scales."""
    groups, _, length = exact.shape
    choices = (scales * _STRETCHES).astype(np.float32)
    steps = exact[:, :, None] / choices[..., None]
    codes, errors = _compensated(steps.reshape(groups, -1, length), patches, limit)
    best = (errors.reshape(choices.shape) * np.square(_STRETCHES)).argmin(axis=-1)[..., None]
    codes = np.take_along_axis(codes.reshape(steps.shape), best[..., None], axis=2)[:, :, 0]
    return codes, np.take_along_axis(choices, best, axis=2)


def _compensated(steps: np.ndarray, patches: np.ndarray, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """Codes for weights that are given in steps, and the squared error of each filter's sums."""
    count, length = patches.shape[1:]
    covariance = (patches.swapaxes(1, 2) @ patches).astype(np.float64) / count
    energies = covariance.diagonal(axis1=1, axis2=2)
    # Few patches show inputs going together by chance, which other data will not repeat.
    floor = energies * (length / count) ** 2 + _DAMPING * energies.mean(axis=1, keepdims=True) + 1e-30
    covariance = covariance + floor[..., None] * np.eye(length)
    order = np.argsort(
        -energies, axis=1, kind="stable"
    )  # the inputs that matter most have the most after them
    covariance = np.take_along_axis(
        np.take_along_axis(covariance, order[:, :, None], 1), order[:, None, :], 2
    )
    # With covariance = U U' for an upper triangular U, the squared error is the sum of (errors U)^2.
    upper = np.linalg.cholesky(covariance[:, ::-1, ::-1])[:, ::-1, ::-1]
    pivots = upper.diagonal(axis1=1, axis2=2)
    shares = np.ascontiguousarray((upper / pivots[:, None, :]).swapaxes(1, 2), np.float32)
    wanted = np.ascontiguousarray(np.take_along_axis(steps, order[:, None, :], 2).swapaxes(1, 2), np.float32)
    codes, errors, total = np.empty_like(wanted), np.empty_like(wanted), np.zeros(steps.shape[:2])
    for place in range(length):
        target = wanted[:, place] + (shares[:, place, None, :place] @ errors[:, :place])[:, 0]
        codes[:, place] = np.rint(target).clip(-limit, limit)
        errors[:, place] = wanted[:, place] - codes[:, place]
        total += np.square((target - codes[:, place]) * pivots[:, place, None])
    return np.take_along_axis(codes.swapaxes(1, 2), np.argsort(order, axis=1)[:, None, :], 2), total
