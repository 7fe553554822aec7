"""Computes only the rows that are read, and of those only the ones that no earlier run computed.

Here a row is one index along any one axis of a tensor.
"""

from tvm_cmsis_ext.passes.rows.cutting import remove_unread_rows
from tvm_cmsis_ext.passes.rows.slices import merge_slices
from tvm_cmsis_ext.passes.rows.streaming import keep_rows_between_hops
