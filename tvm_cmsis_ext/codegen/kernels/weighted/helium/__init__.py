"""Inner loops for Helium: Cortex-M55 and M85."""
