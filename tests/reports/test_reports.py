"""The page and the terminal's tables add up, fit, and keep a model's text as text."""

import copy
import re
import sys

import numpy as np
import pytest
from pages import Page

from tvm_cmsis_ext import api
from tvm_cmsis_ext.reports import arena, groups, page, summary, text
from tvm_cmsis_ext.testing import Network, load_bytes

pytestmark = pytest.mark.relax


@pytest.fixture(scope="module")
def run():
    net = Network(0)
    x = net.input((1, 6, 6, 4))
    for _ in range(7):
        x = net.depthwise(net.conv(x, 4, 3), 1, 3)
    return api.run(load_bytes(net.build(x)), "cortex-m4")


@pytest.fixture
def facts(run):
    return summary.of_run(run) | summary.of_front(run.program.front)


def number(cell):
    return int(cell.replace(",", "") or 0)


@pytest.mark.parametrize("kind", ["compiled", "profiled", "measured"])
def test_the_tables_add_up(kind, run, facts):
    if kind == "compiled":
        facts = summary.of_program(run.program)
    if kind == "measured":
        for cost in (*facts["layers"], facts):
            cost["measured_cycles"] = 2 * cost["estimated_cycles"]
        facts |= {"measured_stack_bytes": 8, "measured_wrong_values": 0}
    operators, layers = (
        [dict(zip(header, row, strict=True)) for row in rows]
        for header, *rows in Page(page.render(facts, "model")).tables[:2]
    )
    assert sorted(number(row["Layers"]) for row in operators) == [7, 7]
    assert ("Measured" in layers[0]) == (kind == "measured")
    for title in {"MACs", "Est. cycles", "Stalls", "Constants", "Code", "Measured"} & set(layers[0]):
        figures = [number(row[title]) for row in layers]
        assert sum(number(row[title]) for row in operators) == sum(figures[:14])
        assert title == "Measured" or sum(figures[:-1]) == figures[-1]
    for row, layer in zip(layers, facts["layers"], strict=False):
        assert row["Layer and name"].split() == [layer["operator"], layer["name"]]


def test_the_ram_card_has_every_term(facts):
    facts |= {"static_bytes": 1_234, "ram_bytes": facts["ram_bytes"] + 1_234}
    card = re.search(r"RAM([\d,]+) B\s*(arena .*)", Page(page.render(facts, "model")).text)
    assert sum(number(term.split()[-1]) for term in card[2].split("+")) == number(card[1])


def test_a_models_text_stays_text(facts):
    def named(name):
        changed = copy.deepcopy(facts)
        for index, entry in enumerate((*changed["layers"], *changed["inputs"])):
            entry |= {"name": name, "offloaded": index > 3, "reason": name, "note": name}
        for region in changed["regions"]:
            region["label"] = name
        return changed

    name = '</script><script>alert("é")</script>" onload="\' onclick=\'<!--\x1b[2J\n'
    source, plain = page.render(named(name), name), page.render(named("plain"), "plain")
    assert (Page(source).tags, Page(source).attributes) == (Page(plain).tags, Page(plain).attributes)
    assert source.partition("<script>")[2] == plain.partition("<script>")[2]
    assert '<script>alert("é")' in Page(source).text
    facts = named(name) | {"files": []}
    assert "\x1b" not in source + text.inspection(facts) + text.compilation(facts, name) + text.run(facts)


@pytest.mark.parametrize("seed", range(4))
def test_the_arenas_labels_keep_apart_and_its_fullest_layer_is_found(seed):
    random, regions, used = np.random.default_rng(seed), [], np.zeros((30, 200), bool)
    for _ in range(40):
        (first, last), (low, high) = (sorted(random.integers(0, end, 2).tolist()) for end in used.shape)
        regions.append({"first": first, "last": last, "offset": low, "size": high - low})
        used[first : last + 1, low:high] = True
    picture = arena.picture({"layers": [{}] * 30, "arena_bytes": 200, "regions": regions})
    assert (picture.fullest_layer, picture.fullest_bytes) == (used.sum(1).argmax(), used.sum(1).max())
    ink = np.zeros((30, 400), int)  # in half bytes; a label is a twentieth of the arena high
    for box in picture.labelled:
        middle = 2 * box["offset"] + box["size"]
        ink[box["first"] : box["last"] + 1, middle - 10 : middle + 10] += 1
    assert len(picture.labelled) > 3 and ink.max() == 1


def test_a_narrow_terminal_gets_fewer_columns_and_a_pipe_gets_all(facts, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: False)
    assert "Instructions" in text.run(facts)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    for table in text.run(facts).split("\n\n")[1:3]:
        assert "Est. cycles" in table and max(map(len, table.splitlines())) <= 80


def test_runs_of_layers_are_written_as_spans():
    assert groups.spans([1, 2, 4, 5, 6, 9]) == "1, 2, 4-6, 9"
