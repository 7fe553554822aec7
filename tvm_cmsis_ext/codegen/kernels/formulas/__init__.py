"""Compiles a `Formula` to C, to Thumb-2 or to Helium."""
