"""The kernels for normalization."""
