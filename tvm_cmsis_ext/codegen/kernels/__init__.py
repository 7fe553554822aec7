"""Kernel generators, and the choice among them."""
