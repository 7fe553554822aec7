"""A model's input and output data: files, seeded samples, and the fit of either to its tensors."""

import io
import re
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tvm_cmsis_ext.data import sound
from tvm_cmsis_ext.errors import Error
from tvm_cmsis_ext.layers import Graph, Quantize, Reshape, Tensor
from tvm_cmsis_ext.layers.movement import Movement

Source = np.ndarray | str | Path
Inputs = Source | Sequence[Source] | Mapping[str, np.ndarray]
SUFFIXES = (".npy", ".npz", ".bin")
_FIRST_EXTREME = 5
_UNIT_SPAN = (-1.0, 1.0)
_RAW_SPAN = (-256.0, 256.0)  # for a model that normalises its own input, such as pixels


class Samples(NamedTuple):
    arrays: list[np.ndarray]  # one for each input, in its type, with a leading axis of samples
    had_sample_axis: bool
    clips: Sequence[sound.Clip] = ()  # the files, if they are sound for a model of one input


def seeded(graph: Graph, count: int, seed: int) -> Samples:
    """Uniform over each input's span. The sixth to the eighth are extreme: all low, all high, and a mix."""
    if count < 1 or seed < 0:
        raise Error(f"samples must be positive and the seed not negative, not {count} and {seed}")
    random = np.random.default_rng(seed)

    def draw(tensor: Tensor) -> np.ndarray:
        shape, kind = (count, *tensor.shape), np.dtype(tensor.dtype).kind
        if kind == "f":
            spans = np.array(_float_spans(graph, tensor))
            low, high = spans.min(), spans.max()
            each = np.resize(spans, (count, 2)).T.reshape(2, count, *(1,) * len(tensor.shape))
            values = random.uniform(each[0], each[1], shape).astype(tensor.dtype)
        else:
            low, high = (0, 1) if kind == "b" else tensor.limits
            values = random.integers(low, high, shape, tensor.dtype, endpoint=True)
        ends = np.array([low, high], tensor.dtype)
        for index, choices in zip(range(_FIRST_EXTREME, count), (ends[:1], ends[1:], ends), strict=False):
            values[index] = random.permutation(np.resize(choices, tensor.size)).reshape(tensor.shape)
        return values

    return Samples([draw(tensor) for tensor in graph.inputs], count > 1)


def _float_spans(graph: Graph, tensor: Tensor) -> list[tuple[float, float]]:
    """The ranges that samples take in turn: one for each quantization that the input reaches."""
    is_computed = {tensor.name: False}  # of each float that comes from it, as opposed to only moved
    spans = []
    for layer in graph.layers:
        if not (sources := [is_computed[read.name] for read in layer.inputs if read.name in is_computed]):
            continue
        output = layer.output
        if isinstance(layer, Quantize):
            low, high = (code - output.zero_point for code in output.limits)
            spans.append(((low - 1) * output.scale, (high + 1) * output.scale))  # so that some saturate
            if any(sources):
                spans += [_UNIT_SPAN, _RAW_SPAN]
        elif np.dtype(output.dtype).kind == "f":
            is_computed[output.name] = any(sources) or not isinstance(layer, Reshape | Movement)
    return list(dict.fromkeys(spans)) or [_UNIT_SPAN]


def given(graph: Graph, inputs: Inputs) -> Samples:
    """Fits arrays or files to the model: one for each input, or one that holds them all."""
    is_one = isinstance(inputs, str | Path | Mapping) or hasattr(inputs, "__array__")  # PyTorch's tensors too
    sources: list[Any] = [inputs] if is_one else list(inputs)  # type: ignore[arg-type]
    clips = (
        sound.clips(sources, graph) if len(graph.inputs) == 1 and all(map(sound.is_sound, sources)) else []
    )
    found = [np.concatenate([clip.samples for clip in clips])] if clips else _arrays(graph, sources)
    fitted = [_fit(array, graph.inputs[index], f"input {index}") for index, array in enumerate(found)]
    arrays = [array for array, _ in fitted]
    if len(counts := {len(array) for array in arrays}) > 1:
        raise Error(f"the inputs hold different numbers of samples: {sorted(counts)}")
    return Samples(arrays, any(had_axis for _, had_axis in fitted), clips)


