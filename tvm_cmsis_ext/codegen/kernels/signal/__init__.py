"""Kernels for the Signal layers. A `Taper` is elementwise, and needs none of its own."""
