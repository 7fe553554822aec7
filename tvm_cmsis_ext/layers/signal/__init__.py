"""Layers that turn audio samples into features: TFLM's Signal operators, and transforms in float."""

from tvm_cmsis_ext.layers.signal.features import (
    AutoScale,
    Energy,
    FilterBank,
    GainControl,
    ScaledLog,
    SpectralSubtraction,
    SquareRoot,
    Taper,
)
from tvm_cmsis_ext.layers.signal.fourier import Fft, Ifft, Irfft, Rfft
from tvm_cmsis_ext.layers.signal.framing import Framer, OverlapAdd, Stacker
from tvm_cmsis_ext.layers.signal.spectra import SparseDense, Spectrogram
