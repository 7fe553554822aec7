"""A module's entry, which is `main` to the rest of the plugin and may be `forward` to its author."""

from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any, TypeVar, cast

from tvm_cmsis_ext.errors import ModelError

if TYPE_CHECKING:
    from tvm import IRModule

Partitioner = TypeVar("Partitioner", bound=Callable[..., "IRModule"])
_OF_PARTS = ("Codegen", "Compiler", "Composite", "Primitive")  # attributes of what an entry calls


def entry_of(mod: "IRModule") -> str:
    """`main`, or else the name of the module's one Relay or Relax function."""
    names = [
        name.name_hint
        for name, function in mod.functions.items()
        if type(function).__name__ == "Function"
        and not any(key in (function.attrs or ()) for key in _OF_PARTS)
    ]
    if "main" not in names and len(names) != 1:
        found = f", but {' and '.join(sorted(names))}: name one of them so" if names else ""
        raise ModelError(f"the module has no function called main{found}")
    return "main" if "main" in names else names[0]


def with_entry(mod: "IRModule", name: str) -> "IRModule":
    """A copy whose entry has that name."""
    if (old := entry_of(mod)) == name:
        return mod
    function, mod = mod[old], mod.clone()
    del mod[old]
    mod[name] = (
        function.with_attr("global_symbol", name) if "global_symbol" in (function.attrs or ()) else function
    )
    return mod


def on_main(partition: Partitioner) -> Partitioner:
    """Lets a partitioner find `main`, and gives its result's entry the name that it had."""

    @wraps(partition)
    def call(mod: "IRModule", *arguments: Any, **options: Any) -> "IRModule":
        return with_entry(partition(with_entry(mod, "main"), *arguments, **options), entry_of(mod))

    return cast(Partitioner, call)
