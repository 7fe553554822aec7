"""The rules for a model's name, which begins its C symbols and names its files and its CMake target."""

import re

from tvm_cmsis_ext.errors import Error

LONGEST_NAME = 64
# <name>.h is on the include path, where it would hide a header of the C library.
_LIBRARY_HEADERS = """alloca assert complex ctype endian errno features fenv float inttypes limits locale
    malloc math newlib pthread sched setjmp signal stdalign stdarg stdatomic stdbool stddef stdint stdio
    stdlib string strings threads time unistd wchar wctype arm_nnfunctions arm_nn_types"""
_CMAKE_TARGETS = "all clean help install preinstall edit_cache rebuild_cache debug optimized general"


def check_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name) or len(name) > LONGEST_NAME:
        raise Error(
            f"the name {name!r} cannot begin a C symbol: use up to {LONGEST_NAME} ASCII letters, digits and "
            "underscores, beginning with a letter"
        )
    if name.lower() in _LIBRARY_HEADERS.split():
        raise Error(f"the name {name!r} would hide the header <{name.lower()}.h>: try {name}_model")
    if name in _CMAKE_TARGETS.split():
        raise Error(f"the name {name!r} is reserved by CMake: try {name}_model")
