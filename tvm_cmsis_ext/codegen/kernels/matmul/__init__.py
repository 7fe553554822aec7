"""The kernels for a batch matmul of two activations."""
