"""A user's own operators: their registration, and what the functions that convert and check one are given."""

import runpy
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tvm_cmsis_ext.errors import Error, ModelError
from tvm_cmsis_ext.layers import Quantization, UserFunction

ADVICE = "a custom operator; register its meaning or a C function with --operators (docs/custom-operators.md)"


@dataclass(frozen=True, eq=False)
class CustomNode:
    """One use of a custom operator. Its inputs are Relax expressions, or numpy arrays for a reference."""

    inputs: Sequence[Any]  # as the file has them, so codes where they are quantized; None for an omitted one
    read_options: Callable[[], Mapping[str, Any]]
    raw_options: bytes = b""  # of a TFLite operator
    reals: Sequence[Any] = ()  # the inputs, dequantized
    quantizations: Sequence[Quantization | None] = ()  # of each input that has one scale, in TFLite
    output_quantizations: Sequence[Quantization | None] = ()
    label: str = ""

    @cached_property
    def options(self) -> Mapping[str, Any]:
        """An ONNX operator's attributes, or a TFLite operator's options if they are a FlexBuffer."""
        return self.read_options()

    def shape(self, position: int = 0) -> tuple[int, ...]:
        value = self.inputs[position]
        return value.shape if isinstance(value, np.ndarray) else tuple(map(int, value.ty.shape.values))

    def call(
        self,
        function: str,
        outputs: Sequence[tuple[Sequence[int], str]],
        *,
        stack_bytes: int,
        source: str | Path = "",
        arguments: Iterable[float] = (),
        **sizes: int,
    ) -> list[Any]:
        """Computes `outputs`, each a shape and a type, from the inputs with a C function.

        `source` is C text, or the `Path` of a file of it. `sizes` are `scratch_bytes`, `flash_bytes` and
        `cycles`.
        """
        from tvm import relax  # Relay's environment has none that would serve

        from tvm_cmsis_ext.relax.composites import emit_layer

        def plain(number: Any) -> Any:
            return number.item() if isinstance(number, np.generic) else number

        return emit_layer(
            UserFunction,
            [each for each in self.inputs if each is not None],
            [relax.TensorType(tuple(map(int, shape)), np.dtype(dtype).name) for shape, dtype in outputs],
            label=self.label,
            function=function,
            source=source.read_text("utf-8-sig") if isinstance(source, Path) else source,
            arguments=tuple(map(plain, arguments)),
            **{name: plain(size) for name, size in {"stack_bytes": stack_bytes, **sizes}.items()},
        )


Function = Callable[[CustomNode], Any]


@dataclass(frozen=True, eq=False)
class CustomOperator:
    name: str
    convert: Function = field(repr=False)
    reference: Function | None = field(default=None, repr=False)

    def converted(self, node: CustomNode, count: int) -> list[Any]:
        """The operator's `count` results, bound to variables of the Relax function that is being built."""
        from tvm import relax

        with _blaming("its registration", self.convert):
            return list(map(relax.BlockBuilder.current().normalize, _listed(self.convert(node), count)))

    def expected(self, node: CustomNode, count: int) -> list[np.ndarray]:
        if self.reference is None:
            raise Error(
                f"cannot check this model: no runtime knows {self.name!r}, so its registration needs a "
                "reference, a function that computes it in numpy"
            )
        with _blaming(f"the reference of {self.name!r}", self.reference):
            return list(map(np.asarray, _listed(self.reference(node), count)))


Source = CustomOperator | str | Path
_registered: ContextVar[Mapping[str, CustomOperator]] = ContextVar("registered")


def custom_operator(name: str, reference: Function | None = None) -> Callable[[Function], CustomOperator]:
    """Makes a function the conversion of the operator `name`, which in ONNX is `domain::type`.

    `reference` computes the same in numpy, for `--check`.
    """
    return lambda convert: CustomOperator(name, convert, reference)


def loaded(sources: Source | Iterable[Source] | None) -> list[CustomOperator]:
    """The operators among `sources`, and those that the Python files among them define."""
    sources = [sources] if isinstance(sources, Source) else sources or ()
    return [op for each in sources for op in ([each] if isinstance(each, CustomOperator) else _in_file(each))]


@contextmanager
def registered(sources: Source | Iterable[Source] | None) -> Iterator[None]:
    """Lets the importers and the checks find these operators."""
    named: dict[str, CustomOperator] = {}
    for each in loaded(sources):
        if named.setdefault(each.name, each) is not each:
            raise Error(f"the operator {each.name!r} is registered twice")
    token = _registered.set(named)
    try:
        yield
    finally:
        _registered.reset(token)


def find(name: str) -> CustomOperator | None:
    return _registered.get({}).get(name)


def _in_file(path: str | Path) -> list[CustomOperator]:
    if not Path(path).is_file():
        raise Error(f"the file of operators {path} does not exist")
    try:
        defined = runpy.run_path(str(path)).values()
    except Exception as error:
        raise Error(f"cannot load the operators of {path}: {_account(error, str(path))}") from error
    if not (found := [each for each in defined if isinstance(each, CustomOperator)]):
        raise Error(f"{path} defines no operator: decorate a function with @custom_operator(NAME)")
    return list(dict.fromkeys(found))


def _listed(results: Any, count: int) -> list[Any]:
    results = list(results) if isinstance(results, list | tuple) else [] if results is None else [results]
    if len(results) != count:
        raise ValueError(f"the function returns {len(results)} results, but the operator has {count}")
    return results


@contextmanager
def _blaming(what: str, function: Function) -> Iterator[None]:
    """Reports an error as the user's own. It has no cause, or an importer would put its own words first."""
    try:
        yield
    except Exception as error:
        file = getattr(getattr(function, "__code__", None), "co_filename", "")
        raise ModelError(f"{what} failed: {_account(error, file)}")  # noqa: B904


def _account(error: Exception, file: str) -> str:
    """What went wrong, on one line, with the last place in `file` that led there."""
    frames = [each for each in traceback.extract_tb(error.__traceback__) if each.filename == file]
    place = f"{Path(file).name}, line {frames[-1].lineno}: " if frames else ""
    kind = "" if isinstance(error, Error) else f"{type(error).__name__}: "
    return place + kind + " ".join(str(error).split())
