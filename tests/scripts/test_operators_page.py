"""docs/operators.md says what the support rules say."""

import re
import runpy
from importlib.resources import files

import pytest
from conftest import ROOT

from tvm_cmsis_ext.importers.tflite.operators import OPERATORS


@pytest.mark.relax
def test_the_page_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "operators_page.py"))
    assert script["PAGE"].read_text() == script["page"](), "run: python scripts/operators_page.py"


def stems(names):
    """What an operator's name shares with the function that registers it."""
    return {re.sub("^(signal|tflm|tflite)", "", re.sub("[^a-z0-9]", "", name.lower())) for name in names}


def test_the_page_ends_with_what_tflm_has_and_the_table_lacks():
    library = (files("tflite_micro") / "python" / "tflite_micro" / "_runtime.so").read_bytes()
    registered = set(re.findall(r"Register_([A-Z0-9_]+)Ev", library.decode("latin-1")))
    variants = {name for name in registered if name.endswith(("_FLOAT", "_INT16", "_INT32", "_REF"))}
    section = (ROOT / "docs" / "operators.md").read_text().rpartition("\n## ")[2]
    refused = re.findall("`([^`]+)`", section.partition("\nThese forms")[0])
    assert stems(refused) == stems(registered - variants) - stems(OPERATORS)
