"""The tvm-cmsis command."""

from tvm_cmsis_ext.cli.entry import console, main
