"""Helpers for tests, ours and yours, in the Relay and the Relax environment.

Building models and running TFLM need the `tflite-micro` package.
"""

from tvm_cmsis_ext.testing.assertions import assert_matches_tflm, assert_offloaded, assert_outputs
from tvm_cmsis_ext.testing.flatbuffer import load_bytes
from tvm_cmsis_ext.testing.network import Network
from tvm_cmsis_ext.testing.padding import Padding, get_padding
from tvm_cmsis_ext.testing.random_graphs import random_cnn, random_model

__all__ = [
    "Network",
    "Padding",
    "assert_matches_tflm",
    "assert_offloaded",
    "assert_outputs",
    "get_padding",
    "load_bytes",
    "random_cnn",
    "random_model",
]
