"""The CPUs that code is generated for."""

from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple

from tvm_cmsis_ext.errors import Error
from tvm_cmsis_ext.machine.core import CORES, Core
from tvm_cmsis_ext.machine.cost import CYCLES_PER_FLASH_BYTE
from tvm_cmsis_ext.machine.guesses import Guess
from tvm_cmsis_ext.machine.part import TYPICAL, Part

DEFAULT_CPU = "cortex-m55"


class Isa(Enum):
    """The richest instruction set that kernels may use."""

    HOST = "host"
    THUMB1 = "thumb1"
    THUMB2 = "thumb2"
    DSP = "dsp"
    HELIUM = "helium"


ISAS = {
    "cortex-m0": Isa.THUMB1,
    "cortex-m0plus": Isa.THUMB1,
    "cortex-m23": Isa.THUMB1,
    "cortex-m3": Isa.THUMB2,
    "cortex-m4": Isa.DSP,
    "cortex-m7": Isa.DSP,
    "cortex-m33": Isa.DSP,
    "cortex-m35p": Isa.DSP,
    "cortex-m52": Isa.HELIUM,
    "cortex-m55": Isa.HELIUM,
    "cortex-m85": Isa.HELIUM,
    "host": Isa.HOST,
}
ALIASES = {"cortex-m4f": "cortex-m4"}
_HELIUM_CORES = tuple(core for core, isa in ISAS.items() if isa is Isa.HELIUM)
# As in gcc, a core has every extension that it can be built with, until a suffix takes one away.
_FPU_CORES = ("cortex-m4", "cortex-m7", "cortex-m33", "cortex-m35p", *_HELIUM_CORES)


class Suffix(NamedTuple):
    cores: tuple[str, ...]  # those that take it
    richest_isa: Isa = Isa.HELIUM  # of what it leaves


SUFFIXES = {
    "nomve": Suffix(_HELIUM_CORES, Isa.DSP),
    "nomve.fp": Suffix(_HELIUM_CORES),
    "nodsp": Suffix(("cortex-m33", "cortex-m35p", *_HELIUM_CORES), Isa.THUMB2),
    "nofp": Suffix(_FPU_CORES),
}


@dataclass(frozen=True)
class Cpu:
    name: str  # as -mcpu takes it
    core: str  # the name without its suffixes
    isa: Isa
    has_fpu: bool  # Arm's scalar float32 instructions, so false for the host
    has_float_helium: bool
    part: Part  # what the code is tuned for
    flash_price: float = CYCLES_PER_FLASH_BYTE  # a budget raises it
    cores: int = 1  # that share the work

    def __hash__(self) -> int:
        return hash(self.name)  # hashing the part too would be slow

    @property
    def timing(self) -> Core:
        return CORES[self.core]

    @property
    def has_fpv5(self) -> bool:
        """The FPU of every core but the M4, which adds `vmaxnm` among others."""
        return self.has_fpu and self.core != "cortex-m4"

    @property
    def has_data_cache(self) -> bool:
        return self.core in ("cortex-m7", *_HELIUM_CORES)

    def with_cores(self, cores: int) -> "Cpu":
        if cores not in (1, 2):
            raise Error(f"a model runs on 1 core or on 2, not on {cores!r}")
        if cores > 1 and (self.core == "host" or self.has_data_cache):
            why = (
                "is not a Cortex-M"
                if self.core == "host"
                else "has a data cache that another core does not see"
            )
            raise Error(f"the {self.core} {why}: two cores are for parts like the rp2040 and rp2350")
        if cores > self.part.cores and self.part.cpu:
            raise Error(f"the part {self.part.name} has one core: a part file of your own can say cores = 2")
        return replace(self, cores=cores)

    @property
    def has_doubles(self) -> bool:
        """Whether the FPU that gcc takes it to have computes in double precision."""
        return self.has_fpv5 and self.core not in ("cortex-m33", "cortex-m35p")

    def compiled(self, work: Guess | float) -> float:
        """The cycles of some C, from a guess or a count of its instructions."""
        return self.timing.compiled(self.instructions(work))

    def instructions(self, work: Guess | float) -> float:
        if isinstance(work, Guess):
            return work.thumb1 if self.isa is Isa.THUMB1 else work.thumb2
        return work

    @classmethod
    def parse(cls, name: str | None, part: Part | None = None) -> "Cpu":
        """A part implies its CPU, from which a name may only take extensions away."""
        name = name or (part and part.cpu) or DEFAULT_CPU
        core, *suffixes = name.lower().split("+")
        core = ALIASES.get(core, core)
        if core not in ISAS:
            raise Error(f"unknown CPU {name!r}: choose one of {', '.join(ISAS)}")
        if part and part.cpu:
            its_core, *lacks = part.cpu.split("+")
            if core != its_core:
                raise Error(f"the part {part.name} has a {its_core}, not a {core}: leave the CPU out")
            suffixes = list(dict.fromkeys(lacks + suffixes))
        allowed = [suffix for suffix in SUFFIXES if core in SUFFIXES[suffix].cores]
        if unknown := [suffix for suffix in suffixes if suffix not in allowed]:
            choices = " or ".join(f"+{suffix}" for suffix in allowed) or "no suffix"
            raise Error(f"{core} takes {choices}, not +{unknown[0]}")
        isa = min([ISAS[core], *(SUFFIXES[suffix].richest_isa for suffix in suffixes)], key=list(Isa).index)
        has_fpu = core in _FPU_CORES and "nofp" not in suffixes
        has_float_helium = isa is Isa.HELIUM and has_fpu and "nomve.fp" not in suffixes
        return cls("+".join([core, *suffixes]), core, isa, has_fpu, has_float_helium, part or TYPICAL[core])
