"""ONNX files, quantized in QDQ form and run by onnxruntime."""

from tvm_cmsis_ext.quantizing.onnx.format import Onnx

FORMAT = Onnx
