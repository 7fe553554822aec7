"""Khronos's parser, kept from taking the compiler down with it."""

import json
import re
import subprocess
import sys
from collections.abc import Collection
from functools import lru_cache
from pathlib import Path

import nnef

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers.nnef.container import GRAPH, Files

QUANTIZATION = "graph.quant"
MOST_SECONDS = 20
_STREAM_NAME = " in '(input|quantization)'"  # what the parser calls the two texts
_TRIAL = "import json, sys, nnef; nnef.parse_string(**json.load(sys.stdin))"


def parse(files: Files, kept: Collection[str]) -> nnef.Graph:
    """Operations that are not `kept` are replaced by their definitions, if they have any."""
    text, quantization = _text(files, GRAPH), _text(files, QUANTIZATION)
    defined = {*nnef.StandardOperations, *re.findall(r"\bfragment\s+(\w+)", text)}
    arguments = {"graph_str": text, "quant_str": quantization or None, "lowered": sorted(defined - set(kept))}
    if not _parser_survives(json.dumps(arguments)):
        raise ModelError(
            f"the NNEF parser crashes or hangs on this model: look for an empty list in {QUANTIZATION}, "
            f"or a fragment in {GRAPH} that calls itself without end"
        )
    try:
        return nnef.parse_string(**arguments)
    except (nnef.Error, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        name = QUANTIZATION if " in 'quantization'" in cause else GRAPH
        raise ModelError(f"{name} is malformed: {re.sub(_STREAM_NAME, '', cause, count=1)[:300]}") from error


def _text(files: Files, name: str) -> str:
    """The parser garbles its message for a character that NNEF allows only in comments and strings."""
    text = (files(name) or b"").decode("utf-8-sig", "replace")
    for token in re.finditer(r"""#.*|'.*?'|".*?"|([^\t-\r -~])""", text):
        if token[1]:
            line = text.count("\n", 0, token.start()) + 1
            raise ModelError(f"{name} is malformed: line {line} has the character {token[1]!a}")
    return text


@lru_cache(maxsize=1)
def _parser_survives(arguments: str) -> bool:
    """Tries the parser in a process of its own. A Python exception there, with exit status 1, is no crash."""
    command, packages = [sys.executable, "-c", _TRIAL], Path(nnef.__file__).parents[1]
    try:
        trial = subprocess.run(
            command, input=arguments, text=True, capture_output=True, cwd=packages, timeout=MOST_SECONDS
        )
    except subprocess.TimeoutExpired:
        return False
    return trial.returncode in (0, 1)
