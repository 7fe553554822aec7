"""The tvm-cmsis command."""

from tvm_cmsis_ext.cli.entry import console, main

__all__ = ["console", "main"]
