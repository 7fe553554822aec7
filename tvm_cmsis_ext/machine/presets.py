"""Finds the part that a user names: a preset, or a TOML file in the presets' own form."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from tvm_cmsis_ext.errors import Error
from tvm_cmsis_ext.machine.cpu import Cpu, Isa
from tvm_cmsis_ext.machine.part import LINE_BYTES, TCM, Bank, Cache, Part, check_bank_name
from tvm_cmsis_ext.machine.sizes import parse_bytes

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Table = Mapping[str, Any]
_PART_KEYS = ("like", "cpu", "cores", "clock_mhz", "ram", "flash", "cache", "code", "constants", "banks")
_BANK_KEYS = ("bytes", "fill_cycles", "wait_cycles")
_CACHE_KEYS = ("bytes", "ways", "line_bytes", "fill_bytes", "fill_cycles")
_MOST_FILLS = 32  # in a line: the profiler has a bit for each
_LARGEST_CACHE = 16 << 20


@cache
def presets() -> dict[str, Part]:
    """The real parts. Each has a CPU, a clock and sizes of memory."""
    tables = tomllib.loads(Path(__file__).with_name("presets.toml").read_text(encoding="utf-8"))
    return {name: _part(name, table) for name, table in tables.items()}


def find_part(part: Part | str | Path | None) -> Part | None:
    """None stands for the typical part of whichever core is chosen."""
    if part is None or isinstance(part, Part):
        return part
    if isinstance(part, Path) or part.lower().endswith(".toml"):
        return _read(Path(part))
    generic = {"typical": None, TCM.name: TCM}
    return generic[part.lower()] if part.lower() in generic else _preset(part, *generic, "a .toml file")


def _preset(name: str, *other_choices: str) -> Part:
    """A family's name will do, such as stm32l4."""
    matches = [part for part in presets().values() if part.name.startswith(name.lower())]
    if len(matches) != 1:
        raise Error(f"unknown part {name!r}: choose one of {', '.join([*presets(), *other_choices])}")
    return matches[0]


def _read(path: Path) -> Part:
    try:
        return _part(path.stem, tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise Error(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise Error(f"{path} is not UTF-8 text, as TOML must be: save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise Error(f"{path} is not valid TOML: {error}") from None
    except Error as error:
        raise Error(f"{path}: {error}") from None


def _part(name: str, table: Table) -> Part:
    """What the table leaves out comes from the preset that it is `like`, or from its core's typical part."""
    _check_keys(table, _PART_KEYS, "a part")
    if "like" not in table and "cpu" not in table:
        raise Error('give the core, as in cpu = "cortex-m4", or a preset, as in like = "stm32l4r5"')
    like = _preset(str(table["like"])) if "like" in table else None
    cpu = Cpu.parse(str(table["cpu"]) if "cpu" in table else None, like)
    if cpu.isa is Isa.HOST:
        raise Error("a part's cpu must be a Cortex-M")
    changes: dict[str, Any] = {f"{key}_bytes": _size(table, key) for key in ("ram", "flash") if key in table}
    if "clock_mhz" in table:
        changes["clock_mhz"] = _number(table, "clock_mhz", 0.001, 10_000)
    if "cores" in table:
        if type(table["cores"]) is not int or table["cores"] not in (1, 2):
            raise Error(f"cores = {table['cores']!r} is not 1 or 2, without quotes")
        changes["cores"] = table["cores"]
    if "banks" in table:
        changes["banks"] = banks = _banks(table["banks"])
        changes.setdefault("ram_bytes", max(bank.bytes for bank in banks))
    apart = {key: _cache(key, table[key]) for key in ("code", "constants") if key in table}
    if "cache" in table:
        if apart:
            raise Error("[cache] serves both code and constants, so it does not go with a table for either")
        changes |= dict.fromkeys(("code", "constants"), _cache("cache", table["cache"]))
    changes |= apart
    if apart or "cache" in table:
        changes["shares_cache"] = not apart
    return replace(cpu.part, name=name, cpu=cpu.name, **changes)


def _banks(tables: Table) -> tuple[Bank, ...]:
    if not (
        isinstance(tables, Mapping) and tables and all(isinstance(each, Mapping) for each in tables.values())
    ):
        raise Error('banks must hold a table for each bank, as in banks.dtcm = { bytes = "128k" }')
    return tuple(_bank(name, table) for name, table in tables.items())


def _bank(name: str, table: Table) -> Bank:
    check_bank_name(name, "arena", "state")
    _check_keys(table, _BANK_KEYS, f"the bank {name}")
    if "bytes" not in table or len(table) == len(_BANK_KEYS):
        raise Error(f"the bank {name} needs bytes, and may have fill_cycles or wait_cycles but not both")
    prices = {key: _number(table, key, 0, 10_000) for key in table if key != "bytes"}
    return Bank(name, _size(table, "bytes"), **prices)


def _cache(title: str, table: Table) -> Cache:
    if not isinstance(table, Mapping):
        raise Error(f"{title} must be a table, with the keys {', '.join(_CACHE_KEYS)}")
    _check_keys(table, _CACHE_KEYS, f"[{title}]")
    if missing := [key for key in ("bytes", "ways", "fill_cycles") if key not in table]:
        raise Error(f"[{title}] needs {' and '.join(missing)}")
    size, ways = _size(table, "bytes"), _number(table, "ways", 1, 1024)
    line = _size(table, "line_bytes") if "line_bytes" in table else LINE_BYTES
    fill = _size(table, "fill_bytes") if "fill_bytes" in table else line
    if ways % 1 or size % (line * ways) or size > _LARGEST_CACHE:
        raise Error(f"[{title}]: {size} bytes are not {ways} ways of whole {line}-byte lines, within 16M")
    if line % fill or line // fill > _MOST_FILLS:
        raise Error(f"[{title}]: a line of {line} bytes is not 1 to {_MOST_FILLS} whole fills of {fill}")
    return Cache(size, int(ways), fill, _number(table, "fill_cycles", 0, 10_000), line)


def _check_keys(table: Table, known: tuple[str, ...], owner: str) -> None:
    if unknown := [key for key in table if key not in known]:
        raise Error(f"{owner} has no key {unknown[0]!r}: its keys are {', '.join(known)}")


def _size(table: Table, key: str) -> int:
    value = table[key]
    if not (size := parse_bytes(str(value))) or (isinstance(value, float) and value % 1):
        raise Error(f'{key} = {value!r} is not a size in bytes, such as 1024, "64k" or "2M"')
    return size


def _number(table: Table, key: str, least: float, most: float) -> float:
    value: float = table[key]
    if type(value) not in (int, float) or not least <= value <= most:
        raise Error(f"{key} = {value!r} is not a number from {least} to {most}, without quotes")
    return value
