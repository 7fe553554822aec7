"""Kernel generators, and the choice among them."""

from collections.abc import Callable
from types import UnionType
from typing import Any

from tvm_cmsis_ext import layers
from tvm_cmsis_ext.codegen.kernels import fallback, indices, input_rows, scan, sharing, user, weighted
from tvm_cmsis_ext.codegen.kernels.cmsis_nn.call import Declined
from tvm_cmsis_ext.codegen.kernels.cmsis_nn.choice import call_for
from tvm_cmsis_ext.codegen.kernels.detection.kernel import DetectKernel
from tvm_cmsis_ext.codegen.kernels.detection.ranking import SuppressKernel, TopKernel
from tvm_cmsis_ext.codegen.kernels.elementwise.kernel import Elementwise, ElementwiseLayer
from tvm_cmsis_ext.codegen.kernels.floats.dense import AccumulatingFloatDense
from tvm_cmsis_ext.codegen.kernels.floats.matmul import FloatProducts
from tvm_cmsis_ext.codegen.kernels.loop import LoopKernel
from tvm_cmsis_ext.codegen.kernels.matmul.dsp import DspMatMul
from tvm_cmsis_ext.codegen.kernels.matmul.helium import HeliumMatMul
from tvm_cmsis_ext.codegen.kernels.matmul.kernel import MatMulByRows
from tvm_cmsis_ext.codegen.kernels.movement import bilinear, blocks, indexed
from tvm_cmsis_ext.codegen.kernels.movement.kernel import Copy
from tvm_cmsis_ext.codegen.kernels.movement.pieces import CopyingLayer
from tvm_cmsis_ext.codegen.kernels.normalization.groups import NormalizeVectors
from tvm_cmsis_ext.codegen.kernels.pooling.arg_max import PortableArgMax
from tvm_cmsis_ext.codegen.kernels.pooling.kernels import Pooling, PoolingLayer
from tvm_cmsis_ext.codegen.kernels.recurrent import lstm, periodic, ring, time_filter
from tvm_cmsis_ext.codegen.kernels.signal import features, fourier, framing
from tvm_cmsis_ext.codegen.kernels.softmax.kernel import Shares, SharingLayer
from tvm_cmsis_ext.errors import Error
from tvm_cmsis_ext.layers import signal
from tvm_cmsis_ext.layers.floats import FloatResizeBilinear
from tvm_cmsis_ext.layers.periodic import CountRun, WhenDue
from tvm_cmsis_ext.layers.recurrent import LstmGates
from tvm_cmsis_ext.layers.signal.fourier import Fourier
from tvm_cmsis_ext.layers.state import Ring
from tvm_cmsis_ext.layers.weighted import FilterLayer
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.kernel import Kernel

LIBRARIES = ("generated", "cmsis-nn")
# A layer has the kernels of every row that it is an instance of.
_WAYS: dict[type[layers.Layer] | UnionType, Callable[[Any, Cpu], list[Kernel]]] = {
    FilterLayer: weighted.candidates,
    layers.FloatFullyConnected: AccumulatingFloatDense.ways,
    layers.BatchMatMul: lambda layer, cpu: sorted(
        (way for kind in (HeliumMatMul, DspMatMul, MatMulByRows) for way in kind.ways(layer, cpu)),
        key=lambda way: way.cost().cycles,
    ),
    layers.FloatMatMul: FloatProducts.ways,
    ElementwiseLayer: Elementwise.ways,
    layers.IndexArithmetic: indices.Indices.ways,
    PoolingLayer: Pooling.ways,
    layers.ArgMax: PortableArgMax.ways,
    layers.CumulativeSum: scan.RunningSums.ways,
    SharingLayer: Shares.ways,
    layers.Normalize: NormalizeVectors.ways,
    CopyingLayer: Copy.ways,
    layers.ResizeBilinear | FloatResizeBilinear: bilinear.Bilinear.ways,
    layers.Gather: indexed.GatherKernel.ways,
    layers.UpdateSlice: indexed.UpdateSliceKernel.ways,
    layers.Duplicate | layers.History: blocks.Blocks.ways,
    Ring: ring.RingRows.ways,
    CountRun: periodic.Counter.ways,
    WhenDue: periodic.CopyWhenDue.ways,
    LstmGates: lstm.Gates.ways,
    layers.LstmCell: lstm.Cell.ways,
    layers.TimeFilter: time_filter.ShiftingDotProducts.ways,
    layers.Loop: lambda layer, cpu: [LoopKernel(layer, cpu, kernels_for)],
    layers.Detect: DetectKernel.ways,
    layers.Suppress: SuppressKernel.ways,
    layers.TopK: TopKernel.ways,
    Fourier: fourier.Transform.ways,
    signal.SparseDense: fourier.SparseSums.ways,
    signal.AutoScale: features.Scaling.ways,
    signal.Energy: features.Squares.ways,
    signal.FilterBank: features.BandSums.ways,
    signal.SquareRoot: features.Roots.ways,
    signal.SpectralSubtraction: features.Denoising.ways,
    signal.GainControl: features.Gains.ways,
    signal.ScaledLog: features.Logarithms.ways,
    signal.Framer: framing.Frames.ways,
    signal.Stacker: framing.Stacks.ways,
    signal.OverlapAdd: framing.Overlaps.ways,
    layers.Fallback: fallback.TvmKernel.ways,
    layers.UserFunction: user.UserCall.ways,
    layers.InputRows: input_rows.ReadRows.ways,
}


def kernels_for(layer: layers.Layer, cpu: Cpu, library: str = "generated") -> list[Kernel]:
    """Every way to run `layer`, the cheapest in one call first."""
    if library not in LIBRARIES:
        raise Error(f"unknown kernels {library!r}: choose {' or '.join(LIBRARIES)}")
    note = ""
    if library == "cmsis-nn" and not isinstance(
        layer, layers.Fallback | layers.InputRows | layers.UserFunction
    ):
        try:
            return [call_for(layer, cpu)]
        except Declined as reason:
            note = str(reason)
    kernels = [way for kind, ways in _WAYS.items() if isinstance(layer, kind) for way in ways(layer, cpu)]
    assert kernels, f"no kernel computes {type(layer).__name__}"
    for kernel in kernels:
        kernel.note = note
    return sharing.with_shared(kernels) if cpu.cores > 1 else kernels
