"""Calls to Arm's CMSIS-NN library, which the user builds and links."""

from tvm_cmsis_ext.codegen.kernels.cmsis_nn.choice import candidates, refusal

__all__ = ["candidates", "refusal"]
