"""Decides in what order and steps the layers run, and where in the arena everything lies."""
