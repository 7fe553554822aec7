"""A library for the Arduino IDE and PlatformIO, with a sketch that runs the self-test."""

from tvm_cmsis_ext.codegen.program import Program
from tvm_cmsis_ext.codegen.writers.banks import pointer_to
from tvm_cmsis_ext.codegen.writers.folder import Files
from tvm_cmsis_ext.errors import Error
from tvm_cmsis_ext.packages.package import Package, code_of


class ArduinoLibrary(Package):
    format = "arduino"
    has_version = has_self_test = True
    refusals = {"--kernels cmsis-nn": "Arduino has no CMSIS-NN library to depend on"}  # noqa: RUF012

    def files(self, program: Program) -> Files:
        name = program.name
        if name.lower() == "arduino":
            raise Error(f"the name {name!r} would hide the header <Arduino.h>: try {name}_model")
        files = code_of(program, "src/") | self.filled("library.properties", "library.properties", name=name)
        if f"{name}_self_test.c" in program.files:
            banks = {pointer_to(bank): bank.name.upper() for bank in program.banks}
            files |= self.filled("examples/SelfTest/SelfTest.ino", "sketch.ino", name=name, banks=banks)
        return files
