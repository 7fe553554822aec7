"""The picture of the arena: time runs across it, one column a layer, and addresses up it."""

from itertools import count
from typing import NamedTuple

from tvm_cmsis_ext.reports.summary import Summary

_MOST_TICKS = 12
_LABEL_HEIGHT = 0.05  # of the picture


class Picture(NamedTuple):
    columns: int
    ticks: range
    boxes: list[Summary]  # the largest first, so that none hides a smaller one
    labelled: list[Summary]
    fullest_layer: int
    fullest_bytes: int


def picture(summary: Summary) -> Picture:
    columns = max(len(summary["layers"]), 1)

    def column(layer: int) -> int:
        return min(max(layer, 0), columns - 1)

    boxes = [
        {**region, "first": column(region["first"]), "last": column(region["last"])}
        for region in summary["regions"]
        if region["size"]
    ]
    boxes.sort(key=lambda box: -box["size"])
    steps = (digit * 10**power for power in count() for digit in (1, 2, 5))
    ticks = range(0, columns, next(step for step in steps if columns <= step * _MOST_TICKS))
    used = _bytes_in_use(boxes, columns)
    labelled = _with_room_for_a_label(boxes, _LABEL_HEIGHT * summary["arena_bytes"])
    return Picture(columns, ticks, boxes, labelled, used.index(max(used)), max(used))


def _bytes_in_use(boxes: list[Summary], columns: int) -> list[int]:
    """The arena's bytes in use during each layer. Bytes that two buffers share count once."""
    used, tops = [0] * columns, [0] * columns
    for box in sorted(boxes, key=lambda box: box["offset"]):
        top = box["offset"] + box["size"]
        for column in range(box["first"], box["last"] + 1):
            used[column] += max(top - max(box["offset"], tops[column]), 0)
            tops[column] = max(tops[column], top)
    return used


def _with_room_for_a_label(boxes: list[Summary], height: float) -> list[Summary]:
    """A label lies across the middle of its box. The page hides those that are wider than it."""

    def collide(one: Summary, other: Summary) -> bool:
        apart = one["offset"] - other["offset"] + (one["size"] - other["size"]) / 2
        return abs(apart) < height and one["first"] <= other["last"] and other["first"] <= one["last"]

    labelled: list[Summary] = []
    for box in boxes:
        if box["size"] >= height and not any(collide(box, other) for other in labelled):
            labelled.append(box)
    return labelled
