"""Writes docs/operators.md from the support rules. Run it in the Relax environment."""

import inspect
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

from jinja2 import Template

from tvm_cmsis_ext import layers
from tvm_cmsis_ext.importers import limits
from tvm_cmsis_ext.importers.tflite import operators, tables
from tvm_cmsis_ext.layers import signal
from tvm_cmsis_ext.layers.layer import rules_of
from tvm_cmsis_ext.matching import Requirement
from tvm_cmsis_ext.relax.patterns import PATTERNS
from tvm_cmsis_ext.testing.flatbuffer import option_names

PAGE = Path(__file__).resolve().parents[1] / "docs" / "operators.md"
REMARKS = "", "", "int8 as a table", "only int8 quantized", "not quantized"
QUANTIZED = dict(zip(operators.Computes, REMARKS, strict=True))
ALL_TYPES = "float32, int8, int16, int32, int64, uint8, uint32, bool"


def page() -> str:
    members = (vars(layers) | vars(signal)).values()
    kinds = [kind for kind in members if inspect.isclass(kind) and issubclass(kind, layers.Layer)]
    bases = {base for kind in kinds for base in kind.__bases__}
    common = [summary(rule) for rule in rules_of(layers.Layer)]
    rules = {
        kind: [text for rule in rules_of(kind) if (text := summary(rule)) not in common]
        for kind in sorted(set(kinds) - bases - {layers.Fallback}, key=lambda kind: kind.__name__)
    }
    layers_by_rules = defaultdict(list)
    for kind, own in rules.items():
        layers_by_rules[tuple(own)].append(kind.__name__)
    uses = Counter(rule for own in layers_by_rules for rule in own)
    source = Path(__file__).with_suffix(".md.j2").read_text()
    return Template(source, trim_blocks=True, keep_trailing_newline=True).render(
        common=common,
        layers_by_rules=layers_by_rules,
        shared=[rule for rule, count in uses.most_common() if count > 1],
        cited=cited,
        all_types=ALL_TYPES,
        requirements=Requirement,
        patterns=PATTERNS,
        tflite_rows=tflite_rows,
        fixed_options=fixed_options,
        tabulated=tables.FUNCTIONS,
        limits=limits,
        summary=summary,
        listed=listed,
    )


def summary(documented: object) -> str:
    """The first paragraph of a docstring, on one line."""
    return " ".join((documented.__doc__ or "").split("\n\n")[0].split())


def cited(rules: tuple[str, ...], shared: list[str]) -> str:
    """The numbers of the shared rules among `rules`, then the others in full."""
    numbers = ", ".join(str(number) for number, rule in enumerate(shared, 1) if rule in rules)
    return " ".join([f"{numbers}."] * bool(numbers) + [rule for rule in rules if rule not in shared])


def listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names))


def tflite_rows() -> dict[str, list[str]]:
    """The operators that take each list of types."""
    rows = defaultdict(list)
    for name, entry in operators.OPERATORS.items():
        rows[types_cell(entry)].append(name)
    return rows


def fixed_options() -> str:
    """The options that must keep their defaults."""
    fixed = {name: option_names(name) - set(entry.options) for name, entry in operators.OPERATORS.items()}
    return "; ".join(f"{listed(options)} of `{name}`" for name, options in fixed.items() if options)


def types_cell(entry: operators.Entry) -> str:
    in_both = types(each for each in entry.signatures if each not in entry.relax_only)
    in_relax = f"*{types(entry.relax_only)}*" if entry.relax_only else ""
    remark = QUANTIZED[entry.quantized] if "int" in in_both + in_relax else ""
    return "; ".join(filter(None, (in_both, in_relax, remark)))


def types(signatures: Iterable[operators.Signature]) -> str:
    """Sources that have the same results are listed together."""
    results, sources = defaultdict(list), defaultdict(list)
    for source, result in signatures:
        results[source].append(result)
    for source, kinds in results.items():
        sources["" if kinds == [source] else f" → {', '.join(kinds)}"].append(source)
    return "; ".join(", ".join(kinds) + arrow for arrow, kinds in sources.items()).replace(ALL_TYPES, "all")


if __name__ == "__main__":
    PAGE.write_text(page())
