"""From a model file to a TVM module, in whichever IR is installed."""

from tvm_cmsis_ext.importers.loading import load
