"""Kernels for the Signal layers. A `Taper` is elementwise, and needs none of its own."""

from tvm_cmsis_ext.codegen.kernels.signal import features, fourier, framing
from tvm_cmsis_ext.layers import Layer, signal
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.kernel import Kernel

_KERNELS: dict[type[Layer], type[Kernel]] = {
    signal.AutoScale: features.Scaling,
    signal.Energy: features.Squares,
    signal.FilterBank: features.BandSums,
    signal.SquareRoot: features.Roots,
    signal.SpectralSubtraction: features.Denoising,
    signal.GainControl: features.Gains,
    signal.ScaledLog: features.Logarithms,
    signal.Rfft: fourier.Transform,
    **dict.fromkeys((signal.Irfft, signal.Fft, signal.Ifft, signal.Spectrogram), fourier.Transform),
    signal.SparseDense: fourier.SparseSums,
    signal.Framer: framing.Frames,
    signal.Stacker: framing.Stacks,
    signal.OverlapAdd: framing.Overlaps,
}


def candidates(layer: Layer, cpu: Cpu) -> list[Kernel]:
    return [_KERNELS[type(layer)](layer, cpu)] if type(layer) in _KERNELS else []
