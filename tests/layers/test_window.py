"""The forms that a window takes, and the rows that it reads."""

import pytest

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.layers import Reach, Window


@pytest.mark.parametrize(
    ("padding", "sides"),
    [
        (None, (0, 0, 0, 0)),
        (1, (1, 1, 1, 1)),
        ([1, 2], (1, 2, 1, 2)),
        ((1, 2, 3, 4), (1, 2, 3, 4)),
        ([(1, 2), (3, 4)], (1, 3, 2, 4)),
        ("VALID", (0, 0, 0, 0)),
        ("SAME", (0, 1, 1, 2)),
    ],
)
def test_padding_forms(padding, sides):
    assert Window.of((10, 7), (3, 4), (2, 1), None, padding).padding == sides


@pytest.mark.parametrize(
    ("stride", "expected"), [(None, (8, 5)), ([], (8, 5)), (2, (4, 3)), ((1, 3), (8, 2))]
)
def test_stride_forms(stride, expected):
    assert Window.of((10, 7), 3, stride).output_size((10, 7)) == expected


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"stride": 0}, "stride must be positive"),
        ({"stride": (1, -2)}, "stride must be positive"),
        ({"dilation": (1, 1, 1)}, "1 or 2 values"),
        ({"padding": (1, 2, 3)}, "1, 2 or 4 values"),
        ({"padding": "FULL"}, "SAME or VALID"),
    ],
)
def test_bad_attributes_are_named(options, cause):
    with pytest.raises(ModelError, match=cause):
        Window.of((10, 7), 3, **options)


def test_needed_rows_stop_at_the_borders():
    reach = Reach(stride=2, extent=5, before=2)
    assert [reach.needed(range(row, row + 1), 7) for row in (0, 1, 3)] == [range(3), range(5), range(4, 7)]
