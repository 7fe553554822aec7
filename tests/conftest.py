"""Fixtures for the shared models, and markers for tests that need one IR."""

import gc
import json
import shutil
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"


@cache
def installed_ir():
    """Found without importing TVM, which is slow."""
    return "relay" if (Path(find_spec("tvm").origin).parent / "relay").is_dir() else "relax"


def pytest_configure():
    gc.set_threshold(200_000)  # at the default, collecting takes a twelfth of the tests' time


def pytest_runtest_setup(item):
    for ir in ("relax", "relay"):
        if item.get_closest_marker(ir) and installed_ir() != ir:
            pytest.skip(f"runs in the {ir.capitalize()} environment")


class SharedModel(NamedTuple):
    path: Path
    inputs: list  # each array has a leading axis of samples
    outputs: list
    facts: dict  # its entry in INDEX.json


@pytest.fixture(scope="session")
def shared():
    """The folder of models and measuring tools beside the checkout."""
    if not (SHARED / "models" / "INDEX.json").exists():
        pytest.skip("needs the shared models in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def shared_model(shared):
    """Finds a shared model, with its vectors, by name."""

    def find(name, group="models"):
        index, folder = json.loads((shared / group / "INDEX.json").read_text()), shared / group / name
        vectors = np.load(folder / "vectors.npz")
        inputs, outputs = (
            [vectors[f"{kind}_{i}"] for i in range(sum(key.startswith(kind) for key in vectors))]
            for kind in ("input", "output")
        )
        return SharedModel(next(folder.glob("model.*")), inputs, outputs, index[name])

    return find


@pytest.fixture(scope="session")
def clang():
    """The command of an installed clang."""
    names = ["clang", *(f"clang-{version}" for version in range(30, 13, -1))]
    return next(filter(shutil.which, names), None) or pytest.skip("needs clang")


@pytest.fixture(autouse=True)
def without_tuning_logs(monkeypatch):
    """`relay.build` would try to download them."""
    monkeypatch.setenv("TOPHUB_LOCATION", "NONE")
