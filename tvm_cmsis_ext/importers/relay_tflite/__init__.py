"""TVM 0.19's TFLite importer, overridden wherever its Relay would differ from TFLM."""

from tvm_cmsis_ext.importers.relay_tflite.converter import convert, load
