"""The flash that a model's sources take, without compiling them."""

from tvm_cmsis_ext.codegen.writers.sources import Sources
from tvm_cmsis_ext.layers import UserFunction
from tvm_cmsis_ext.layers.loop import innermost
from tvm_cmsis_ext.machine import c_size, guesses

ENTRY_POINTS = ("init", "input", "output", "run", "second_core")


def flash_bytes(sources: Sources) -> int:
    """Constants, code and library routines together. CMSIS-NN, memcpy and memset are left out."""
    cpu, unit, code = sources.cpu, sources.unit, sources.code()
    entries = "".join(f"{sources.name}_{entry}();" for entry in ENTRY_POINTS[: 3 + cpu.cores])
    calls = (layer for layer in innermost(sources.plan.flow.layers) if isinstance(layer, UserFunction))
    given = {each.source or each.function: each.flash_bytes for each in calls if each.flash_bytes is not None}
    for source in given:
        code = code.replace(source.strip(), "")
    used = c_size.constructs(entries, code, cpu)
    routines = (each.estimate(cpu).code_bytes for symbol, each in unit.routines.items() if used[symbol])
    return (
        sum(values.nbytes + -values.nbytes % 8 for symbol, values in unit.constants.items() if used[symbol])
        + sum(size + -size % 4 for size in routines)
        + sum(steps.table_bytes for steps in sources.stages if steps.is_loop)
        + sum(given.values())
        + c_size.c_bytes(entries, code, cpu)
        + c_size.library_bytes(entries, code, cpu)
        - c_size.c_bytes(entries, "", cpu)  # those calls are the firmware's
        - guesses.EMPTY_MODEL_BYTES
    )
