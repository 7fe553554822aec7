"""Exact graph rewrites: none changes an output bit."""

from tvm_cmsis_ext.passes.sequence import optimize, passes_for
