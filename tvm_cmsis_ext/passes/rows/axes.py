"""Sets of rows, as ranges."""

import math
from collections.abc import Collection
from itertools import pairwise

_WORTH_A_LAYER = 1 / 8  # of the rows: a smaller gap is computed, rather than left out between two layers


def hull(rows: Collection[int]) -> range:
    """The shortest range that has all of `rows`."""
    first = min(rows)
    return range(first, max(rows) + 1, math.gcd(*(row - first for row in rows)) or 1)


def covering(rows: Collection[int]) -> list[range]:
    """The hull of `rows`, or else one on each side of their widest gap."""
    if len(rows) < 2:
        return [hull(rows)] if rows else []
    ordered = sorted(rows)
    gaps = [after - before for before, after in pairwise(ordered)]
    middle = gaps.index(max(gaps)) + 1
    whole, halves = hull(ordered), [hull(ordered[:middle]), hull(ordered[middle:])]
    return halves if sum(map(len, halves)) < (1 - _WORTH_A_LAYER) * len(whole) else [whole]


def places(rows: range, among: range) -> range:
    """Where `rows` lie in a tensor that holds the rows `among`."""
    return hull([among.index(row) for row in rows])
