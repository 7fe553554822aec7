"""TFLite files, quantized as TFLM's kernels need them and run by LiteRT."""

from tvm_cmsis_ext.quantizing.tflite.format import TFLite

FORMAT = TFLite
