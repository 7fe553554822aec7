"""The one message that lists every operator that cannot be compiled."""

from collections import defaultdict
from collections.abc import Iterable

from tvm_cmsis_ext.errors import ModelError


def refuse(verdicts: Iterable[tuple[str, str | None]]) -> None:
    """Takes each operator's name, with what to do about it if it cannot be compiled."""
    refused: dict[str, dict[str, None]] = defaultdict(dict)
    for operator, advice in verdicts:
        if advice:
            refused[advice][operator] = None
    if refused:
        lines = "".join(f"\n  {', '.join(names)}: {advice}." for advice, names in refused.items())
        raise ModelError(f"the model has operators that cannot be compiled:{lines}")
