from tvm_cmsis_ext.cli import console

console()
