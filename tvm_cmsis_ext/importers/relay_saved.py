"""Reads a Relay module that was saved as text (`mod.astext()`) or as JSON (`tvm.ir.save_json`)."""

import re
from pathlib import Path

import tvm
from tvm import relay

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers import input_shapes
from tvm_cmsis_ext.matching.entry import with_entry
from tvm_cmsis_ext.relay.expressions import describe, diagnosed

VERSION_LINE = '#[version = "0.0.5"]'
METADATA = "#[metadata]"


def load(path: Path, shapes: input_shapes.InputShapes = None) -> tvm.IRModule:
    """Weights must be in the module: a parameter of `main` is an input."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ModelError(f"{path} is not UTF-8 text: save the module again as UTF-8") from error
    with diagnosed(f"{path} is not a valid Relay module"):
        saved = tvm.ir.load_json(text) if text.lstrip().startswith("{") else _parsed(text, path)
    mod = tvm.IRModule.from_expr(saved) if isinstance(saved, relay.Function) else saved
    if not (
        isinstance(mod, tvm.IRModule) and any(name.name_hint in ("main", "forward") for name in mod.functions)
    ):
        raise ModelError(f"{path} holds no Relay function called main or forward")
    mod = with_entry(mod, "main")
    if not isinstance(mod["main"], relay.Function):
        raise ModelError(f"{path} holds a TVM module, but not a Relay one")
    return _with_fixed_inputs(mod, shapes)


def _parsed(text: str, path: Path) -> tvm.IRModule:
    if "meta[" in text and METADATA not in text:
        raise ModelError(f"{path} lacks its constants: save it with mod.astext(show_meta_data=True)")
    code, marker, constants = text.partition(METADATA)
    if "#[version" not in code:  # as str(mod) prints it
        code = f"{VERSION_LINE} {code}"
    return relay.fromtext(_with_plain_names(code) + marker + constants, path.name)


def _with_plain_names(code: str) -> str:
    """TVM prints names such as `%input:0` and `%cmsis-nn_0_i0`, which its own parser cannot read."""
    declared = set(re.findall(r"(?:[(,] ?|free_var )%(\S+): ", code))
    for name in sorted(declared, key=lambda name: (-len(name), name)):
        plain = re.sub(r"\W", "_", name, flags=re.ASCII)
        while plain != name and re.search(rf"%{plain}\b", code):
            plain += "_"
        code = code.replace(f"%{name}", f"%{plain}")
    return code


def _with_fixed_inputs(mod: tvm.IRModule, given: input_shapes.InputShapes) -> tvm.IRModule:
    main = mod["main"]
    if not all(isinstance(each.type_annotation, relay.TensorType) for each in main.params):
        return mod
    tensors = [describe(each, each.name_hint) for each in main.params]
    declared = [
        (tensor.name, [None if length < 0 else length for length in tensor.shape]) for tensor in tensors
    ]
    shapes = input_shapes.resolve(declared, given)
    if shapes != [tensor.shape for tensor in tensors]:
        fixed = [
            relay.var(t.name, shape=shape, dtype=t.dtype) for t, shape in zip(tensors, shapes, strict=True)
        ]
        body = relay.bind(main.body, dict(zip(main.params, fixed, strict=True)))
        mod["main"] = relay.Function(fixed, body, attrs=main.attrs)
    return mod
