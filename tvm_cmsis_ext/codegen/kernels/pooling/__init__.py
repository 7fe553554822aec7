"""Kernels for pools and reductions."""
