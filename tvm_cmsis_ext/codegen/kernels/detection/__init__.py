"""The kernels that pick the best boxes or scores."""
