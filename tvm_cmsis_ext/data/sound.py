"""WAV files, and folders of them, cut into a model's samples."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tvm_cmsis_ext.errors import Error
from tvm_cmsis_ext.layers import Graph, Tensor
from tvm_cmsis_ext.layers.stream import LatestFrames

_PCM_STEPS = 2**15


class Clip(NamedTuple):
    """One WAV file, cut into samples."""

    samples: np.ndarray  # consecutive, each of the input's shape: real values from -1 to 1, or 16-bit PCM
    folder: str  # the subfolder that it lies in, which names its class; or empty


def is_sound(source: object) -> bool:
    return isinstance(source, str | Path) and (_is_wav(Path(source)) or Path(source).is_dir())


def is_sequential(graph: Graph) -> bool:
    """Whether a run depends on those before it."""
    return bool(graph.states) or any(isinstance(layer, LatestFrames) for layer in graph.layers)


def clips(sources: Sequence[str | Path], graph: Graph, index: int = 0) -> list[Clip]:
    """The files for one input, a folder's in the order of their paths. Silence fills each last sample."""
    port, rates, found = graph.inputs[index], dict[int, Path](), []
    window = next(
        (each.output for each in graph.consumers[port.name] if isinstance(each, LatestFrames)), port
    )
    for source in map(Path, sources):
        for path in _files(source):
            frames, rate = _read(path)
            rates.setdefault(rate, path)
            if len(rates) > 1:
                both = " and ".join(f"{file} is at {hertz} Hz" for hertz, file in rates.items())
                raise Error(f"{both}: resample one")
            frames = _with_channels_of(port, frames, path)
            count = -(-frames.size // port.size)
            if path != source:  # a clip fills a window, and no sample of its own is mostly silence
                count = max(
                    count if is_sequential(graph) else round(frames.size / port.size),
                    -(-window.size // port.size),
                )
            found.append(Clip(_cut(frames, count, port), "".join(path.relative_to(source).parts[:-1][:1])))
    return found


def _is_wav(path: Path) -> bool:
    return path.suffix.lower() == ".wav"


def _files(source: Path) -> list[Path]:
    if not source.is_dir():
        return [source]
    shown = (
        path
        for path in source.rglob("*")
        if not any(part.startswith(".") for part in path.relative_to(source).parts)
    )
    if not (files := sorted(filter(_is_wav, shown))):
        raise Error(f"{source} is a folder with no .wav file in it")
    return files


def _read(path: Path) -> tuple[np.ndarray, int]:
    import soundfile  # it loads a library, which most commands never need

    try:
        with path.open("rb") as file:
            frames, rate = soundfile.read(file, dtype="float32", always_2d=True)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    except soundfile.LibsndfileError as error:
        raise Error(f"cannot read {path} as sound: {error.error_string}") from None
    if not frames.size:
        raise Error(f"{path} holds no sound")
    return frames, rate


def _with_channels_of(port: Tensor, frames: np.ndarray, path: Path) -> np.ndarray:
    """A model of one channel gets the mean of the file's."""
    lengths = [length for length in port.shape if length > 1]
    if len(lengths) < 2:
        return frames.mean(axis=1, keepdims=True)
    if len(lengths) > 2 or frames.shape[1] not in lengths:
        raise Error(
            f"{path} is sound in {frames.shape[1]} channel(s), but the model takes {port.shape}: "
            "if that is a spectrogram, give it as a .npy file, or put its front end into the model"
        )
    return frames


def _cut(frames: np.ndarray, count: int, port: Tensor) -> np.ndarray:
    channels = frames.shape[1]
    length = port.size // channels
    samples = np.pad(frames[: count * length], ((0, max(count * length - len(frames), 0)), (0, 0)))
    samples = samples.reshape(count, length, channels)
    if [size for size in port.shape if size > 1][-1:] != [channels]:
        samples = samples.swapaxes(1, 2)
    if port.dtype == "int16" and (not port.quantization or port.scale == 1):
        samples = np.rint(samples * _PCM_STEPS).clip(*port.limits).astype(np.int16)
    return samples.reshape(count, *port.shape)
