"""The Relax half of the plugin: pattern table, partitioner, lowering to layers and TVM's code generator hook."""

from tvm_cmsis_ext.frontend import import_tvm

import_tvm()

from tvm_cmsis_ext.relax.lowering import lower  # noqa: E402
from tvm_cmsis_ext.relax.partition import partition_for_cmsisnn, pattern_table  # noqa: E402

__all__ = ["lower", "partition_for_cmsisnn", "pattern_table"]
