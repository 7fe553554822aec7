"""The word before a model's state, by which a run knows that the state is its own and is whole.

The word is a hash of the model's identity and of words spread over the state. All of a long state would take
a good part of a short run, so their number follows the run's cycles.
"""

import zlib
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tvm_cmsis_ext.codegen.writers.self_test import build_id
from tvm_cmsis_ext.layers import Graph, State, Tensor
from tvm_cmsis_ext.machine.unit import Unit
from tvm_cmsis_ext.planning.mailbox import MAILBOX, has_mailbox
from tvm_cmsis_ext.planning.placement import Plan

SEAL = Tensor("the seal", (4,), "uint8")
_FEWEST_WORDS = 32
_RUN_CYCLES_PER_WORD = 4000  # a word takes about 12 cycles, before and after the run together


class Seal(NamedTuple):
    identity: int
    last_word: int
    stride: int  # in words

    @classmethod
    def of(cls, plan: Plan, unit: Unit) -> "Seal":
        identity = zlib.crc32(f"{unit.prefix} {build_id(plan)}".encode())
        for values in unit.constants.values():
            identity = zlib.crc32(values.tobytes(), identity)
        skips = has_mailbox(plan.flow.graph)  # which changes between runs
        words = (plan.offset(MAILBOX) - plan.state_offset if skips else plan.state_bytes) // 4 - 1
        return cls(
            identity | 1, words, -(-words // hashed_words(plan))
        )  # never 0, which a cleared arena would match


def hashed_words(plan: Plan) -> int:
    """At most how many words of the state a run hashes."""
    return min(max(_FEWEST_WORDS, int(plan.cycles // _RUN_CYCLES_PER_WORD)), plan.state_bytes // 4)


def with_seal(graph: Graph, may_have_copies: bool = False) -> Graph:
    """Reserves the arena's first word, which any other model in the same arena overwrites first."""
    if not (graph.states or may_have_copies):
        return graph
    return replace(graph, states=(State(SEAL, SEAL, np.zeros(SEAL.shape, SEAL.dtype)), *graph.states))
