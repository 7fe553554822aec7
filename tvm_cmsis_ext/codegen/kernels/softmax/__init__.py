"""Kernels for softmax."""