def parse_value(text: str) -> np.ndarray:
    """Numbers or truths with commas between them, or the array in a .npy file."""
    if text.lower().endswith(".npy") and isinstance(values := read_numpy(contents(text), text), np.ndarray):
        return values
    words = [
        {"true": "1", "false": "0"}.get(word, word)
        for word in re.split(r"[\s,]+", text.lower().strip("[]() "))
    ]
    try:
        return np.array([int(word) if word.lstrip("+-").isdecimal() else float(word) for word in words])
    except ValueError:
        raise Error(
            f"cannot read the value {text!r}: give a number, several with commas, or a .npy file"
        ) from None


def record_type(tensors: Sequence[Tensor]) -> np.dtype:
    """One sample as raw bytes: the tensors back to back, little-endian."""
    return np.dtype([(str(index), tensor.dtype, tensor.shape) for index, tensor in enumerate(tensors)])


def to_raw(arrays: Sequence[np.ndarray], tensors: Sequence[Tensor]) -> bytes:
    if not tensors:
        return b""
    records = np.empty(arrays[0].size // tensors[0].size, record_type(tensors))
    for index, (array, tensor) in enumerate(zip(arrays, tensors, strict=True)):
        records[str(index)] = array.astype(tensor.dtype, casting="equiv").reshape(-1, *tensor.shape)
    return records.tobytes()


def from_raw(data: bytes, tensors: Sequence[Tensor]) -> list[np.ndarray]:
    records = np.frombuffer(data, record_type(tensors))
    return [records[str(index)].copy() for index in range(len(tensors))]


def save_outputs(path: str | Path, outputs: Sequence[np.ndarray], tensors: Sequence[Tensor]) -> None:
    """Writes .npy (a model's only output), .npz (output_0, output_1, ...) or raw .bin."""
    suffix, content = format_of(path), io.BytesIO()
    if suffix == ".bin":
        content.write(to_raw(outputs, tensors))
    elif suffix == ".npz":
        with zipfile.ZipFile(content, "w") as archive:  # np.savez would store the time
            for index, array in enumerate(outputs):
                with archive.open(zipfile.ZipInfo(f"output_{index}.npy"), "w") as member:
                    np.save(member, array)
    elif len(outputs) == 1:
        np.save(content, outputs[0])
    else:
        raise Error(f"the model has {len(outputs)} outputs and a .npy file holds one: use .npz")
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content.getvalue())


def check_is_not_read(output: Path, sources: Iterable[object], refusal: type[Error] = Error) -> None:
    for source in sources:
        if (
            isinstance(source, str | Path)
            and output.exists()
            and Path(source).exists()
            and output.samefile(source)
        ):
            raise refusal(f"the output would overwrite {source}, which this command reads")


def format_of(path: str | Path) -> str:
    if (suffix := Path(path).suffix.lower()) not in SUFFIXES:
        raise Error(f"{path}: tensor data goes in a .npy, .npz or raw .bin file")
    return suffix


def read_numpy(data: bytes, source: str | Path, advice: str = "") -> np.ndarray | dict[str, np.ndarray]:
    try:
        content = np.load(io.BytesIO(data))
        return content if isinstance(content, np.ndarray) else dict(content)
    except Exception:  # numpy, zipfile and zlib each have their own
        raise Error(f"{source} is not a whole NumPy file of numbers{advice}") from None


def _arrays(graph: Graph, sources: list[Any]) -> list[np.ndarray]:
    if len(sources) == 1:
        arrays = _read(sources[0], graph, range(len(graph.inputs)))
    elif len(sources) == len(graph.inputs):
        arrays = [_read(source, graph, [index])[0] for index, source in enumerate(sources)]
    else:
        arrays = []
    if len(arrays) != len(graph.inputs):
        raise Error(
            f"the model has {len(graph.inputs)} input(s) and {len(sources)} were given: "
            "give one for each, or one .npz with input_0, input_1 and so on"
        )
    return arrays


