"""The CPUs that code is generated for."""

from dataclasses import dataclass
from enum import Enum

from tvm_cmsis_ext.errors import Error

DEFAULT_CPU = "cortex-m55"


class Isa(Enum):
    """The richest instruction set that kernels may use."""

    HOST = "host"
    THUMB1 = "thumb1"
    THUMB2 = "thumb2"
    DSP = "dsp"
    HELIUM = "helium"


CORES = {
    "cortex-m0": Isa.THUMB1,
    "cortex-m0plus": Isa.THUMB1,
    "cortex-m3": Isa.THUMB2,
    "cortex-m4": Isa.DSP,
    "cortex-m7": Isa.DSP,
    "cortex-m33": Isa.DSP,
    "cortex-m55": Isa.HELIUM,
    "cortex-m85": Isa.HELIUM,
    "host": Isa.HOST,
}
# For each of gcc's suffixes: the cores that take it, and what is left of their instruction set.
SUFFIXES = {
    "nomve": (("cortex-m55", "cortex-m85"), Isa.DSP),
    "nodsp": (("cortex-m33", "cortex-m55", "cortex-m85"), Isa.THUMB2),
}


@dataclass(frozen=True)
class Cpu:
    name: str  # as -mcpu takes it
    core: str  # the name without its suffixes
    isa: Isa

    @classmethod
    def parse(cls, name: str) -> "Cpu":
        core, *suffixes = name.lower().split("+")
        if core not in CORES:
            raise Error(f"unknown CPU {name!r}: choose one of {', '.join(CORES)}")
        allowed = [suffix for suffix, (cores, _) in SUFFIXES.items() if core in cores]
        if unknown := [suffix for suffix in suffixes if suffix not in allowed]:
            choices = " or ".join(f"+{suffix}" for suffix in allowed) or "no suffix"
            raise Error(f"{core} takes {choices}, not +{unknown[0]}")
        choices_left = [CORES[core], *(SUFFIXES[suffix][1] for suffix in suffixes)]
        return cls(name.lower(), core, min(choices_left, key=list(Isa).index))
