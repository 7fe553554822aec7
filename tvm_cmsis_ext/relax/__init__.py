"""The Relax half of the plugin: pattern table, partitioner, lowering to layers, and code generator."""

from tvm_cmsis_ext.installed import import_tvm

import_tvm()

from tvm_cmsis_ext.relax import codegen  # noqa: E402  (registers itself with TVM)
from tvm_cmsis_ext.relax.lowering import lower  # noqa: E402
from tvm_cmsis_ext.relax.partition import partition_for_cmsisnn, pattern_table  # noqa: E402

__all__ = ["lower", "partition_for_cmsisnn", "pattern_table"]
