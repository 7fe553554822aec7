"""Compares a run with the model format's own runtime."""
