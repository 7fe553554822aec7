"""Float kernels that are built from the weighted tiles."""
