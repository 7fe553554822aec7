"""Inner loops in Thumb-1, which every Cortex-M runs: for the M0, M0+ and M3."""
