"""Presets, part files, and the profiler's model of a part's memory."""

import json
import re

import pytest
from conftest import ROOT

from tvm_cmsis_ext import cli
from tvm_cmsis_ext.errors import Error
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.part import TCM, TYPICAL, Cache
from tvm_cmsis_ext.machine.presets import find_part, presets
from tvm_cmsis_ext.machine.sizes import parse_bytes

DIGITS = str(ROOT / "examples/digits/digits.tflite")
MANUAL = (ROOT / "docs/parts.md").read_text()


@pytest.fixture
def part_file(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "mine.toml").write_text(text, encoding=encoding)
        return str(tmp_path / "mine.toml")

    return write


def test_the_manual_lists_the_presets():
    rows = re.findall(r"^\| `(\w+)` \| M(\S+) \| (\d+) \| (\w+) \| (\w+) \|", MANUAL, re.MULTILINE)
    assert {
        name: (f"cortex-m{core.replace('+', 'plus')}", int(clock), parse_bytes(ram), parse_bytes(flash))
        for name, core, clock, ram, flash in rows
    } == {name: (p.cpu, p.clock_mhz, p.ram_bytes, p.flash_bytes) for name, p in presets().items()}


def test_a_part_implies_its_cpu_and_clock():
    part = find_part("STM32L4")
    assert Cpu.parse(None, part).name == "cortex-m4"
    assert not Cpu.parse("cortex-m4f+nofp", part).has_fpu
    assert part.clock(None) == part.clock(120) == 120
    with pytest.raises(Error, match="has a cortex-m4, not a cortex-m7"):
        Cpu.parse("cortex-m7", part)
    with pytest.raises(Error, match="runs at 120 MHz, not 80"):
        part.clock(80)
    assert Cpu.parse("cortex-m7", find_part("tcm")).part is TCM
    assert Cpu.parse("cortex-m7", find_part("typical")).part is TYPICAL["cortex-m7"]


@pytest.mark.parametrize("name", ["stm32", "", "z80"])
def test_an_unknown_or_ambiguous_name_lists_the_choices(name):
    with pytest.raises(Error, match=r"unknown part .* stm32f407, .* tcm"):
        find_part(name)


def test_the_manuals_file_is_read_as_windows_saves_it(part_file):
    text = re.search(r"```toml\n(.*?)```", MANUAL, re.DOTALL)[1]
    part = find_part(part_file(text.replace("\n", "\r\n"), "utf-8-sig"))
    assert (part.name, part.cpu, part.clock_mhz, part.ram_bytes) == ("mine", "cortex-m4", 80, 96 * 1024)
    assert (part.code, part.constants) == (Cache(1024, 32, 8, 3), Cache(256, 8, 8, 4))


def test_a_file_starts_from_a_preset_or_the_typical_part(part_file):
    part, preset = find_part(part_file('like = "rp2040"\nclock_mhz = 200')), presets()["rp2040"]
    assert (part.clock_mhz, part.code, part.shares_cache) == (200, preset.code, True)
    part = find_part(part_file('cpu = "cortex-m33+nodsp"'))
    assert part.code == TYPICAL["cortex-m33"].code
    assert Cpu.parse("cortex-m33", part).name == "cortex-m33+nodsp"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("clock = 80", "no key 'clock': its keys are .* clock_mhz"),
        ('clock_mhz = "80"', "not a number"),
        ("clock_mhz = 80e6", "not a number from"),
        ('ram = "lots"', "not a size"),
        ("ram = 64k", "not valid TOML.* line 2"),
        ("code = 1024", "must be a table"),
        ("code = {bytes = 64}", "needs ways and fill_cycles"),
        ("code = {bytes = 100, ways = 2, fill_cycles = 1}", "not 2 ways of whole 32-byte lines"),
        ("code = {bytes = 64, ways = 2, fill_cycles = 1, fill_bytes = 64}", "whole fills"),
        ("cache = {}\ncode = {bytes = 64, ways = 2, fill_cycles = 1}", "serves both"),
        ('like = "rp2040"', "has a cortex-m0plus"),
    ],
)
def test_a_bad_file_is_explained(part_file, text, message):
    with pytest.raises(Error, match=f"mine.toml.*{message}"):
        find_part(part_file(f'cpu = "cortex-m4"\n{text}'))


@pytest.mark.relax
def test_a_run_shows_its_parts_stalls(part_file, capsys, tmp_path):
    def run(*options):
        assert cli.main(["run", DIGITS, "--json", *options]) == 0
        return json.loads(capsys.readouterr().out)

    roomy = 'cpu = "cortex-m4"\nclock_mhz = 50\nram = 100\n'
    roomy += 'cache = {bytes = "1M", ways = 4, line_bytes = 4, fill_cycles = 4}'
    facts = run("--part", part_file(roomy), "--report", str(tmp_path / "page.html"))
    assert (facts["cpu"], facts["part"], facts["clock_mhz"]) == ("cortex-m4", "mine", 50)
    assert "does not fit the mine" in facts["advice"][0]
    stalls, costs = facts["stall_cycles"], [*facts["layers"], facts["between_layers"]]
    assert stalls == {kind: sum(cost["stall_cycles"][kind] for cost in costs) for kind in stalls}
    # Nothing is evicted, so each byte that is used costs one cycle.
    assert 0.8 * facts["flash_bytes"] < stalls["code"] + stalls["constants"] < 1.05 * facts["flash_bytes"]
    assert f"{stalls['code']:,} for code" in (tmp_path / "page.html").read_text()

    stalls = run("--cpu", "cortex-m4", "--part", "tcm")["stall_cycles"]
    assert stalls["code"] == stalls["constants"] == 0
