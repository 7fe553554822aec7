"""The steps of a float32 Fourier transform in assembly."""
