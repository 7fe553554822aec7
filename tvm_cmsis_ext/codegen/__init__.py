"""From a graph of layers to C."""
