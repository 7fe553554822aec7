"""docs/operators.md says what the support rules say."""

import runpy

import pytest
from conftest import ROOT


@pytest.mark.relax
def test_the_page_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "operators_page.py"))
    assert script["PAGE"].read_text() == script["page"](), "run: python scripts/operators_page.py"
