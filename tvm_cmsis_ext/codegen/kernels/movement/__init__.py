"""Kernels that move or resize values."""
