"""The forms in which `compile` writes a model: its folder of sources, or a package made from those."""

from tvm_cmsis_ext.errors import Error
from tvm_cmsis_ext.packages.arduino import ArduinoLibrary
from tvm_cmsis_ext.packages.cmsis_pack import CmsisPack
from tvm_cmsis_ext.packages.library import StaticLibrary
from tvm_cmsis_ext.packages.loadable import Loadable
from tvm_cmsis_ext.packages.package import Package

FORMATS = {each.format: each for each in (Package, StaticLibrary, Loadable, ArduinoLibrary, CmsisPack)}


def package_for(format: str) -> type[Package]:
    if format not in FORMATS:
        raise Error(f"unknown format {format!r}: choose one of {', '.join(FORMATS)}")
    return FORMATS[format]
