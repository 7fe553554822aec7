"""Kernels for what remains of a recurrent layer beside its dense layers, and for other state."""
