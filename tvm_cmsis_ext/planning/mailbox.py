"""The bytes of the arena through which the first core hands work to the second. See writers/mailbox.c.j2."""

from dataclasses import replace

import numpy as np

from tvm_cmsis_ext.layers import Graph, State, Tensor

JOB_INPUTS = 2
MAILBOX = Tensor("the mailbox", (4 * (8 + JOB_INPUTS),), "uint8")


def with_mailbox(graph: Graph, cores: int) -> Graph:
    """Makes the mailbox the last of the state: the second core may look at it between runs too."""
    if cores == 1:
        return graph
    mailbox = State(MAILBOX, MAILBOX, np.zeros(MAILBOX.shape, MAILBOX.dtype))
    return replace(graph, states=(*graph.states, mailbox))


def has_mailbox(graph: Graph) -> bool:
    return any(state.tensor is MAILBOX for state in graph.states)
