"""Python values as C text."""

import re

import numpy as np

LINE_WIDTH = 110
_C_TYPES = {"float32": "float", "float64": "double", "float16": "uint16_t", "bool": "uint8_t"}
_LONGEST_COMMENT = 80


def c_type(dtype: str) -> str:
    return _C_TYPES.get(dtype, f"{dtype}_t")


def comment(text: str) -> str:
    """Untrusted text, made safe inside a comment: printable ASCII that cannot open, close or continue one."""
    if len(text) > _LONGEST_COMMENT:
        text = "..." + text[-_LONGEST_COMMENT:]
    return re.sub(r"[*?\\]", "_", text.encode("unicode_escape").decode())


def real(value: np.floating) -> str:
    """The shortest literal that reads back as `value`. Infinities and NaN need <math.h>."""
    if np.isfinite(value):
        return str(value) + ("f" if value.dtype == np.float32 else "")
    return ("-" if np.signbit(value) else "") + ("NAN" if np.isnan(value) else "INFINITY")


def real_operand(value: np.floating) -> str:
    """A float literal that can follow an operator: in parentheses if it has a sign."""
    return f"({real(value)})" if np.signbit(value) else real(value)


def initializer(values: np.ndarray) -> str:
    """The indented lines between an array's braces."""
    return "    " + wrapped(_literals(values.ravel()), LINE_WIDTH - 4).replace("\n", "\n    ")


def wrapped(items: list[str], width: int) -> str:
    """Items between commas, with the same power of two of them on each line."""
    per_line = max(width // (max(map(len, items)) + 1), 1)
    per_line = 1 << (per_line.bit_length() - 1)
    return ",\n".join(",".join(items[start : start + per_line]) for start in range(0, len(items), per_line))


def _literals(values: np.ndarray) -> list[str]:
    if values.dtype.name in ("float16", "bool"):
        values = values.view(f"u{values.itemsize}")
    if values.dtype.kind == "f":
        return list(map(real, values))
    if values.itemsize == 1:  # each text is made once
        texts = np.array([str(code) for code in np.arange(256).astype(values.dtype)], object)
        return texts[values.view(np.uint8)].tolist()
    suffix = "u" if values.dtype.kind == "u" and values.itemsize > 2 else ""
    numbers = (f"%d{suffix} " * values.size) % tuple(values.tolist())  # far faster than one by one
    return numbers.replace(str(-(2**63)), "INT64_MIN").split()
