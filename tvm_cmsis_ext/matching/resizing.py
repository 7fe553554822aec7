"""TVM's ways to resize an image, in TFLite's terms."""

from typing import Any

from tvm_cmsis_ext.matching.requirements import Requirement, require_nhwc

# From (method, coordinate transformation, rounding) to (align_corners, half_pixel_centers).
RESIZE_MODES = {
    ("linear", "asymmetric", ""): (False, False),
    ("linear", "align_corners", ""): (True, False),
    ("linear", "half_pixel", ""): (False, True),
    ("nearest_neighbor", "asymmetric", "floor"): (False, False),
    ("nearest_neighbor", "align_corners", "round_prefer_ceil"): (True, False),
    ("nearest_neighbor", "half_pixel", "round_prefer_ceil"): (False, True),
}


def resize_options(attrs: Any, method: str) -> dict[str, Any]:
    """The options of a `Resize` layer, from the attributes of a resize2d that must use `method`."""
    require_nhwc(attrs.layout)
    coordinates = str(attrs.coordinate_transformation_mode)
    default = "round" if coordinates == "align_corners" else "floor"
    rounding = "" if attrs.method == "linear" else str(attrs.rounding_method) or default
    mode = (str(attrs.method), coordinates, rounding)
    Requirement.RESIZE.check(mode in RESIZE_MODES and attrs.method == method, ", ".join(filter(None, mode)))
    return dict(zip(("align_corners", "half_pixel_centers"), RESIZE_MODES[mode], strict=True))
