"""Compiles quantized neural networks for Arm Cortex-M, as a plugin for Apache TVM."""
