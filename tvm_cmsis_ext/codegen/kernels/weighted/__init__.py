"""Kernels for convolution, depthwise convolution and fully connected layers. See docs/kernels.md."""

from tvm_cmsis_ext.codegen.kernels.weighted.choice import candidates

__all__ = ["candidates"]
