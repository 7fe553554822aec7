"""From a float model to a standard quantized file. Each method is written once, for ONNX and for TFLite."""

from tvm_cmsis_ext.quantizing.command import Quantized, quantize
