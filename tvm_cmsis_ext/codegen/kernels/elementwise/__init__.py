"""Kernels for the layers that work value by value."""
