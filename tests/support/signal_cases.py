"""Small models of TFLM's Signal operators. Each function adds one to a `Bench`, and returns its outputs."""

import numpy as np
from tflite import TensorType


def added(net, name, inputs, *results, **options):
    """`results` are pairs of a shape and a type."""
    outputs = [net.tensor(np.ones(shape), dtype) for shape, dtype in results]
    inputs = [net.stored(each) if isinstance(each, np.ndarray) else each for each in inputs]
    net.custom(f"Signal{name}", inputs, *outputs, **options)
    return outputs


def of_any_size(net, shape, dtype=None, each_run=False):
    """An input whose values, or whose runs, have every bit length. The first runs keep their edge values."""
    x = net.operand(shape, (0, 0.1, 0.5, 1, 3, 100), dtype)
    feed = net.feeds[-1][6:]
    if feed.dtype.kind != "f":
        limits, sizes = np.iinfo(feed.dtype), (len(feed), *[1] * len(shape)) if each_run else feed.shape
        feed[:] = net.rng.integers(limits.min, limits.max, feed.shape, feed.dtype)
        feed >>= net.rng.integers(0, limits.bits, sizes).astype(feed.dtype)
    return x


def type_code(net):
    return getattr(TensorType, net.dtype.upper())


def window(net, shape=(2, 19), shift=12):
    weights = net.rng.integers(-32768, 32767, shape[-1], np.int16)
    return added(net, "Window", [of_any_size(net, shape), weights], (shape, "int16"), shift=shift)


def auto_scale(net, count=21):
    x = of_any_size(net, (count,), each_run=True)
    net.feeds[-1][6:12, count // 2] = -32768
    return added(net, "FftAutoScale", [x], ((count,), "int16"), ((), "int32"))


def rfft(net, length=120, samples=101, rows=2):
    x = of_any_size(net, (rows, samples), each_run=True)
    if net.dtype == "int16":  # square waves at full scale, whose sums wrap
        for run, period in enumerate((16, 8, 5.3, 32), 2):
            net.feeds[-1][run] = np.where(
                np.sin(2 * np.pi * np.arange(samples) / period + run) > 0, 32767, -32768
            )
    return added(net, "Rfft", [x], ((rows, length + 2), net.dtype), T=type_code(net), fft_length=length)


def irfft(net, length=240, rows=2):
    x = of_any_size(net, (rows, length + 2), each_run=True)
    return added(net, "Irfft", [x], ((rows, length), net.dtype), T=type_code(net), fft_length=length)


def energy(net, bins=23, start=0, end=23):
    x = of_any_size(net, (2 * bins,))
    return added(net, "Energy", [x], ((bins,), "uint32"), start_index=start, end_index=end)


def filter_bank(net, lowest_weight=0):
    widths = np.int16([4, 1, 0, 0, 9, 6, 12])
    offsets, firsts = np.cumsum(widths, dtype=np.int16) - widths, np.int16([2, 4, 5, 5, 5, 14, 18])
    falling, rising = net.rng.integers(lowest_weight, 32767, (2, widths.sum()), np.int16)
    inputs = [of_any_size(net, (30,)), falling, rising, firsts, offsets, widths]
    return added(net, "FilterBank", inputs, ((6,), "uint64"), num_channels=6)


def square_root(net, count=200):
    x = of_any_size(net, (count,))
    roots = net.feeds[-1][6:16] >> np.uint64(32)
    roots[:, :2] = 0xFFFF, 0xFFFFFFFF
    # Around squares, and around the ties between them.
    for run, (times, offset) in enumerate((times, offset) for times in range(3) for offset in (0, 1, 2)):
        net.feeds[-1][6 + run] = (
            roots[run] * (roots[run] + np.uint64(times)) + np.uint64(offset) - np.uint64(1)
        )
    shift = net.operand((), dtype="int32", keep=lambda value: (value >= 0) & (value < 8))
    net.feeds[-1][:16] = 0
    return added(net, "FilterBankSquareRoot", [x, shift], ((count,), "uint32"))


def spectral_subtraction(net, clamping=False):
    return added(
        net, "FilterBankSpectralSubtraction", [of_any_size(net, (9,))], *[((9,), "uint32")] * 2,
        num_channels=9, smoothing=400, one_minus_smoothing=15984, alternate_smoothing=1000,
        alternate_one_minus_smoothing=15384, smoothing_bits=10, min_signal_remaining=800,
        clamping=clamping, spectral_subtraction_bits=14,
    )  # fmt: skip


def pcan(net, shift=6):
    inputs = [of_any_size(net, (99,)), of_any_size(net, (99,)), net.rng.integers(-9999, 32767, 125, np.int16)]
    return added(net, "PCAN", inputs, ((99,), "uint32"), snr_shift=shift)


def log(net, scale=1600, bits=3):
    x = of_any_size(net, (300,))
    return added(net, "FilterBankLog", [x], ((300,), "int16"), output_scale=scale, input_correction_bits=bits)


def framer(net, size=7, step=3, prefill=False, shape=(2, 6)):
    results = ((*shape[:-1], shape[-1] // step, size), "int16"), ((), "bool")
    return added(
        net, "Framer", [net.operand(shape)], *results, frame_size=size, frame_step=step, prefill=prefill
    )


def delay(net, length=7, shape=(2, 5)):
    return added(net, "Delay", [net.operand(shape)], (shape, "int16"), delay_length=length)


def stacker(net, before=1, after=2, step=3, channels=3):
    size = (before + 1 + after) * channels
    return added(
        net, "Stacker", [net.operand((channels,))], ((size,), "int16"), ((), "bool"),
        num_channels=channels, stacker_left_context=before, stacker_right_context=after, stacker_step=step,
    )  # fmt: skip


def overlap_add(net, size=7, step=2):
    x = of_any_size(net, (2, 3, size))
    return added(net, "OverlapAdd", [x], ((2, 3 * step), net.dtype), T=type_code(net), frame_step=step)


SIGNAL_CASES = {
    "'SignalWindow'": window,
    "'SignalFftAutoScale'": auto_scale,
    "'SignalRfft'": rfft,
    "'SignalIrfft'": irfft,
    "'SignalEnergy'": energy,
    "'SignalFilterBank'": filter_bank,
    "'SignalFilterBankSquareRoot'": square_root,
    "'SignalFilterBankSpectralSubtraction'": spectral_subtraction,
    "'SignalPCAN'": pcan,
    "'SignalFilterBankLog'": log,
    "'SignalFramer'": framer,
    "'SignalDelay'": delay,
    "'SignalStacker'": stacker,
    "'SignalOverlapAdd'": overlap_add,
}