def _read(source: Source, graph: Graph, wanted: Sequence[int]) -> list[np.ndarray]:
    """The arrays that `source` has for the `wanted` inputs."""
    if isinstance(source, Mapping):
        return _pick(source, graph, wanted)
    if not isinstance(source, str | Path):
        return [np.asarray(source)]
    if sound.is_sound(source):
        return [np.concatenate([clip.samples for clip in sound.clips([source], graph, wanted[0])])]
    is_raw = format_of(source) == ".bin"
    data = contents(source)
    if is_raw and not data.startswith(b"\x93NUMPY"):
        tensors = [graph.inputs[index] for index in wanted]
        sample_bytes = record_type(tensors).itemsize
        if not data or len(data) % sample_bytes:
            needed = " and ".join(f"{tensor.dtype} {tensor.shape}" for tensor in tensors)
            raise Error(f"{source} has {len(data)} bytes, not a multiple of the {sample_bytes} of {needed}")
        return from_raw(data, tensors)
    arrays = read_numpy(data, source, "; raw bytes go in a .bin file")
    return [arrays] if isinstance(arrays, np.ndarray) else _pick(arrays, graph, wanted)


def contents(source: str | Path) -> bytes:
    try:
        return Path(source).read_bytes()
    except OSError as error:
        raise Error(f"cannot read {source}: {error.strerror}") from None


def _pick(arrays: Mapping[str, np.ndarray], graph: Graph, wanted: Sequence[int]) -> list[np.ndarray]:
    """The wanted inputs' arrays. The model's own names come first: Keras's input_1 looks like a position."""
    if len(arrays) == len(wanted) == 1:
        return [np.asarray(array) for array in arrays.values()]
    namings = [[f"{stem}_{index}" for index in wanted] for stem in ("input", "arr")]
    if graph.input_labels:
        namings.insert(0, [graph.input_labels[index] for index in wanted])
    for names in namings:
        if len(set(names)) == len(names) and all(name in arrays for name in names):
            return [np.asarray(arrays[name]) for name in names]
    raise Error(f"expected arrays named {' or '.join(map(str, namings[:-1]))}, but found {list(arrays)}")


def _fit(array: np.ndarray, tensor: Tensor, what: str) -> tuple[np.ndarray, bool]:
    """Axes of length 1 may be left out or added: they move no data."""

    def squeezed(shape: Sequence[int]) -> list[int]:
        return [length for length in shape if length != 1]

    is_one = squeezed(array.shape) == squeezed(tensor.shape)
    if not array.size or not (is_one or squeezed(array.shape[1:]) == squeezed(tensor.shape)):
        layout = f" as {tensor.layout}" if tensor.layout else ""
        raise Error(
            f"{what} has shape {array.shape}, but the model takes {tensor.shape}{layout}, "
            "or that after a leading axis of samples"
        )
    had_sample_axis = not is_one or array.ndim > len(tensor.shape)
    return _as_type_of(tensor, array, what).reshape(-1, *tensor.shape), had_sample_axis


def _as_type_of(tensor: Tensor, array: np.ndarray, what: str) -> np.ndarray:
    is_real = array.dtype.kind == "f"
    if array.dtype.name == tensor.dtype or (is_real and np.dtype(tensor.dtype).kind == "f"):
        return array.astype(tensor.dtype)
    if not (is_real and tensor.quantization):
        # Other integers might be codes or real values, and a guess could be silently wrong.
        choices = f"{tensor.dtype} codes, or floats to quantize" if tensor.quantization else tensor.dtype
        raise Error(f"{what} is {array.dtype}, but the model takes {choices}")
    if np.isnan(array).any():
        raise Error(f"{what} holds NaN, which cannot be quantized")
    return tensor.codes(array.astype(np.float32), ties_to_even=False)
