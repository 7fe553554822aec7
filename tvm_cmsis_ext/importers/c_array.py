"""Takes a model's bytes out of a C array, as `xxd -i` and TensorFlow Lite Micro's tools write one."""

import re
from pathlib import Path
from typing import NamedTuple

from tvm_cmsis_ext.errors import ModelError

SUFFIXES = (".c", ".cc", ".cpp", ".cxx", ".h", ".hpp")
# Each pattern matches wherever it can start, or fails at once, so none takes quadratic time.
_NOT_CODE = re.compile(
    r""""(?:\\.|[^"\\\n])*"?|//[^\n]*|/\*.*?(?:\*/|\Z)|^[ \t]*#[^\n]*""", re.DOTALL | re.MULTILINE
)
_LIST = re.compile(r"([^;{}]*)(?:\{([^;{}]*)(\}|\Z)|[;{}]|\Z)")  # or what lies between two lists
_NAME = re.compile(r"\b(\w+)\s*\[")
_NUMBER = re.compile(r"(?:\([\w ]+\)\s*)?(-?)(?:0x([0-9a-f]+)|(0[0-7]*)|([1-9][0-9]{0,2}))u?", re.IGNORECASE)
_MOST_NAMES = 8  # in a message


class _Array(NamedTuple):
    name: str
    items: list[str]
    is_closed: bool

    @property
    def is_model(self) -> bool:
        return list(map(_byte, self.items[4:8])) == list(b"TFL3")


def model_bytes(path: Path) -> bytes:
    """The contents of a model's file or, if that is C source, of the one array that is a model."""
    contents = path.read_bytes()
    if path.suffix.lower() not in SUFFIXES or contents[4:8] == b"TFL3":
        return contents
    arrays = _arrays(contents.removeprefix(b"\xef\xbb\xbf").decode("latin-1"))
    if not arrays:
        raise ModelError(
            f"{path} defines no array: give the file that holds the model's bytes, not its header"
        )
    models = [array for array in arrays if array.is_model]
    (name, items, is_closed), *others = chosen = models or arrays
    if others:
        names = ", ".join(array.name for array in chosen[:_MOST_NAMES])
        if models:
            raise ModelError(f"{path} has {len(models)} models: {names}. Copy one into a file of its own")
        raise ModelError(f"{path}: none of its arrays ({names}) is a TFLite model, which has TFL3 at byte 4")
    if not is_closed:
        raise ModelError(f"{path} is cut short: the array {name} has no closing brace")
    values = {item: _byte(item) for item in dict.fromkeys(items)}
    if odd := next((item for item, value in values.items() if value is None), None):
        raise ModelError(f"{path}: value {items.index(odd)} of {name} is {odd[:20]!r}, which is not a byte")
    if not models:
        raise ModelError(f"{path}: the array {name} is not a TFLite model, which has TFL3 at byte 4")
    return bytes(values[item] or 0 for item in items)


def _arrays(source: str) -> list[_Array]:
    arrays = []
    for head, body, closing in _LIST.findall(_NOT_CODE.sub(" ", source)):
        named = _NAME.search(head)
        items = list(filter(None, map(str.strip, body.split(","))))
        array = _Array(named[1][:80] if named else "with no name", items, bool(closing))
        if items and (named or array.is_model):
            arrays.append(array)
    return arrays


def _byte(item: str) -> int | None:
    if not (number := _NUMBER.fullmatch(item)):
        return None
    sign, *digits = number.groups()
    value = next(int(sign + text, base) for text, base in zip(digits, (16, 8, 10), strict=True) if text)
    return value % 256 if -128 <= value < 256 else None
